"""After a crash, code goes on by itself if it has not touched the world, and is not repeated unasked if it has."""

import asyncio
import csv
import ctypes
import importlib
import logging
import logging.handlers
import mmap
import os
import queue
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from crewai.events import TaskStartedEvent, crewai_event_bus
from crewai.flow.flow import Flow, start
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from crewai.hooks import register_before_tool_call_hook
from crewai.tools import tool

from crewledger.flows import resumable
from crewledger.flows.testing import call
from support.ordinary import crew_of, deeds, did, effect, flow_of, pause, paused, ways

pytestmark = pytest.mark.slow


def then_pause(work):
    return flow_of(lambda flow: (work(), pause(), "done")[-1])


def payer():
    @tool("pay")
    def pay(name: str) -> str:
        """Pay someone."""
        did(f"pay {name}")
        return "paid"

    return pay


# No contact


@ways("kill", "wait", held=False)
def test_contact_inside_a_tool_is_not_its_steps():
    return then_pause(lambda: crew_of([call("pay", name="a"), "Paid."], payer()).kickoff())


@ways("kill", "wait", held=False)
def test_logging_printing_importing_and_reading_are_no_contact():
    listener = socket.socket(type=socket.SOCK_DGRAM)
    listener.bind(("127.0.0.1", 0))
    log = logging.getLogger("shop")
    log.addHandler(logging.handlers.RotatingFileHandler("shop.log", maxBytes=10, backupCount=1))
    log.addHandler(logging.handlers.DatagramHandler(*listener.getsockname()))
    log.addHandler(logging.handlers.QueueHandler(queue.Queue()))
    Path("late_module.py").write_text("VALUE = 1")
    sys.path.insert(0, str(Path.cwd()))
    sys.dont_write_bytecode = False

    def work():
        log.warning("the first line, and one that is long enough to roll the file over")
        print("working", file=sys.stderr)
        os.makedirs(".", exist_ok=True)
        return importlib.import_module("late_module").VALUE, Path("late_module.py").read_text()

    return then_pause(work)


@ways("kill")
def test_a_flow_that_persists_itself_inside_a_step_is_no_contact():
    @persist()
    class Inner(Flow):
        @start()
        def count(self):
            self.state["count"] = 1

    return then_pause(lambda: Inner().kickoff())


@ways("kill")
def test_the_users_own_backend_for_persist_is_no_contact():
    class InFiles(SQLiteFlowPersistence):
        def save_state(self, flow_uuid, method_name, state_data):
            Path(f"{method_name}.saved").write_text(flow_uuid)

    return persist(InFiles("unused.db"))(flow_of(lambda flow: 1, lambda flow: (pause(), Path("one.saved").exists())))


@ways("kill")
def test_what_a_harmless_library_loads_for_itself_is_no_contact():
    def work():
        import pandas

        return pandas.DataFrame({"name": ["a"]}).name.str.upper()

    return then_pause(work)


@ways("kill", "wait", held=False)
def test_reading_a_database_and_writing_one_in_memory_are_no_contact():
    database = sqlite3.connect("shop.db", check_same_thread=False)
    database.execute("CREATE TABLE IF NOT EXISTS orders (name)")

    def work():
        with database:
            database.execute("SELECT count(*) FROM orders WHERE name = 'update' -- delete").fetchone()
        sqlite3.connect(":memory:").execute("CREATE TABLE scratch (name)")

    return then_pause(work)


@ways("kill")
def test_a_step_is_not_blamed_for_what_only_another_step_can_reach():
    journal = open("journal.txt", "a")  # noqa: SIM115
    return flow_of(lambda flow: pause(), lambda flow: journal.write("line"))


@ways("kill")
def test_a_step_that_made_contact_and_ended_is_not_run_again():
    return flow_of(lambda flow: did("line"), lambda flow: pause())


@ways("kill")
def test_a_resumable_step_goes_on_after_its_contact():
    return resumable(then_pause(lambda: Path("report.txt").write_text("all")))


# Contact


@ways("kill", "wait", stops="append to deeds", held=True)
def test_a_step_appends_to_a_file():
    return then_pause(lambda: did("line"))


@ways("wait", held=True)
def test_even_a_resumable_step_waits_in_place_after_its_contact():
    return resumable(then_pause(lambda: did("line")))


@ways("kill", stops="write report.txt")
def test_a_step_rewrites_a_file():
    return then_pause(lambda: Path("report.txt").write_text("all"))


