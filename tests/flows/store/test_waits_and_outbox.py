"""The `waits` table and the outbox change in the same transaction as the job, on both databases."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewledger.flows.model.request import Request
from crewledger.flows.model.views import JobError, moment
from crewledger.flows.model.waits import Wait
from crewledger.flows.service.maintenance import retention
from crewledger.flows.store.outbox import read_outbox
from crewledger.flows.store.waits import read_settled
from crewledger.receipts.support.errors import Fenced


def attempt(jobs, action_id, end):
    """Claim the job, and end that attempt with this change."""
    jobs.admit(Request("crew", action_id))
    save(jobs, job := jobs.claim(action_id, "owner"), end)
    return job


def save(jobs, job, end):
    event = end(job)
    job.event_count += 1
    jobs.states.save_attempt(job, "end", [event], lambda _: None)


def question(key, seconds=None):
    return Wait.of("feedback", key, message="a secret", expires_at=seconds and moment(time.time() + seconds))


def waiting_for(*waits):
    return lambda job: job.leave_memory(list(waits), None)


def open_keys(jobs):
    return [row["key"] for row in jobs.database.read("SELECT key FROM waits WHERE settled_at IS NULL ORDER BY key")]


def test_a_job_goes_on_with_its_last_result_and_each_wait_is_settled_once(connect):
    job = attempt(jobs := connect(), "job", waiting_for(question("a"), question("b")))
    assert open_keys(jobs) == ["a", "b"] and read_settled(jobs.database, job.id, "a") is None

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: jobs.settle_wait(job, "a", {"from": number}), range(4)))
    assert [event.name for event in jobs.events(job)].count("answered") == 1
    assert read_settled(jobs.database, job.id, "a").result["from"] in range(4)
    assert (open_keys(jobs), jobs.states.get("job").phase) == (["b"], "awaiting_feedback")

    assert jobs.settle_wait(job, "b", "yes").phase == "queued"
    assert open_keys(jobs) == []


def test_only_a_wait_whose_time_has_come_is_settled_with_none(connect):
    job = attempt(jobs := connect(), "job", waiting_for(question("due", -1), question("later", 3600)))
    assert jobs.settle_all_due_waits() == ["job"]
    assert read_settled(jobs.database, job.id, "due").result is None
    assert (open_keys(jobs), jobs.settle_all_due_waits()) == (["later"], [])


def test_many_due_jobs_go_on_at_once_although_one_is_damaged(connect):
    jobs, names = connect(), [f"job-{number}" for number in range(52)]
    states = [attempt(jobs, name, waiting_for(question("a", -2), question("b", -1))) for name in names]
    damage = "UPDATE flow_states SET state_json = '{' WHERE flow_uuid = ?"
    jobs.database.write(lambda transaction: transaction.execute(damage, [states.pop(1).id]).rowcount)

    assert sorted(jobs.settle_all_due_waits()) == sorted(names)
    assert jobs.states.in_phase("queued", ["crew"]) == [job.action_id for job in states]
    assert {[event.name for event in jobs.events(job)].count("answered") for job in states} == {2}
    assert open_keys(jobs) == ["a", "b"]


def test_a_job_that_has_ended_waits_for_nothing(connect):
    job = attempt(jobs := connect(), "job", waiting_for(question("a", -1)))
    jobs.request_stop("job", "cancel")
    assert jobs.settle_wait(job, "a", "late").status == "cancelled"
    assert jobs.database.read("SELECT * FROM waits") == []


def test_the_outbox_has_each_wait_and_ending_with_the_job_as_it_was(connect):
    job = attempt(jobs := connect(), "job", waiting_for(question("a")))
    jobs.settle_wait(job, "a", "yes")
    for stage in ("failed", "needs_review"):
        attempt(jobs, "job", lambda job, stage=stage: job.fail(JobError(type="Error", message=""), stage))
        jobs.resume("job")
    attempt(jobs, "job", lambda job: job.complete({"raw": "done"}))

    entries = read_outbox(jobs.database)
    assert [(entry.sequence, entry.type, entry.job["attempt"]) for entry in entries] == [
        (1, "job.waiting", 1),
        (2, "job.failed", 2),
        (3, "job.needs_review", 3),
        (4, "job.completed", 4),
    ]
    assert entries[0].job["waiting_for"] == [question("a").view()]
    assert read_outbox(jobs.database, after=2, limit=1) == [entries[2]]


def test_an_ending_that_is_refused_leaves_no_entry(connect):
    (jobs := connect()).admit(Request("crew", "job"))
    stale = jobs.claim("job", "owner")
    jobs.request_stop("job", "cancel")
    with pytest.raises(Fenced):
        save(jobs, stale, lambda job: job.complete({}))
    jobs.finish_stop("job", cut_off=False)
    assert [entry.type for entry in read_outbox(jobs.database)] == ["job.cancelled"]


def test_readers_that_follow_busy_writers_see_one_order_without_gaps(connect):
    jobs, count = connect(), 24

    def write(number):
        attempt(jobs, f"job {number}", waiting_for(question("a")))
        jobs.request_stop(f"job {number}", "cancel")

    def follow(reader):
        seen, give_up = [], time.monotonic() + 120
        while len(seen) < 2 * count and time.monotonic() < give_up:
            seen += read_outbox(reader.database, after=seen[-1].sequence if seen else 0, limit=5)
        return seen

    with ThreadPoolExecutor(6) as pool:
        readers = [pool.submit(follow, connect()) for _ in range(2)]
        list(pool.map(write, range(count)))
    first, second = (reader.result() for reader in readers)
    assert first == second and [entry.sequence for entry in first] == list(range(1, 2 * count + 1))
    for number in range(count):
        assert [entry.type for entry in first if entry.action_id == f"job {number}"] == ["job.waiting", "job.cancelled"]


@pytest.mark.parametrize(
    "remove",
    [
        pytest.param(lambda jobs: retention.erase(jobs, "job"), id="erase"),
        pytest.param(lambda jobs: retention.prune(jobs, 0), id="prune"),
        pytest.param(lambda jobs: jobs.states.archive("job"), id="archive"),
    ],
)
def test_removing_content_empties_both_and_keeps_the_numbers(connect, remove):
    job = attempt(jobs := connect(), "job", waiting_for(question("a")))
    jobs.settle_wait(job, "a", "another secret")
    jobs.request_stop("job", "cancel", "a third")
    remove(jobs)
    assert jobs.database.read("SELECT * FROM waits") == []
    assert [(entry.sequence, entry.action_id, entry.job) for entry in read_outbox(jobs.database)] == [
        (1, "job", None),
        (2, "job", None),
    ]
