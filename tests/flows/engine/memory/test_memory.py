"""What skipped work wrote, wherever it wrote it. Unless a case says otherwise, that work had contact."""

import asyncio
import collections
import contextvars
import csv
import dataclasses
import functools
import io
import itertools
import os
import queue
import random
import sqlite3
import sys
import tempfile
import threading
import types
import uuid
from email.message import EmailMessage
from pathlib import Path
from typing import Annotated, Any

import numpy
import pandas
import pytest
import requests
from crewai import Crew, Task
from crewai.flow.flow import Flow, and_, listen, start
from crewai.hooks import register_before_tool_call_hook
from crewai.tools import BaseTool, tool
from pydantic import Field

from crewledger.flows import register_type, transient
from crewledger.flows.testing import call
from support.ordinary import crew_of, deeds, did, effect, flow_of, pause, paused, way, ways

slow = pytest.mark.slow
COUNT = 0
TABLE = {f"item-{number}": {"cents": number} for number in range(5_000)}


def across(write, read, contact=True, **attributes):
    """One step writes and the next reads, with the job disturbed between them. `__init__` makes the attributes."""

    class Steps(Flow):
        _skip_auto_memory = True

        def __init__(self):
            super().__init__()
            for name, make in attributes.items():
                setattr(self, name, make())

        @start()
        def one(self):
            if contact:
                did("one")
            return write(self)

        @listen(one)
        def two(self):
            # An effect syncs the record of the step before it.
            effect(did)("two")
            pause()
            return str(read(self))

    return Steps


def thrice(body):
    """A crew calls this as a tool with "a", "b" and "c", and the job is disturbed before the last."""

    @tool("work")
    def work(name: str) -> str:
        """Work."""
        did(name)
        return str(body(name))

    turns = [call("work", name="a"), call("work", name="b"), paused(call("work", name="c")), "{results}"]
    return lambda: crew_of(turns, work)


# Put back


@ways("kill")
def test_a_global_that_is_assigned():
    def count(_):
        global COUNT
        COUNT += 1
        return COUNT

    return thrice(count)


@ways("kill")
def test_a_nonlocal_a_default_a_class_and_a_function_attribute():
    total = 0

    class Ids:
        last = 0

    def count(name, seen=[]):  # noqa: B006
        nonlocal total
        total += 1
        Ids.last += 2
        seen.append(name)
        count.calls = getattr(count, "calls", 0) + 1
        return total, Ids.last, seen, count.calls

    return thrice(count)


@ways("kill")
def test_the_variables_of_another_module():
    module = sys.modules["shop"] = types.ModuleType("shop")
    module.cart = []

    def add(name):
        import shop

        shop.cart.append(name)
        shop.last = getattr(shop, "last", "") + name
        return shop.cart, shop.last

    return thrice(add)


@ways("kill")
def test_a_row_deep_in_a_large_table():
    def discount(name):
        row = TABLE["item-7"]
        row["cents"] -= 1
        return row

    return thrice(discount)


@ways("kill")
def test_buffers_generators_of_numbers_and_containers():
    buffer, dice, recent = io.StringIO(), random.Random(1), collections.deque(maxlen=2)
    counts, marks = collections.Counter(), numpy.zeros(3)

    def use(name):
        buffer.write(name)
        recent.append(name)
        counts[len(name), name] += 1
        marks[len(counts) - 1] = dice.random()
        return buffer.getvalue(), recent, counts, marks

    return thrice(use)


class Account:
    __slots__ = ("balance", "owner")

    def __init__(self, owner):
        self.owner, self.balance = owner, 0


@ways("kill", "wait")
def test_new_objects_of_the_users_own_classes_with_a_cycle():
    def write(flow):
        owner = types.SimpleNamespace(name="a")
        flow.account = owner.account = Account(owner)
        flow.state["accounts"] = {"main": [flow.account]}

    def read(flow):
        flow.state["accounts"]["main"][0].balance += 5
        return flow.account.owner.account.balance

    return across(write, read)


@slow
@ways("kill")
def test_the_working_directory_and_the_environment():
    def write(flow):
        os.makedirs("out", exist_ok=True)
        os.chdir("out")
        os.environ["REGION"] = "eu-west-1"

    return across(write, lambda flow: (Path.cwd().name, os.environ["REGION"]))


@slow
@ways("kill")
def test_a_seed():
    return across(lambda flow: random.seed(7), lambda flow: random.random(), contact=False)


@slow
@ways("kill")
def test_a_table_that_is_changed_in_place():
    def write(flow):
        flow.table.loc[0, "cents"] = 9
        flow.table["twice"] = flow.table.cents * 2

    return across(write, lambda flow: flow.table.to_dict(), table=lambda: pandas.DataFrame({"cents": [1, 2]}))