@ways("kill", "wait", stops="the open file deeds")
def test_a_step_writes_rows_to_a_file_that_was_already_open():
    rows = csv.writer(open("deeds", "a", buffering=1))  # noqa: SIM115
    return then_pause(lambda: rows.writerow(["line"]))


@ways("kill", stops="write to an open descriptor")
def test_a_step_writes_to_a_descriptor_that_was_already_open():
    descriptor = os.open("deeds", os.O_WRONLY | os.O_APPEND)
    return then_pause(lambda: os.write(descriptor, b"line\n"))


@ways("kill", stops="mapped into memory")
def test_a_step_writes_to_a_mapped_file():
    Path("counter").write_bytes(b"0")
    counter = mmap.mmap(os.open("counter", os.O_RDWR), 1)
    return then_pause(lambda: counter.write(b"1"))


@ways("kill", stops="move inbox.txt")
def test_a_step_moves_a_file():
    Path("inbox.txt").touch()
    return then_pause(lambda: Path("inbox.txt").rename("done.txt"))


@ways("kill", stops="(run sh)")
def test_a_step_runs_a_program_whose_arguments_stay_out_of_the_message():
    return then_pause(lambda: subprocess.run(["sh", "-c", "echo secret >> deeds"], check=True))


@ways("kill", "wait", stops="change shop.db")
def test_a_step_changes_a_database_that_was_already_open():
    database = sqlite3.connect("shop.db", isolation_level=None, check_same_thread=False)
    cursor = database.cursor().execute("CREATE TABLE IF NOT EXISTS orders (name)")

    def work(flow):
        cursor.execute("WITH new AS (SELECT 'a') INSERT INTO orders SELECT * FROM new")
        pause()
        return database.execute("SELECT count(*) FROM orders").fetchone()

    return flow_of(work)


@ways("kill", stops="a SQLite connection")
def test_a_connection_that_is_not_watched_fails_closed():
    database = sqlite3.Connection("shop.db", check_same_thread=False)
    return then_pause(lambda: database.execute("CREATE TABLE IF NOT EXISTS orders (name)"))


@ways("kill", stops="the native module ctypes")
def test_a_function_of_a_c_library_fails_closed():
    run = ctypes.CDLL(None).system
    return then_pause(lambda: run(b"echo line >> deeds"))


@ways("kill", stops="the native module pyarrow")
def test_a_native_module_behind_a_helper_fails_closed():
    import pyarrow.parquet

    class Exports:
        def save(self):
            pyarrow.parquet.write_table(pyarrow.table({"cents": [1]}), "table.parquet")

    return then_pause(lambda: Exports().save())


@ways("kill", stops="the native module pyarrow")
def test_a_native_module_that_the_step_imports_itself_fails_closed():
    def work():
        import pyarrow

        pyarrow.OSFile("table.bin", "wb").close()

    return then_pause(work)


def background_thread(take):
    """As a module starts one when it is imported."""
    done = threading.Event()
    threading.Thread(target=lambda: (did(take()), done.set()), name="mailer", daemon=True).start()
    return done


@ways("kill", "wait", stops="the queue of a background thread", held=True)
def test_a_step_puts_work_on_the_queue_of_a_background_thread():
    outbox = queue.Queue()
    done = background_thread(outbox.get)
    return then_pause(lambda: (outbox.put("mail"), done.wait()))


@ways("kill", stops="on the background thread 'mailer'")
def test_a_step_wakes_a_background_thread():
    wanted = threading.Event()
    done = background_thread(wanted.wait)
    return then_pause(lambda: (wanted.set(), done.wait()))


@ways("kill", stops="on the background thread 'mailer'")
def test_a_step_wakes_a_thread_that_the_factory_started():
    def factory():
        wanted = threading.Event()
        done = background_thread(wanted.wait)
        return then_pause(lambda: (wanted.set(), done.wait()))()

    return factory


@ways("kill", stops="step 'two', which had made contact")
def test_a_step_wakes_a_thread_that_an_earlier_step_started():
    wanted, done = threading.Event(), threading.Event()
    worker = threading.Thread(target=lambda: (wanted.wait(), did("mail"), done.set()), daemon=True)
    return flow_of(lambda flow: worker.start(), lambda flow: (wanted.set(), done.wait(), pause()))


# Hooks and listeners


def audited(hook):
    register_before_tool_call_hook(hook)
    return lambda: crew_of([call("pay", name="a"), paused("Paid.")], payer())


