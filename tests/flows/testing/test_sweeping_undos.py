"""A kill at any point of undoing, or of going on after a rejection, repeats nothing and loses nothing."""

import pytest

from crewledger.flows import Rejected, effect
from crewledger.flows.testing import happened, review, sweep
from support.flows import flow_of


def release(item):
    happened(f"released {item}")


@effect(compensate=release)
def reserve(item):
    happened(f"reserved {item}")


@effect(approval=True)
def ship(how):
    happened(f"shipped by {how}")


def doomed():
    reserve("a"), reserve("b")
    raise ValueError


@pytest.mark.slow
def test_a_kill_inside_a_plain_undo_is_left_to_a_person():
    [outcome] = sweep(flow_of(doomed), expect="failed", points="after-effect:release(item='b')", waits=False).outcomes
    assert outcome.verdict == "stopped for review" and "'release' may or may not" in outcome.reason
    assert [undo.status for undo in outcome.job.compensation.undos] == ["uncertain", "undone"]


@pytest.mark.slow
def test_with_review_every_undo_happens_once():
    report = sweep(
        flow_of(doomed),
        expect="failed",
        points=["after-intent:release", "after-effect:release", "after-receipt:release"],
        on_stop=review,
        waits=False,
    )
    assert {(outcome.verdict, outcome.job.compensation.status) for outcome in report.outcomes} == {
        ("recovered", "done")
    }


def by_air_or_sea():
    try:
        ship("air")
    except Rejected as rejection:
        reserve(rejection.note)
        return rejection.note


def say_no(runtime, job):
    for approval in runtime.approvals():
        runtime.reject(approval.approval_id, approval.payload_hash, note="too dear", continue_=True)


@pytest.mark.slow
def test_a_rejection_that_lets_the_job_go_on_survives_a_kill():
    points = ["before-intent", "after-save:ship"]
    report = sweep(flow_of(by_air_or_sea), points=points, on_stop=say_no, waits=False)
    assert {outcome.job.output["raw"] for outcome in report.outcomes} == {"too dear"}