@ways("kill")
def test_the_output_and_usage_of_a_crew_that_a_skipped_step_ran():
    def read(flow):
        return flow.crew.tasks[0].output.raw, flow.crew.usage_metrics.total_tokens, flow.crew.tasks[0].description

    return across(lambda flow: flow.crew.kickoff({"what": "tea"}), read, crew=lambda: crew_of("Yes", text="Buy {what}"))


@slow
@ways("kill")
def test_a_crew_with_callbacks_and_tools_that_a_skipped_step_ran():
    seen = []

    @tool("note")
    def note(name: str) -> str:
        """Note."""
        seen.append(name)
        return "noted"

    def build():
        crew = crew_of([call("note", name="a"), "Done"], note, callback=lambda output: seen.append(output.raw))
        crew.after_kickoff_callbacks = [lambda result: seen.append("end") or result]
        crew.step_callback = lambda step: None
        return crew

    return across(lambda flow: flow.crew.kickoff(), lambda flow: (seen, flow.crew.tasks[0].output.raw), crew=build)


@slow
@ways("kill")
def test_a_context_variable_that_leads_to_the_state():
    current = contextvars.ContextVar("current")

    @effect
    def note(name):
        did(name)
        current.get().append(name)

    def work(flow):
        current.set(flow.state.setdefault("notes", []))
        note("a")
        pause()
        return flow.state["notes"]

    return flow_of(work)


@slow
@ways("kill")
def test_an_effect_returns_what_it_keeps():
    orders = []

    @effect
    def create():
        did("created")
        orders.append({"lines": []})
        return orders[-1]

    def work(flow):
        order = create()
        pause()
        order["lines"].append("tea")
        return orders

    return flow_of(work)


@slow
@ways("kill", "wait")
def test_an_id_that_init_made_and_the_text_made_from_it():
    class Report(Flow):
        _skip_auto_memory = True

        def __init__(self):
            super().__init__()
            self.run_id = uuid.uuid4().hex
            self.file = f"report-{self.run_id}.txt"

        @start()
        def write(self):
            Path(self.file).write_text(self.run_id)

        @listen(write)
        def read(self):
            pause()
            return str(Path(self.file).read_text() == self.run_id)

    return Report


class Tally:
    def __init__(self, count=0):
        self.numbers, self.count = itertools.count(count), count


@slow
@ways("kill")
def test_a_registered_type():
    register_type(Tally, lambda tally: tally.count, Tally)
    tally = Tally()

    def count(_):
        tally.count = next(tally.numbers) + 1
        return tally.count

    return thrice(count)


@slow
@ways("kill")
def test_a_counter_and_the_numbers_of_a_generator_that_was_seeded_at_import():
    random.seed(3)
    numbers = itertools.count(10, 5)
    return thrice(lambda _: (next(numbers), random.randrange(10**6)))


@slow
@ways("kill")
def test_the_results_of_a_nested_flow_and_the_cache_of_a_crew():
    @tool("pay")
    def pay() -> str:
        """Pay."""
        did("paid")
        return "paid"

    def build():
        crew = crew_of([call("pay"), "{results}"], pay)
        return Crew(agents=crew.agents, tasks=crew.tasks, cache=True)

    def write(flow):
        flow.inner.kickoff()
        flow.crew.kickoff()

    inner = flow_of(lambda flow: "inner")
    return across(write, lambda flow: (flow.inner.method_outputs, flow.crew.kickoff().raw), inner=inner, crew=build)


# Run again


@slow
@ways("kill")
def test_a_view_of_an_array():
    def write(flow):
        flow.whole = numpy.zeros(4)
        flow.half = flow.whole[:2]

    return across(write, lambda flow: (flow.half.fill(1), flow.whole.sum()), contact=False)


@slow
@ways("kill")
def test_a_setting_of_a_library_and_the_position_of_a_cursor():
    def write(flow):
        pandas.set_option("display.precision", 2)
        flow.rows.fetchone()

    def query():
        return sqlite3.connect(":memory:", check_same_thread=False).execute("SELECT 1 UNION SELECT 2")

    return across(write, lambda flow: (pandas.Series([1 / 3]), flow.rows.fetchone()), contact=False, rows=query)


@ways("kill")
def test_a_queue_and_a_generator_without_contact():
    def write(flow):
        flow.pages = (page for page in "abc")
        flow.work.put(next(flow.pages))

    return across(write, lambda flow: (flow.work.get(), next(flow.pages)), contact=False, work=queue.Queue)


