"""A job's transitions, in any order: its log stays gapless, its ending final, and a stale attempt writes nothing."""

import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.job import Event
from crewledger.flows.model.phases import OWNED, TRANSITIONS
from crewledger.flows.model.request import Request
from crewledger.flows.model.views import JobError
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.recovery import MAX_ATTEMPTS_WITHOUT_PROGRESS
from crewledger.flows.store.outbox import read_outbox
from crewledger.receipts.support.errors import Fenced

REQUEST = Request("crew", "job", timeout_ms=600_000)


def skip_ahead(patch, seconds):
    clock = time.time
    patch.setattr(time, "time", lambda: clock() + seconds)


class Job(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.jobs = Jobs.open(Path(self.folder.name))
        self.job, self.events = self.jobs.admit(REQUEST), []
        #: Each attempt's own copy of the state, and its owner.
        self.attempts = []

    def teardown(self):
        self.jobs.close()
        self.folder.cleanup()

    @rule()
    def claim(self):
        owner = self.jobs.database.owners.take()
        if claimed := self.jobs.claim("job", owner.token):
            assert self.job.phase == "queued" and claimed.fence > self.job.fence
            self.attempts.append((claimed, owner))
        else:
            assert self.job.phase != "queued" or self.job.overdue()

    @precondition(lambda self: self.attempts)
    @rule(pick=st.integers(0, 2), act=st.sampled_from(["progress", "complete", "fail", "park"]))
    def write(self, pick, act):
        own, _ = attempt = self.attempts[-1 - pick % len(self.attempts)]
        current = self.job.phase == "executing" and self.job.attempt == own.attempt
        if act == "park":
            own.leave_memory([], None)
        event = {"complete": lambda: own.complete({}), "fail": lambda: own.fail(JobError(type="E", message=""))}.get(
            act, lambda: Event(act, {})
        )()
        own.event_count += 1
        if current:
            self.jobs.states.save_attempt(own, act, [event], lambda _: None)
        else:
            with pytest.raises(Fenced):
                self.jobs.states.save_attempt(own, act, [event], lambda _: None)
        if act != "progress" or not current:
            self.attempts.remove(attempt)
            attempt[1].end()

    @rule(died=st.booleans(), auto_resume=st.booleans())
    def recover(self, died, auto_resume):
        alive = self.jobs.database.owners.alive(self.job.owner) and not died
        for _, owner in self.attempts if died else ():
            owner.end()
        recovered = self.jobs.recover("job", auto_resume=auto_resume)
        assert recovered == self.job if alive else recovered.phase not in OWNED

    @rule(why=st.sampled_from(["cancel", "timeout", "timeout"]), late=st.booleans())
    def stop(self, why, late):
        with pytest.MonkeyPatch.context() as patch:
            skip_ahead(patch, 700 * late)
            job = self.jobs.request_stop("job", why)
        if self.job.status == "running" and (why == "cancel" or late):
            assert job.phase == ("cancelling" if self.job.phase in OWNED else "done")
        else:
            assert job == self.job

    @rule()
    def finish_stop(self):
        assert self.jobs.finish_stop("job", cut_off=False).phase != "cancelling"

    @rule()
    def resume(self):
        with suppress(Conflict):
            assert self.jobs.resume("job").status != "failed"

    @rule()
    def submit_again(self):
        assert self.jobs.admit(REQUEST) == self.job

    @invariant()
    def the_log_agrees_with_the_state(self):
        job = self.jobs.states.get("job")
        events = self.jobs.events(job)
        assert [event.sequence for event in events] == list(range(job.event_count))
        assert [event.name for event in events if event.terminal] == ([] if job.status == "running" else [job.status])
        assert events[-1].terminal == (job.status != "running")
        for before, now in zip(self.events, events[: len(self.events)], strict=True):
            assert now == before or (before.name == "failed" and now == before._replace(name="interrupted"))
        assert job == self.job or self.job.status not in ("completed", "cancelled")
        assert (job.owner is not None) == (job.phase in OWNED) and not job.uncertain_outcome
        assert self.jobs.states.in_phase(job.phase, ["crew"]) == ["job"]
        assert job.stage in {self.job.stage, *TRANSITIONS[self.job.stage]}
        endings = [event for event in events if event.terminal or event.name == "interrupted"]
        assert [entry.sequence for entry in read_outbox(self.jobs.database)] == list(range(1, len(endings) + 1))
        self.job, self.events = job, events


TestJob = Job.TestCase
TestJob.settings = settings(max_examples=40, stateful_step_count=20)


@pytest.fixture
def jobs(tmp_path):
    with closing(Jobs.open(tmp_path)) as opened:
        yield opened


@pytest.mark.parametrize(("clock", "status"), [("wall", "failed"), ("executing", "running")])
def test_downtime_counts_only_on_the_wall_clock(jobs, monkeypatch, clock, status):
    jobs.admit(Request("crew", "job", timeout_ms=600_000, clock=clock))
    jobs.claim("job", "an owner that has died")
    skip_ahead(monkeypatch, 3600)
    jobs.request_stop("job", "timeout")
    jobs.recover("job", auto_resume=True)
    jobs.claim("job", "the next")
    assert jobs.states.get("job").status == status


def test_attempts_that_record_nothing_end_the_job(jobs):
    jobs.admit(REQUEST)
    while jobs.claim("job", "an owner that has died"):
        job = jobs.recover("job", auto_resume=True)
    assert (job.attempt, job.error.type) == (MAX_ATTEMPTS_WITHOUT_PROGRESS, "CrashLoop")


def test_an_archived_id_never_runs_again(jobs):
    jobs.admit(REQUEST)
    jobs.request_stop("job", "cancel")
    jobs.states.archive("job")
    with pytest.raises(Conflict, match="archived"):
        jobs.admit(REQUEST)


def test_the_request_hash_is_the_gateways():
    plain = Request("one", "act_1", {"q": "hi"}, idempotency_key="k", default_timeout_ms=600_000)
    accented = Request("one", "act_u", {"q": "é ✓"}, idempotency_key="key-2", timeout_ms=5000)
    assert plain.digest() == "003b580100f62f004a3eaad3d13ac75a82098a3c5f5353bd7ab40e9f72e71cf9"
    assert accented.digest() == "cd8b8f2ab39a02feabf6f6f45607a85ab976631233c57ae23fbdad839cf0d378"
