"""Code that replay would not bring back as it was: its job waits in place, and stops after a crash."""

import asyncio
import os
import random
import sqlite3
import threading
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from crewai.tools import tool

from crewledger import flows
from crewledger.flows.testing import call
from support.ordinary import crew_of, deeds, did, effect, flow_of, pause, paused, way, ways

slow = pytest.mark.slow


def gated(function):
    return function if way() == "plain" else flows.effect(approval=True)(function)


def shop():
    database = sqlite3.connect("shop.db", isolation_level=None, check_same_thread=False)
    database.execute("CREATE TABLE IF NOT EXISTS orders (name)")
    return database


def built_with(setup, flow):
    def factory():
        setup()
        return flow()

    return factory


@ways("kill", "wait", stops="read deeds, which the job then changed", held=True)
def test_a_step_read_a_file_that_its_effect_changed():
    pay = effect(lambda: did("pay"))
    return flow_of(lambda flow: (len(deeds()), pay(), pause()))


@slow
@ways("kill", "wait", stops="read shop.db", held=True)
def test_a_step_queried_a_database_that_its_effect_changed():
    database = shop()
    add = effect(lambda: database.execute("INSERT INTO orders VALUES ('a')").rowcount)
    return flow_of(lambda flow: (database.execute("SELECT count(*) FROM orders").fetchone(), add(), pause()))


@slow
@ways("kill", "wait", stops="listed outbox", held=True)
def test_a_step_listed_a_folder_that_its_effect_filled():
    os.makedirs("outbox", exist_ok=True)
    write = effect(lambda: Path("outbox/a").write_text("a"))
    return flow_of(lambda flow: (os.listdir("outbox"), write(), pause()))


@slow
@ways("kill", "wait", stops="looked for done", held=True)
def test_a_step_looked_for_a_file_that_its_effect_made():
    write = effect(lambda: Path("done").write_text("a"))
    return flow_of(lambda flow: (Path("done").exists(), write(), pause()))


@slow
@ways("kill", "wait", held=False)
def test_reading_in_a_finished_step_or_after_the_change_stops_nothing():
    pay = effect(lambda: did("pay"))
    return flow_of(lambda flow: deeds(), lambda flow: (pay(), deeds(), pause()))


@slow
@ways("kill", "wait", stops="the factory, which read deeds", held=True)
def test_a_factory_read_a_file_that_a_step_changed():
    def factory():
        number = len(deeds())
        return flow_of(lambda flow: did(f"invoice {number}"), lambda flow: (pause(), number))()

    return factory


@slow
@ways("kill", "wait", stops="the factory, which rewrote report", held=True)
def test_a_factory_empties_a_file_that_a_step_filled():
    report = Path("report")
    flow = flow_of(lambda flow: report.write_text("a"), lambda flow: (pause(), report.read_text()))
    return built_with(lambda: report.write_text(""), flow)


@slow
@ways("kill", "wait", stops="the factory, which had made contact", held=True)
def test_a_factory_changes_the_world():
    return built_with(lambda: did("opened"), flow_of(lambda flow: pause()))


@slow
@ways("kill")
def test_a_factory_that_makes_sure_of_a_folder_and_a_table_stops_nothing():
    return built_with(lambda: (os.makedirs("out", exist_ok=True), shop().commit()), flow_of(lambda flow: pause()))


@slow
@ways("kill")
def test_a_resumable_factory_may_touch_the_world():
    def log():
        with open("starts", "a") as starts:
            starts.write("started")

    return flows.resumable(built_with(log, flow_of(lambda flow: pause())))


def mailing_later():
    """Two steps. The first starts a thread, which acts when the second says so."""
    go, threads = flows.transient(threading.Event()), flows.transient([])

    def start(flow):
        did("order")
        threads.append(threading.Thread(target=lambda: (go.wait(), did("mail"))))
        threads[0].start()

    return start, lambda: (go.set(), [thread.join() for thread in threads], None)[-1]


@ways("kill", "wait", stops="step 'one', which left a thread", held=True)
def test_a_finished_step_left_a_thread_that_has_yet_to_act():
    start, finish = mailing_later()
    return flow_of(start, lambda flow: (pause(), finish()))


