"""Who goes next, and what holds a job back, in the store alone."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

from crewledger.flows.model.errors import QueueFull, RegistryError
from crewledger.flows.model.plans import ConcurrencyLimits, CrewPlan
from crewledger.flows.model.policy import Policy
from crewledger.flows.model.principal import Principal, acting_as
from crewledger.flows.model.request import Request
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.model.views import JobError
from crewledger.flows.model.waits import Wait
from crewledger.flows.service.access.rules import Offer
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.retention import erase
from crewledger.flows.service.queueing.due_work import DueWork
from support.waiting import wait_until

#: For rules whose SQL the other tests here run on PostgreSQL too.
on_sqlite = pytest.mark.parametrize("connect", ["sqlite"], indirect=True)


class Node:
    """A process that runs jobs, without any crew."""

    def __init__(self, jobs, **limits):
        self.jobs, self.owner = jobs, jobs.database.owners.take()
        self.limits = {crew: ConcurrencyLimits(per_crew=most, per_key=each) for crew, (most, each) in limits.items()}
        self.due = DueWork(jobs, {crew: CrewPlan(limits=self.limits.get(crew)) for crew in ("crew", "other")})

    def admit(self, action_id, crew="crew", caller="ann", timeout_ms=None, **options):
        with acting_as(caller):
            return self.jobs.admit(Request(crew, action_id, timeout_ms=timeout_ms, options=StartOptions(**options)))

    def claim(self, action_id):
        return self.jobs.claim(action_id, self.owner.token, self.limits.get)

    def change(self, action_id, how):
        return self.jobs.states.change(action_id, "test", lambda job, _: list(filter(None, [how(job)])))

    def end(self, action_id):
        self.change(action_id, lambda job: job.complete({}))

    def ready(self):
        return [pick.action_id for pick in self.due.pick(100)]

    def run_all(self):
        order = []
        while picks := self.due.pick(1):
            action_id = picks[0].action_id
            assert self.claim(action_id)
            self.end(action_id)
            order.append(action_id)
        return order


@on_sqlite
def test_priority_comes_first_and_then_age(connect):
    node = Node(connect())
    for action_id, priority in {"a": 0, "b": -1, "c": 5, "d": 0, "e": 5}.items():
        node.admit(action_id, priority=priority)
    node.admit("f", "other", priority=3)
    assert node.run_all() == list("cefadb")


@pytest.mark.parametrize("difference", [{"concurrency_key": "k"}, {"caller": "bob"}, {"crew": "other"}], ids=str)
@on_sqlite
def test_a_backlog_takes_turns_with_a_newcomer(connect, difference):
    node = Node(connect())
    for n in range(4):
        node.admit(f"big-{n}")
    for n in range(2):
        node.admit(f"small-{n}", **difference)
    assert node.run_all() == ["big-0", "small-0", "big-1", "small-1", "big-2", "big-3"]


@on_sqlite
def test_many_keys_give_a_caller_no_more_turns_and_go_oldest_first(connect):
    node = Node(connect())
    for key in "zayb":
        node.admit(key, concurrency_key=key)
    node.admit("bob", caller="bob")
    assert node.run_all() == ["z", "bob", "a", "y", "b"]


def test_a_blocked_job_blocks_nobody(connect):
    node = Node(connect(), crew=(None, 1))
    for n in range(3):
        node.admit(f"hot-{n}", concurrency_key="hot", priority=9 - n)
        node.admit(f"turn-{n}", session_id="chat", priority=n)
        node.admit(f"paused-{n}", "other", priority=99)
        node.admit(f"unknown-{n}", "another node's", priority=99)
    node.admit("last", priority=-1)
    node.jobs.pauses.pause("other")
    assert node.ready() == ["hot-0", "turn-0", "last"]


@pytest.mark.parametrize(("limits", "claimed"), [((3, None), 3), ((None, 2), 4)])
def test_limits_hold_when_nodes_claim_at_once(connect, limits, claimed):
    nodes = [Node(connect(), crew=limits) for _ in range(8)]
    for n in range(8):
        nodes[0].admit(f"job-{n}", concurrency_key="ab"[n % 2])
    with ThreadPoolExecutor(8) as pool:
        assert sum(map(bool, pool.map(lambda n: nodes[n].claim(f"job-{n}"), range(8)))) == claimed
    assert nodes[0].ready() == []


def test_a_dead_owner_frees_its_place(connect):
    killed, node = Node(connect(), crew=(1, None)), Node(connect(), crew=(1, None))
    node.admit("first")
    killed.claim("first")
    second = node.admit("second", priority=1)
    assert node.due.catch_up().changed == [] and not node.due.may_start(second)
    killed.owner.end()
    wait_until(lambda: node.due.catch_up().changed == ["first"])
    assert node.due.may_start(second) and node.run_all() == ["second", "first"]


@on_sqlite
def test_a_job_that_waits_in_place_holds_no_place_and_needs_one_to_go_on(connect):
    node = Node(connect(), crew=(1, None))
    node.admit("held"), node.admit("next")
    node.claim("held")

    def hold(job):
        job.waiting_for = [Wait("feedback", "question")]
        job.hold("it cannot be replayed", for_step=False)

    held = node.change("held", hold)
    assert node.claim("next")
    assert node.jobs.settle_wait(held, "question", "yes").phase == "queued" and node.ready() == []
    node.end("next")
    assert node.ready() == ["held"]


@on_sqlite
def test_a_session_goes_in_order_through_a_wait_a_cancel_and_a_failure(connect):
    node = Node(connect())
    for n in range(4):
        node.admit(f"turn-{n}", session_id="chat", priority=n)
    node.admit("same id, other crew", "other", session_id="chat")
    assert node.claim("same id, other crew") and node.claim("turn-0")
    waiting = node.change("turn-0", lambda job: job.leave_memory([Wait("retry", "again")], None))
    assert node.ready() == [] and not node.claim("turn-1")
    node.jobs.request_stop("turn-1", "cancel")
    node.jobs.settle_wait(waiting, "again", None)
    assert node.ready() == ["turn-0"] and node.claim("turn-0")
    node.change("turn-0", lambda job: job.fail(JobError(type="Error", message="")))
    assert node.ready() == ["turn-2"]
    node.jobs.resume("turn-0")
    assert node.ready() == ["turn-0"] and not node.claim("turn-2") and node.claim("turn-0")
    node.change("turn-0", lambda job: job.fail(JobError(type="Error", message="")))
    assert node.claim("turn-2")
    node.jobs.resume("turn-0")
    assert node.ready() == [] and not node.claim("turn-0")
    node.end("turn-2")
    assert node.run_all() == ["turn-0", "turn-3"]


def test_a_session_loses_no_turn_when_nodes_admit_and_end_at_once(connect):
    nodes = [Node(connect()) for _ in range(4)]

    def work(n):
        ran = []
        for turn in range(5):
            nodes[n].admit(f"{n}-{turn}", session_id="chat")
            for action_id in nodes[n].ready():
                if nodes[n].claim(action_id):
                    assert len(nodes[n].jobs.queue.owned()) == 1
                    nodes[n].end(action_id)
                    ran.append(action_id)
        return ran

    with ThreadPoolExecutor(4) as pool:
        ran = [action_id for some in pool.map(work, range(4)) for action_id in some]
    assert len({*ran, *nodes[0].run_all()}) == 20


@pytest.mark.parametrize("seed", range(12))
@on_sqlite
def test_at_random_each_pick_is_the_best_that_may_run_and_nobody_starves(connect, seed):
    chance = random.Random(seed)
    limits = {"crew": (chance.choice([None, 2, 3]), chance.choice([None, 1, 2])), "other": (None, None)}
    node, jobs, queued, executing, passed_over = Node(connect(), **limits), {}, [], [], Counter()

    def may_run(action_id):
        job = jobs[action_id]
        most, each = limits[job["crew"]]
        beside = [jobs[other]["concurrency_key"] for other in executing if jobs[other]["crew"] == job["crew"]]
        session = [key for key in jobs if key in queued + executing and jobs[key]["crew"] == job["crew"]]
        session = [key for key in session if jobs[key]["session_id"] == job["session_id"]]
        return not (
            (most and len(beside) >= most)
            or (each and job["concurrency_key"] and beside.count(job["concurrency_key"]) >= each)
            or (job["session_id"] and session[0] != action_id)
        )

    def lane(action_id):
        return tuple(jobs[action_id][name] for name in ("crew", "priority", "caller", "concurrency_key"))

    for step in range(120):
        if (draw := chance.random()) < 0.45:
            jobs[action_id := f"job-{step}"] = {
                "crew": chance.choice(["crew", "crew", "other"]),
                "priority": chance.choice([0, 0, 0, 1, -1]),
                "caller": chance.choice(["ann", "bob"]),
                "concurrency_key": chance.choice([None, "a", "b"]),
                "session_id": chance.choice([None, None, "chat"]),
            }
            node.admit(action_id, **jobs[action_id])
            queued.append(action_id)
        elif draw < 0.7 and executing:
            node.end(executing.pop(chance.randrange(len(executing))))
        else:
            picks = node.due.pick(count := chance.randint(1, 2))
            for pick in picks:
                able = list(filter(may_run, queued))
                best = [key for key in able if jobs[key]["priority"] == max(jobs[key]["priority"] for key in able)]
                assert pick.action_id == next(key for key in best if lane(key) == lane(pick.action_id))
                assert node.claim(pick.action_id)
                queued.remove(pick.action_id), executing.append(pick.action_id)
                rivals = {jobs[key]["crew"] for key in best} - {pick.crew_id}
                priority = jobs[pick.action_id]["priority"]
                for crew in limits:
                    passed_over[crew, priority] = passed_over[crew, priority] + 1 if crew in rivals else 0
                assert max(passed_over.values()) <= 2
            assert len(picks) == count or not any(map(may_run, queued))
            assert not any(node.claim(key) for key in queued[:3] if not may_run(key))


def test_the_work_of_a_pick_and_of_a_poll_does_not_grow_with_the_queue(tmp_path):
    node = Node(jobs := Jobs.open(tmp_path), crew=(None, 1))
    node.admit("executing", concurrency_key="hot"), node.claim("executing")
    node.admit("wanted", priority=-1)

    def steps(more):
        jobs.database.write(
            lambda transaction: transaction.executemany(
                "INSERT INTO jobs (action_id, state_id, crew_id, status, phase, fence, revision, caller, "
                "concurrency_key) VALUES (?, ?, 'crew', 'running', ?, 0, 0, 'ann', 'hot')",
                [(f"{n}", f"{n}", ("queued", "waiting")[n % 2]) for n in more],
            )
        )
        counted = []
        with jobs.database._connection() as connection:
            connection.set_progress_handler(lambda: counted.append(1), 1)
        assert node.due.catch_up(["executing"]).any_queued and node.ready() == ["wanted"]
        connection.set_progress_handler(None, 1)
        return len(counted)

    few = steps(range(10))
    assert 0 < steps(range(10, 10_000)) <= few
    jobs.close()


def test_a_full_queue_refuses_only_the_customer_who_filled_it(connect):
    service = JobService(connect(), Offer(max_queued_jobs=2))

    def accepts(action_id, caller="ann", **options):
        who = Principal(name=caller, roles=("caller",))
        try:
            return bool(service.admit(who, Request("crew", action_id, options=StartOptions(**options))))
        except QueueFull:
            return False

    assert [accepts(f"a-{n}", concurrency_key="a") for n in (0, 1, 2, 0)] == [True, True, False, True]
    assert accepts("b", concurrency_key="b") and accepts("no key") and accepts("bob", "bob", concurrency_key="a")
    # New keys are no way around the limit.
    assert [accepts(f"own-{n}", concurrency_key=f"own-{n}") for n in range(17)] == [True] * 16 + [False]
    assert accepts("bob again", "bob")


@on_sqlite
def test_erasing_a_job_removes_its_key_and_its_session(connect):
    node = Node(jobs := connect())
    node.admit("job", concurrency_key="secret", session_id="secret")
    node.run_all()
    erase(jobs, "job")
    assert "secret" not in str([dict(row) for row in jobs.database.read("SELECT * FROM jobs")])


@on_sqlite
def test_a_job_waits_for_its_start_and_its_timeout_runs_from_then(connect, monkeypatch):
    node, now = Node(connect()), time.time()
    start_at = datetime.fromtimestamp(now, timezone.utc) + timedelta(hours=1)
    job = node.admit("later", timeout_ms=1000, start_at=start_at)
    [wait] = job.view().waiting_for
    assert (job.phase, job.deadline, wait["kind"]) == ("waiting", None, "timer")
    assert datetime.fromisoformat(wait["due_at"].replace("Z", "+00:00")) == start_at
    node.admit("cancelled", start_at=start_at)
    assert node.jobs.request_stop("cancelled", "cancel").status == "cancelled"
    assert node.admit("past", start_at=start_at - timedelta(days=1)).phase == "queued"
    assert node.due.catch_up().changed == [] and node.run_all() == ["past"] and not node.claim("later")
    # Nothing looked at the store until long after the start.
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    assert node.due.catch_up().changed == ["later"]
    assert node.jobs.states.get("later").deadline == now + 7201 and node.run_all() == ["later"]


@on_sqlite
def test_a_resume_does_not_bring_the_start_forward(connect):
    node = Node(connect())
    node.admit("later", start_at=datetime.now(timezone.utc) + timedelta(hours=1))
    node.jobs.request_stop("later", "interrupt")
    assert node.jobs.resume("later").phase == "waiting" and node.ready() == []


@pytest.mark.parametrize("name", ["max_concurrency", "max_concurrency_per_key"])
@pytest.mark.parametrize("value", [0, -1, 1.5, "2", True])
def test_a_limit_is_a_whole_number_from_one(name, value):
    with pytest.raises(RegistryError, match=name):
        Policy(**{name: value})
