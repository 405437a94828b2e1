"""Every change of a job's phase obeys the transition table, whatever is tried in whatever order."""

from contextlib import suppress
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import TRANSITIONS, WAITING, IllegalTransition, Stage, Waiting
from crewledger.flows.model.views import JobError
from crewledger.flows.model.waits import KINDS, Wait, WaitKind

ERROR = JobError(type="Error", message="")
QUESTION = Wait.of("feedback", "fb_1", message="Well?", expires_at="2030-01-02T03:04:05.678901Z")
APPROVAL = Wait.of("approval", "appr_1", expires_at="2030-01-02T03:04:05Z")
CHANGES = [
    lambda job: job.begin_attempt("owner"),
    lambda job: job.complete({}),
    lambda job: job.fail(ERROR),
    lambda job: job.fail(ERROR, "needs_review"),
    lambda job: job.fail(ERROR, "rejected"),
    lambda job: job.cancel(),
    lambda job: job.time_out(),
    lambda job: job.wake(),
    lambda job: job.requeue(stopped_at=1),
    lambda job: job.leave_memory([QUESTION], None),
    lambda job: job.leave_memory([QUESTION, APPROVAL], None),
    lambda job: job.move("cancelling"),
]


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from(CHANGES), max_size=15))
def test_a_job_moves_only_as_the_table_allows(changes):
    job = JobState()
    for change in changes:
        before = job.model_copy()
        with suppress(IllegalTransition):
            change(job)
        assert job.stage in {before.stage, *TRANSITIONS[before.stage]}
        assert (job.status == "running") == (job.phase in ("queued", "executing", "cancelling", *WAITING))
        if before.status != "running" and job.status == "running":
            assert (before.status, job.phase) == ("failed", "queued") and before.phase != "rejected"
        assert JobState.model_validate_json(job.model_dump_json()).model_dump() == job.model_dump()


def test_every_stage_can_be_reached_and_only_three_are_final():
    reached = ["queued"]
    for stage in reached:
        reached += TRANSITIONS[stage] - set(reached)
    assert set(reached) == set(TRANSITIONS) == set(get_args(Stage))
    assert {stage for stage, onward in TRANSITIONS.items() if not onward} == {"completed", "cancelled", "rejected"}


@pytest.mark.parametrize(("name", "value"), [("phase", "done"), ("status", "completed")])
def test_the_table_cannot_be_bypassed(name, value):
    with pytest.raises(ValidationError, match="frozen"):
        setattr(JobState(), name, value)


def test_each_kind_of_wait_has_a_waiting_phase():
    assert set(KINDS) == set(get_args(WaitKind))
    assert {kind.phase for kind in KINDS.values()} == set(get_args(Waiting))


def test_only_a_question_comes_due_since_the_ledger_expires_approvals():
    assert (QUESTION.due_at, APPROVAL.due_at) == (1893553445.678901, None)