@slow
@ways("kill")
def test_a_step_that_is_run_again_keeps_the_id_that_it_made():
    @effect
    def send(reference):
        did("sent")
        Path("sent").write_text(reference)

    class Steps(Flow):
        _skip_auto_memory = True

        @start()
        def prepare(self):
            self.pages, self.state["reference"] = iter("ab"), str(uuid.uuid4())

        @listen(prepare)
        def use(self):
            send(self.state["reference"])
            pause()
            return f"{next(self.pages)} {Path('sent').read_text() == self.state['reference']}"

    return Steps


@slow
@ways("kill")
def test_a_crew_that_a_step_built_and_kept():
    def write(flow):
        flow.crew = crew_of("Yes")
        flow.crew.kickoff()

    return across(write, lambda flow: flow.crew.tasks[0].output.raw, contact=False)


@slow
@ways("kill")
def test_a_hook_that_a_step_registered():
    @tool("pay")
    def pay() -> str:
        """Pay."""
        did("paid")
        return "paid"

    def forbid(flow):
        register_before_tool_call_hook(lambda context: False)

    return across(forbid, lambda flow: crew_of([call("pay"), "Done"], pay).kickoff(), contact=False)


@slow
@ways("kill")
def test_a_database_in_memory():
    def write(flow):
        flow.database.execute("CREATE TABLE orders (name)")
        flow.database.execute("INSERT INTO orders VALUES ('a')")
        flow.database.commit()

    def connect():
        return sqlite3.connect(":memory:", check_same_thread=False)

    return across(write, lambda flow: flow.database.execute("SELECT * FROM orders").fetchall(), False, database=connect)


@slow
@ways("kill")
def test_a_store_that_functools_caches():
    @functools.cache
    def store():
        return []

    return across(lambda flow: store().append("a"), lambda flow: store(), contact=False)


# Stop, or wait in place


@ways("kill", "wait", stops="numbers", held=True)
def test_an_iterator_that_a_step_with_contact_advanced():
    return across(lambda flow: next(flow.numbers), lambda flow: next(flow.numbers), numbers=lambda: iter(range(9)))


@slow
@ways("kill", stops="session")
def test_a_login_that_a_session_gained():
    def write(flow):
        flow.session.headers["Authorization"] = "Bearer hush"

    return across(write, lambda flow: flow.session.headers.get("Authorization"), session=requests.Session)


@slow
@ways("kill", stops="came out differently")
def test_a_lost_value_that_comes_out_differently():
    def write(flow):
        flow.pages = iter([uuid.uuid4().hex])

    return across(write, lambda flow: len(next(flow.pages)), contact=False)


@slow
@ways("kill", "wait", stops="folder", held=True)
def test_a_temporary_folder_that_init_made():
    def write(flow):
        Path(flow.folder.name, "a").touch()

    return across(write, lambda flow: os.listdir(flow.folder.name), folder=tempfile.TemporaryDirectory)


@slow
@ways("kill", stops="store")
def test_a_cached_store_that_a_tool_added_to():
    @functools.cache
    def store():
        return []

    return thrice(lambda name: store().append(name) or store())


@slow
@ways("kill", stops="late_shop")
def test_a_module_that_a_tool_was_first_to_import():
    Path("late_shop.py").write_text("cart = []")
    sys.path.insert(0, os.getcwd())

    def add(name):
        import late_shop

        late_shop.cart.append(name)
        return late_shop.cart

    return thrice(add)


@slow
@ways("wait", held=True)
def test_a_waiting_step_has_added_to_a_global():
    entries = []
    return flow_of(lambda flow: (entries.append("entered"), pause(), entries))


@slow
@ways("kill", stops="rows")
def test_a_reader_that_a_step_with_contact_advanced():
    return across(
        lambda flow: next(flow.rows), lambda flow: next(flow.rows), rows=lambda: csv.reader(io.StringIO("a\nb"))
    )


@slow
@ways("kill", stops="changed the world")
def test_a_cached_function_that_changed_the_world():
    @functools.cache
    def open_ticket():
        did("opened")
        return 7

    return across(lambda flow: open_ticket(), lambda flow: open_ticket(), contact=False)


@slow
@ways("wait", held=True)
def test_a_waiting_step_would_write_to_a_global_on_its_way_out():
    log = []

    def work(flow):
        try:
            pause()
        finally:
            log.append("end")
        return log

    return flow_of(work)


def sends(afterwards):
    @effect
    def send(message):
        did("sent")
        message["Message-ID"] = "<1@example.org>"

    def drops_it(flow):
        for address in "ab":
            message = EmailMessage()
            message["To"] = address
            send(message)
        pause()

    def reads_it(flow):
        message = EmailMessage()
        send(message)
        pause()
        return message["Message-ID"]

    return flow_of(reads_it if afterwards else drops_it)