@ways("kill", stops="where a hook or a listener had made contact")
def test_a_hook_of_the_jobs_own_crew_is_not_repeated():
    return audited(lambda context: did("audit"))


@ways("kill", stops="step 'one', which had made contact")
def test_a_hook_is_plain_code_of_the_step_around_its_crew():
    crew = audited(lambda context: did("audit"))
    return flow_of(lambda flow: crew().kickoff().raw)


@ways("kill")
def test_a_resumable_hook_stops_nothing():
    return audited(resumable(lambda context: Path("last-tool.txt").write_text(context.tool_name) and None))


@ways("kill", stops="append to deeds")
def test_a_listener_is_not_repeated():
    told = threading.Event()
    crewai_event_bus.on(TaskStartedEvent)(lambda source, event: (did("told"), told.set()))
    return lambda: crew_of([lambda messages: (told.wait(), pause(), "Done.")[-1]])


@ways("kill")
def test_a_resumable_tool_stops_nothing():
    @resumable
    @tool("draft")
    def draft() -> str:
        """Write a draft."""
        Path("draft.txt").write_text("all")
        return "written"

    return flow_of(lambda flow: crew_of([call("draft"), paused("Done.")], draft).kickoff().raw)


# Undeclared tools


def fails_once(first_try):
    tries = []

    @tool("export")
    def export() -> str:
        """Export the orders."""
        tries.append(1)
        first_try()
        if len(tries) == 1:
            raise ConnectionError("busy")
        return "exported"

    return lambda: crew_of([call("export"), call("export"), "{results}"], export)


@ways("live")
def test_a_tool_that_raised_after_rewriting_a_file_is_called_again():
    return fails_once(lambda: (Path("orders.tmp").write_text("all"), Path("orders.tmp").replace("orders.csv")))


@pytest.mark.parametrize("change", ["own contact", "an effect inside"])
def test_a_tool_that_raised_after_a_change_is_uncertain(change, open_runtime, tmp_path):
    from crewledger.flows import effect

    def append():
        with (tmp_path / "orders").open("a") as orders:
            orders.write("row")

    job = open_runtime(fails_once(append if change == "own contact" else effect(append))).start("it")
    assert [effect.name for effect in job.uncertain_effects] == ["export"]
    assert (tmp_path / "orders").read_text() == "row"


@ways("kill", stops="to spare this stop, declare it @read_only if it changes nothing")
def test_a_tool_that_is_cut_short_says_how_to_declare_it():
    @tool("think")
    def think() -> str:
        """Think."""
        return str(pause())

    return lambda: crew_of([call("think"), "Done."], think)


@ways("kill", stops="'send' had made contact with the outside world (append to deeds); to spare this stop, declare it")
def test_a_tool_that_is_cut_short_says_what_it_had_done():
    @tool("send")
    def send() -> str:
        """Send."""
        did("mail")
        return str(pause())

    return lambda: crew_of([call("send"), "Done."], send)


@ways("wait", held=False)
def test_a_tool_without_contact_is_left_for_an_approval_inside_it():
    @tool("refund")
    def refund() -> str:
        """Refund."""
        effect(did)("reserve")
        return str(pause())

    return lambda: crew_of([call("refund"), "{results}"], refund)


@ways("wait", held=True)
def test_a_tool_with_contact_waits_in_place_for_an_approval_inside_it():
    @tool("refund")
    def refund() -> str:
        """Refund."""
        did("reserve")
        return str(pause())

    return lambda: crew_of([call("refund"), "{results}"], refund)


# Leaving memory


def guarded(work):
    handled = []

    def step(flow):
        try:
            work()
        except Exception:
            handled.append("error")
        return handled

    return flow_of(step)


def asker(**options):
    @tool("ask")
    def ask() -> str:
        """Ask."""
        return str(pause())

    return crew_of([call("ask"), "Asked."], resumable(ask), **options)


@ways("wait", held=False)
def test_no_handler_runs_around_a_crew():
    return guarded(lambda: asker().kickoff())


@ways("wait", held=False)
def test_no_handler_runs_around_a_crew_with_an_async_task():
    return guarded(lambda: asker(async_execution=True).kickoff())


@ways("wait", held=False)
def test_no_handler_runs_around_an_awaited_crew():
    return guarded(lambda: asyncio.run(asker().kickoff_async()))


@ways("wait", held=False)
def test_a_finally_block_makes_its_contact_once():
    def work(flow):
        try:
            pause()
        finally:
            did("cleaned up")
        return deeds()

    return flow_of(work)
