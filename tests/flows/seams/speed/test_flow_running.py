"""Flows run in a job as they do in stock CrewAI, and their listeners see the same."""

import asyncio
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.events import BaseEventListener, crewai_event_bus
from crewai.events.base_events import BaseEvent
from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.flow.flow import Flow, and_, listen, or_, router, start
from crewai.hooks import register_before_llm_call_hook, unregister_before_llm_call_hook
from crewai.utilities import file_store
from pydantic import BaseModel, Field

from crewledger.flows import seams
from crewledger.flows.seams.speed import event_bus
from crewledger.receipts.codec import subclasses
from support.world import script

PATIENCE = 60


class Trail(BaseModel):
    steps: list[str] = []


class Wired(Flow[Trail]):
    _skip_auto_memory = True

    @start()
    def first(self):
        self.state.steps.append("first")

    @listen(or_(first, "again"))
    def work(self):
        self.state.steps.append("work")

    @router(work)
    def decide(self):
        return "again" if len(self.state.steps) < 4 else "enough"

    @listen(and_(first, "enough"))
    def joined(self):
        self.state.steps.append("joined")

    @listen(or_(and_(joined, first), "never"))
    def last(self):
        return [*self.state.steps, "last"]


def crew(world, text, **model):
    llm = LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none", **model)
    agent = Agent(role="Clerk", goal="Settle", backstory="Careful.", llm=llm)
    return Crew(agents=[agent], tasks=[Task(description=text, expected_output="Text", agent=agent)])


def test_joins_and_loops_fire_alike_and_flows_share_no_state(either_way):
    flows = either_way(lambda: [Wired(), Wired()])
    assert either_way(lambda: [flow.kickoff() for flow in flows]) == [["first", *["work"] * 3, "joined", "last"]] * 2
    assert flows[0].state.id != flows[1].state.id


def test_steps_that_are_triggered_together_run_side_by_side(either_way):
    both = threading.Barrier(2, timeout=PATIENCE)

    class Forked(Flow):
        _skip_auto_memory = True

        @start()
        def left(self):
            pass

        @start()
        def right(self):
            both.wait()

        @listen(left)
        def after_left(self):
            both.wait()

        @listen(and_(after_left, right))
        def met(self):
            return "met"

    assert either_way(lambda: Forked().kickoff()) == "met"


def test_a_plain_step_finds_no_loop_and_may_run_its_own(either_way):
    class Nested(Flow):
        _skip_auto_memory = True

        @start()
        def step(self):
            for find in (asyncio.get_running_loop, asyncio.get_event_loop):
                with pytest.raises(RuntimeError):
                    find()
            return asyncio.run(asyncio.sleep(0, "ran"))

    assert either_way(lambda: Nested().kickoff()) == "ran"


def test_a_plain_step_may_wait_on_the_loop_of_an_async_one(either_way):
    loops = []

    class Mixed(Flow):
        _skip_auto_memory = True

        @start()
        async def first(self):
            loops.append(asyncio.get_running_loop())

        @listen(first)
        def second(self):
            return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "served"), loops[0]).result(PATIENCE)

    assert either_way(lambda: Mixed().kickoff()) == "served"


def test_a_step_late_in_a_long_loop_has_room_to_recurse(either_way):
    def descend(depth):
        return depth and descend(depth - 1)

    class Long(Flow):
        _skip_auto_memory = True
        max_method_calls: int = 200

        @start("again")
        def step(self):
            self.state["turns"] = self.state.get("turns", 0) + 1 + descend(800)

        @router(step)
        def decide(self):
            return "again" if self.state["turns"] < 150 else "done"

    assert either_way(lambda: Long().kickoff()) == "done"


def test_a_loop_through_a_start_step_does_not_run_out_of_stack(in_job):
    class Long(Flow):
        _skip_auto_memory = True
        max_method_calls: int = 1000

        @start("again")
        def step(self):
            self.state["turns"] = self.state.get("turns", 0) + 1

        @router(step)
        def decide(self):
            return "again" if self.state["turns"] < 500 else "done"

    assert in_job(lambda: Long().kickoff()) == "done"


def test_a_lone_step_costs_no_thread(in_job):
    class Lone(Flow):
        @start()
        def step(self):
            return threading.get_ident()

    assert in_job(lambda: Lone().kickoff() == threading.get_ident())


def test_many_threads_may_be_the_first_to_build_a_flow():
    seams.install()
    steps = {f"step_{n}": start()(lambda self: None) for n in range(200)}
    wide = type("Wide", (Flow,), {"__module__": __name__, **steps})
    together = threading.Barrier(8, timeout=PATIENCE)
    with ThreadPoolExecutor(8) as pool:
        definitions = list(pool.map(lambda _: (together.wait(), wide.flow_definition())[1], range(8)))
    assert len({id(definition) for definition in definitions}) == 1


def gist(event):
    state = getattr(event, "state", None) or {}
    return event.type, getattr(event, "method_name", None), tuple(state.get("steps", ()))


@pytest.fixture
def heard():
    """The events that a listener to everything gets while a function runs."""
    events, kinds = [], {kind for kind in subclasses(BaseEvent) if "Env" not in kind.__name__}

    def hear(_, event):
        events.append(event)

    class Listener(BaseEventListener):
        def setup_listeners(self, bus):
            for kind in kinds:
                bus.on(kind)(hear)

    def during(function):
        events.clear()
        function()
        crewai_event_bus.flush()
        return sorted((gist(event) for event in events if getattr(event, "flow_name", "") != "Host"), key=repr)

    Listener()
    yield during
    for kind in kinds:
        crewai_event_bus.off(kind, hear)