@slow
@ways("kill", stops="argument message")
def test_an_argument_that_an_effect_changed_and_the_step_reads():
    return sends(afterwards=True)


# Nothing to do


@slow
@ways("kill")
def test_an_argument_that_an_effect_changed_and_the_step_is_done_with():
    return sends(afterwards=False)


@ways("kill", "wait")
def test_a_lost_value_that_nothing_reads():
    def write(flow):
        flow.pages = flow.state["pages"] = (page for page in "ab")
        return requests.Response()

    return across(write, lambda flow: "done")


@slow
@ways("kill")
def test_values_that_are_declared_transient():
    timings = transient(queue.Queue())

    class Timed(BaseTool):
        name: str = "work"
        description: str = "Work."
        numbers: Annotated[Any, transient] = Field(default_factory=itertools.count)
        others: Any = Field(default_factory=itertools.count)

        def _run(self, name: str) -> str:
            did(name)
            timings.put(next(self.numbers) + next(self.others))
            return name

    transient(Timed, "others")
    return lambda: crew_of([call("work", name="a"), paused(call("work", name="b")), "{results}"], Timed())


@slow
@ways("kill")
def test_a_client_and_a_token_that_are_made_on_demand():
    @dataclasses.dataclass
    class Bank:
        session: Any = None
        access_token: str = ""
        expires: int = 0
        lock: Any = dataclasses.field(default_factory=threading.Lock)

        def connect(self):
            self.session, self.access_token, self.expires = requests.Session(), "hush", 2**40

        def pay(self, name):
            with self.lock:
                if not self.expires:
                    self.connect()
            return name, self.session.verify, len(self.access_token)

    return thrice(Bank().pay)


@ways("wait", held=False)
def test_a_job_that_wrote_only_its_own_data_leaves_memory():
    return across(lambda flow: flow.items.append(TABLE["item-3"]["cents"]), lambda flow: flow.items, items=list)


# Side by side


def side_by_side(quick, before, after):
    """`quick` finishes while the other step, which has done `before`, is under way."""
    has_begun, has_finished = threading.Event(), threading.Event()

    class Branches(Flow):
        _skip_auto_memory = True

        @start()
        def prepare(self):
            self.state.update(results=[], count=0)

        @listen(prepare)
        def first(self):
            has_begun.wait(0 if way() == "recover" else 60)
            did("first")
            quick(self)

        @listen(first)
        def tell(self):
            has_finished.set()

        @listen(prepare)
        def second(self):
            before(self)
            has_begun.set()
            has_finished.wait(60)
            pause()
            after(self)

        @listen(and_(tell, second))
        def report(self):
            return str({name: value for name, value in sorted(self.state.items()) if name != "id"})

    return Branches


@ways("kill")
def test_a_finished_step_and_an_unfinished_one_wrote_different_things():
    return side_by_side(
        lambda flow: flow.state["results"].append("first"),
        bump,
        lambda flow: flow.state["results"].append("second"),
    )


def bump(flow):
    flow.state["count"] += 1


@slow
@ways("kill", stops="may have written too")
def test_they_really_wrote_the_same_thing():
    return side_by_side(bump, bump, lambda flow: None)


@slow
@ways("kill")
def test_tools_of_two_steps_add_to_one_list():
    class Branches(Flow):
        _skip_auto_memory = True

        def note(self, name):
            @effect
            async def note(name):
                did(name)
                self.state["notes"].append(name)
                self.state["count"] += 1

            return note(name)

        @start()
        def prepare(self):
            self.state.update(notes=[], count=0)

        @listen(prepare)
        async def first(self):
            await self.note("a1")
            while "b1" not in deeds() or "second" not in self._completed_methods:
                await asyncio.sleep(0.01)
            await self.note("a2")

        @listen(prepare)
        async def second(self):
            while "a1" not in deeds():
                await asyncio.sleep(0.01)
            await self.note("b1")

        @listen(and_(first, second))
        def report(self):
            pause()
            return str((self.state["notes"], self.state["count"]))

    return Branches


@slow
@ways("kill")
def test_context_comes_from_a_task_of_a_module():
    first = crew_of({"Research": "FACT", "Write": lambda messages: str("FACT" in str(messages))}, text="Research")
    agent = first.agents[0]
    second = Task(description="Write", expected_output="Text", agent=agent, context=first.tasks)
    return across(lambda flow: first.kickoff(), lambda flow: Crew(agents=[agent], tasks=[second]).kickoff())
