"""Schedules in the store, on a clock that the test moves."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace

import pytest

from crewledger.flows import Entry, Runtime, Schedule, current_job
from crewledger.flows.model.plans import CrewPlan
from crewledger.flows.model.principal import Principal, local_principal
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.backup import back_up
from crewledger.flows.service.maintenance.retention import erase
from crewledger.flows.service.queueing import scheduler
from crewledger.flows.store import schedules
from crewledger.receipts import StoreError
from support.flows import flow_of
from support.waiting import wait_until

HOURLY = Schedule("report", "0 * * * *", inputs={"topic": "otters"})
#: For rules whose SQL the other tests here run on PostgreSQL too.
on_sqlite = pytest.mark.parametrize("connect", ["sqlite"], indirect=True)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(time=lambda: clock.now, monotonic=time.monotonic)
    clock.set = lambda text: setattr(clock, "now", datetime.fromisoformat(f"2027-01-01T{text}+00:00").timestamp())
    clock.set("00:30")
    monkeypatch.setattr(scheduler, "time", clock)
    return clock


@pytest.fixture
def start(connect, clock):
    """Starts a process that has these schedules. Call what it returns to let it look, at a time of day."""

    def start(*declared, crew="crew", jobs=None):
        process = scheduler.Scheduler(jobs or connect(), {crew: CrewPlan(schedules=declared)})
        process.register()
        return lambda when=None: (when and clock.set(when)) or process.fire_due()

    return start


def runs(jobs, *, end=True):
    """The times of all runs so far."""
    found = JobService(jobs).jobs(local_principal(), limit=1000).jobs[::-1]
    for job in found if end else ():
        jobs.request_stop(job.action_id, "cancel")
    return [job.tags["scheduled_for"][11:16] for job in found]


def listed(jobs, who=None):
    return JobService(jobs).schedules(who or local_principal()).schedules


def test_a_schedule_starts_an_unattended_job_at_its_time_and_none_from_before(connect, start):
    jobs, look = connect(), start(HOURLY)
    look("00:59:59")
    [view] = listed(jobs)
    assert (runs(jobs), view.last_run, f"{view.next_run_at:%H:%M}") == ([], None, "01:00")
    look("01:00"), look()
    [view] = listed(jobs)
    job = jobs.states.get(view.last_run.action_id)
    assert (job.attended, job.options.tags["schedule"], jobs.states.input(job)) == (False, "report", HOURLY.inputs)
    assert (view.last_run.phase, f"{view.next_run_at:%H:%M}", runs(jobs)) == ("queued", "02:00", ["01:00"])
    assert listed(jobs, Principal(name="ann", roles=("caller",), crews=("other",))) == []


@on_sqlite
def test_after_downtime_only_the_latest_time_fires(connect, start, clock):
    start(HOURLY)
    clock.set("05:20")
    start(HOURLY)(), start(HOURLY)()
    assert runs(connect()) == ["05:00"]


def test_a_time_is_skipped_while_the_last_run_is_open(connect, start):
    jobs, look = connect(), start(HOURLY)
    look("01:00"), look("02:00")
    assert runs(jobs) == ["01:00"] and f"{listed(jobs)[0].last_skipped_at:%H:%M}" == "02:00"
    look("02:30"), look("03:00")
    assert runs(jobs) == ["01:00", "03:00"]


@on_sqlite
def test_a_pause_is_like_downtime(connect, start):
    jobs, look = connect(), start(HOURLY)
    jobs.pauses.pause("crew")
    look("01:00"), look("02:00")
    assert runs(jobs) == []
    jobs.pauses.unpause()
    look("02:00:01")
    assert runs(jobs) == ["02:00"]


@on_sqlite
def test_an_edit_counts_from_when_it_is_deployed_and_an_older_process_follows_it(connect, start, clock):
    jobs, old = connect(), start(HOURLY)
    clock.set("02:20")
    new = start(Schedule("report", "15 * * * *"))
    new(), old(), old("03:00"), old("03:15"), new()
    assert runs(jobs) == ["03:15"] and listed(jobs)[0].cron == "15 * * * *"


@on_sqlite
def test_new_inputs_lose_no_missed_time(connect, start, clock):
    jobs = connect()
    start(HOURLY)
    clock.set("01:10")
    start(Schedule("report", "0 * * * *", inputs={"topic": "owls"}))()
    assert jobs.states.input(jobs.states.get(listed(jobs)[0].last_run.action_id)) == {"topic": "owls"}


def test_a_removed_schedule_is_gone_and_comes_back_as_a_new_one(connect, start, clock):
    jobs = connect()
    start(HOURLY), start(crew="other")
    assert len(listed(jobs)) == 1
    start()("03:30")
    assert listed(jobs) == []
    look = start(HOURLY)
    look(), look("04:00")
    assert runs(jobs) == ["04:00"]


@on_sqlite
def test_a_script_without_the_schedule_takes_nothing_from_a_server_that_has_it(connect, start):
    jobs, server = connect(), start(HOURLY)
    start()
    server("01:00")
    assert runs(jobs) == ["01:00"] and len(listed(jobs)) == 1


@pytest.mark.parametrize("remove", [erase, lambda jobs, action_id: jobs.states.archive(action_id)])
@on_sqlite
def test_a_run_that_was_erased_or_archived_neither_repeats_nor_blocks(connect, start, clock, remove):
    jobs, look = connect(), start(HOURLY)
    look("01:00"), runs(jobs)
    remove(jobs, first := listed(jobs)[0].last_run.action_id)
    # The clock is set back, and an edit makes the same time due again.
    clock.set("00:50")
    look = start(Schedule("report", "0 1,2 * * *"))
    look("01:00")
    assert listed(jobs)[0].last_run.action_id == first and not jobs.queue.any_ready()
    look("02:00")
    assert listed(jobs)[0].last_run.phase == "queued"


@on_sqlite
def test_a_crash_while_firing_leaves_neither_half(connect, start, monkeypatch):
    jobs, look, advance = connect(), start(HOURLY), schedules.advance

    def cut_off(*arguments, **more):
        advance(*arguments, **more)
        raise StoreError("cut off")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(schedules, "advance", cut_off)
        look("01:00")
    assert runs(jobs) == []
    look()
    assert runs(jobs) == ["01:00"]


def test_a_restored_backup_does_not_repeat_a_time_that_the_original_has_run(tmp_path, clock):
    original, plans = Jobs.open(tmp_path / "state"), {"crew": CrewPlan(schedules=[HOURLY])}
    scheduler.Scheduler(original, plans).register()
    back_up(original, tmp_path / "copy")
    restored = scheduler.Scheduler(copy := Jobs.open(tmp_path / "copy"), plans)
    for when in ("01:30", "02:00"):
        clock.set(when)
        restored.fire_due()
    assert runs(copy) == ["02:00"]
    original.close(), copy.close()


def test_at_random_nodes_that_race_and_restart_fire_each_time_once(connect, start, clock):
    chance, jobs, expected = random.Random(1), connect(), []
    stores = [connect() for _ in range(3)]
    nodes, hour = [start(HOURLY, jobs=store) for store in stores], 0
    with ThreadPoolExecutor(3) as pool:
        for _ in range(30):
            clock.now += chance.choice([0, 1, 600, 1799, 3600, 7300])
            restarted = chance.randrange(3)
            nodes[restarted] = start(HOURLY, jobs=stores[restarted])
            is_open = jobs.queue.any_ready()
            list(pool.map(lambda look: look(), chance.sample(nodes, chance.randint(1, 3))))
            if hour != (hour := int(clock.now // 3600 % 24)) and not is_open:
                expected.append(f"{hour:02}:00")
            assert runs(jobs, end=chance.random() < 0.7) == expected
    assert len(expected) > 5


def test_an_open_runtime_fires_and_runs_its_schedules(tmp_path, clock):
    entry = Entry(flow_of(lambda: current_job().tags["scheduled_for"]), schedules=[HOURLY])
    with Runtime({"crew": entry}, tmp_path / "state") as runtime:
        clock.set("01:00")
        run = wait_until(lambda: (last := runtime.schedules()[0].last_run) and last.status != "running" and last)
        assert runtime.get(run.action_id).output["raw"] == "2027-01-01T01:00:00Z"