def test_listeners_get_the_same_events_with_the_same_state(heard, in_job, world, tag):
    def work():
        Wired().kickoff()
        crew(world, script(tag, words=3), stream=True).kickoff()

    stock = heard(work)
    assert ("method_execution_finished", "joined", ("first", "work", "work", "work", "joined")) in stock
    assert stock.count(("llm_stream_chunk", None, ())) == 3
    assert heard(lambda: in_job(work)) == stock


def test_a_stream_sink_gets_the_same_events_in_the_same_order(in_job):
    def work():
        events = []
        token = add_stream_sink(lambda _, event: events.append(gist(event)))
        Wired().kickoff()
        reset_stream_sinks(token)
        return [event for event in events if event[0].startswith(("flow", "method"))]

    assert in_job(work) == work()


def test_hooks_run_and_a_flow_counts_its_tokens(either_way, world, tag):
    prompts = []

    def hook(context):
        prompts.append(context.messages[-1]["content"])

    class Asking(Flow):
        _skip_auto_memory = True

        @start()
        def ask(self):
            crew(world, script(tag)).kickoff()

    def work():
        (flow := Asking()).kickoff()
        return flow.usage_metrics.total_tokens

    register_before_llm_call_hook(hook)
    try:
        assert either_way(work) == 15
    finally:
        unregister_before_llm_call_hook(hook)
    assert [tag in prompt for prompt in prompts] == [True]


def test_a_file_store_that_exists_is_asked(either_way, monkeypatch):
    class Store:
        async def get(self, key):
            return {"file": key}

    assert either_way(lambda: file_store.get_all_files("id")) is None
    monkeypatch.setattr(file_store, "_file_store", Store())
    assert either_way(lambda: file_store.get_all_files("id")) == {"file": "crew:id"}


def test_files_that_a_job_stores_are_found_and_cleared(either_way):
    def work():
        file_store.store_files("id", {"file": "text"})
        found = file_store.get_files("id")
        file_store.clear_files("id")
        return found, file_store.get_files("id")

    assert either_way(work) == work()


def test_a_schema_follows_the_class_and_the_users_code_in_it(either_way):
    choices = ["a"]

    class Plain(BaseModel):
        name: str

    class Choosing(BaseModel):
        name: str = Field(json_schema_extra=lambda schema: schema.update(enum=[*choices]))

    def names():
        return [kind.model_json_schema()["properties"].pop("name") for kind in (Plain, Choosing)]

    assert either_way(names) == names()
    choices.append("b")
    Plain.model_fields["name"].description = "Who"
    Plain.model_rebuild(force=True)
    assert either_way(names) == names()


def test_events_have_distinct_ids_whatever_the_seed(either_way):
    def event_id():
        random.seed(0)
        return UUID(BaseEvent(type="any").event_id), random.random()

    (one, drawn), (other, _) = either_way(event_id), either_way(event_id)
    assert (one.version, one != other, drawn) == (4, True, random.Random(0).random())


def test_a_private_helper_under_a_decorator_class_is_bound_to_its_flow(either_way):
    class Traced:
        def __init__(self, function):
            self.function = function

        def __get__(self, instance, owner):
            return functools.partial(self.function, instance)

    class Helped(Flow):
        _skip_auto_memory = True

        @Traced
        def _name(self):
            return type(self).__name__

        @start()
        def step(self):
            return self._name()

    assert either_way(lambda: Helped().kickoff()) == "Helped"


def test_a_plain_step_runs_crews_side_by_side_on_its_own_loop(either_way, world, tag):
    async def both():
        first, second = (crew(world, script(f"{tag}-{n}")) for n in range(2))
        world.hold(f"model:{tag}-0:0")
        held = asyncio.create_task(first.kickoff_async())
        passed = await second.akickoff()
        world.release(f"model:{tag}-0:0")
        return [(await held).raw, passed.raw]

    assert either_way(lambda: asyncio.run(both())) == [*world.answers[f"{tag}-0"], *world.answers[f"{tag}-1"]]


def test_a_coroutine_that_a_plain_step_returns_keeps_its_threads_and_timeouts(either_way):
    both, never = threading.Barrier(2, timeout=PATIENCE), threading.Event()

    async def work():
        loop = asyncio.get_running_loop()
        await asyncio.gather(loop.run_in_executor(None, both.wait), loop.run_in_executor(None, both.wait))
        try:
            return await asyncio.wait_for(loop.run_in_executor(None, never.wait, PATIENCE), 0.01)
        except asyncio.TimeoutError:
            never.set()
            return "timed out"

    class Deferring(Flow):
        _skip_auto_memory = True

        @start()
        def step(self):
            return work()

    assert either_way(lambda: Deferring().kickoff()) == "timed out"


def test_steps_see_no_thread_state_of_the_caller_or_of_an_earlier_job(in_job):
    local = threading.local()
    local.user = "the caller"

    def visit():
        found, local.user = getattr(local, "user", None), "a job"
        return found

    assert [in_job(visit), in_job(visit), local.user] == [None, None, "the caller"]


def test_expressions_read_the_state_though_nobody_listens(either_way, monkeypatch):
    monkeypatch.setattr(event_bus, "_wanted", set())
    declaration = {
        "schema": "crewai.flow/v1",
        "name": "Declared",
        "methods": {"step": {"start": True, "do": {"call": "expression", "expr": "state.count + 1"}}},
    }
    assert either_way(lambda: Flow.from_declaration(contents=declaration).kickoff({"count": 1})) == 2
