"""Trials in which the job is not killed at its point, but waits there for an approval, and is given it."""

from __future__ import annotations

from contextlib import suppress

from crewledger.flows.declarations import effect
from crewledger.flows.engine.scopes.boundary import Boundary
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.engine.scopes.unwinding import Stopped
from crewledger.flows.model.views import Job
from crewledger.flows.runtime import Runtime
from crewledger.receipts import NotApplied

#: Where a job could really come to wait: before a call, as for a gate or a hook, and in the last line of plain code.
KINDS = ("before-model", "before-intent", "before-read", "after-step", "after-callback")


@effect(approval=True)
def wait_of_the_sweep() -> None:
    # So that a later replay, which does not pass this way, misses nothing that has happened.
    raise NotApplied("the sweep only waits")


def is_own(boundary: Boundary) -> bool:
    return boundary.name == wait_of_the_sweep.__name__


def wait_at(boundary: Boundary) -> None:
    scope = current_scope.get()
    assert scope
    # A job waits only once all its calls in flight do, so the wait is made from inside this one.
    with scope.run.control.changed:
        own = (each for each in scope.run.control.in_flight if each.record is boundary.record)
        scope = next((each for each in own if isinstance(each, Scope)), scope)
    with scope.current(), suppress(NotApplied, Stopped):
        wait_of_the_sweep()
    if scope.aborted:
        scope.check()


def approve(runtime: Runtime, job: Job) -> Job:
    """Let the job go on, if this is what it waits for."""
    for request in runtime.approvals() if job.waiting_for else ():
        if request.name == wait_of_the_sweep.__name__:
            return runtime.approve(request.approval_id, request.payload_hash, approver="sweep")
    return job