@slow
@ways("kill")
def test_a_thread_that_has_acted_and_ended_stops_nothing():
    start, finish = mailing_later()
    return flows.resumable(flow_of(start, lambda flow: (finish(), pause())))


@slow
@ways("kill")
def test_a_timer_that_was_cancelled_stops_nothing():
    def watchdog(flow):
        timer = threading.Timer(60, did, ["too slow"])
        timer.start()
        timer.cancel()

    return flow_of(watchdog, lambda flow: pause())


@slow
@ways("kill", "wait", stops="left a thread or a task", held=True)
def test_a_finished_step_left_a_task():
    from crewai.flow.flow import Flow, listen, start

    tasks = flows.transient([])

    async def mail():
        while "paused" not in deeds():
            await asyncio.sleep(0.01)
        did("mail")

    class Mails(Flow):
        @start()
        async def one(self):
            tasks.append(asyncio.create_task(mail()))

        @listen(one)
        async def two(self):
            await asyncio.to_thread(pause)
            did("paused")
            await asyncio.gather(*tasks)
            return "done"

    return Mails


@slow
@ways("kill", stops="the background thread 'mailer'")
def test_a_background_thread_took_its_work_from_a_list():
    outbox, asked, sent = [], flows.transient(threading.Event()), flows.transient(threading.Event())
    threading.Thread(target=lambda: (asked.wait(), did(outbox.pop()), sent.set()), name="mailer", daemon=True).start()

    @tool("mail")
    def mail() -> str:
        """Queue a mail."""
        outbox.append("mail")
        return "queued"

    def answer(messages):
        asked.set()
        sent.wait()
        return paused("done")(messages)

    return lambda: crew_of([call("mail"), answer], mail)


@slow
@ways("wait", held=True)
def test_an_approval_of_a_date_that_is_worked_out_from_the_clock():
    book = gated(lambda until: did("booked"))
    return flow_of(lambda flow: book(datetime.now() + timedelta(days=30)))


@slow
@ways("wait", held=True)
def test_arguments_that_differ_in_each_attempt_are_not_asked_about_for_ever():
    book = gated(lambda until: did("booked"))
    return flow_of(lambda flow: book(time.monotonic()))


@slow
@ways("wait", held=True)
def test_a_step_draws_a_random_number():
    random.seed(1)
    return flow_of(lambda flow: (random.random(), pause()))


@slow
@ways("wait", held=True)
def test_a_step_holds_a_lock():
    lock = threading.Lock()
    return flow_of(lambda flow: (lock.acquire(timeout=1), pause(), lock.release()))


@slow
@ways("kill")
def test_what_a_finished_call_wrote_to_an_open_file_is_not_lost_in_its_buffer():
    report = open("report", "a")  # noqa: SIM115
    write = effect(lambda line: report.write(line))
    read = effect(lambda: (report.close(), Path("report").read_text()))
    return flow_of(lambda flow: (write("a"), pause(), write("b"), read()))


@slow
@ways("kill", "wait", stops="read deeds, which the job then changed", held=True)
def test_a_step_read_a_file_that_a_program_changed():
    run = effect(lambda: os.system("echo ran >> deeds"))
    return flow_of(lambda flow: (len(deeds()), run(), pause()))


@slow
@ways("wait", held=True)
def test_a_step_waits_beside_a_finished_one_that_wrote_the_same_list():
    from crewai.flow.flow import Flow, and_, listen, start

    began, ended = flows.transient(threading.Event()), flows.transient(threading.Event())

    class Notes(Flow):
        @start()
        def plan(self):
            self.state["notes"] = []

        @listen(plan)
        def quick(self):
            began.wait()
            self.state["notes"].append("quick")
            did("quick")

        @listen(quick)
        def after(self):
            ended.set()

        @listen(plan)
        def asks(self):
            self.state["notes"].append("asks")
            began.set()
            ended.wait()
            pause()

        @listen(and_(after, asks))
        def report(self):
            return str(self.state["notes"])

    return Notes
