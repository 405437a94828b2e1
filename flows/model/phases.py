"""The phases of a job, and the one table of the changes between them that are allowed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, get_args

Status = Literal["running", "completed", "failed", "cancelled"]
Waiting = Literal["awaiting_approval", "awaiting_feedback", "waiting"]
Phase = Literal["queued", "executing", Waiting, "cancelling", "compensating", "done", "rejected", "needs_review"]
#: A job's status and phase in one word: its phase, or its status if the phase is "done".
Stage = Literal[
    "queued",
    "executing",
    Waiting,
    "cancelling",
    "compensating",
    "completed",
    "failed",
    "cancelled",
    "rejected",
    "needs_review",
]

WAITING: tuple[Waiting, ...] = get_args(Waiting)
#: The phases in which an attempt owns the job.
OWNED = ("executing", "cancelling", "compensating")
#: The phases in which that attempt may write.
WORKING = ("executing", "compensating")

#: The stages that a job may go to from each. `JobState.move` refuses any other change.
TRANSITIONS: Mapping[Stage, frozenset[Stage]] = {
    # A queued job is cancelling only if it still has the owner that it waited with.
    # It goes to waiting when it is admitted with a `start_at`.
    "queued": frozenset(
        {"waiting", "executing", "compensating", "cancelling", "cancelled", "failed", "rejected", "needs_review"}
    ),
    "executing": frozenset({"queued", *WAITING, "cancelling", "completed", "failed", "rejected", "needs_review"}),
    **dict.fromkeys(
        WAITING,
        frozenset({"queued", "executing", *WAITING, "cancelling", "cancelled", "failed", "rejected", "needs_review"}),
    ),
    # A timeout ends as failed. Restoring a backup is what leads to review.
    "cancelling": frozenset({"queued", "cancelled", "failed", "needs_review"}),
    # A job with effects to undo is queued for that in place of ending, and gets its ending from here.
    # It waits only for its children.
    "compensating": frozenset({"queued", "waiting", "cancelled", "failed", "rejected"}),
    # Resuming queues a job. Erasing it leaves nothing to review.
    "needs_review": frozenset({"queued", "failed"}),
    "failed": frozenset({"queued"}),
    "completed": frozenset(),
    "cancelled": frozenset(),
    "rejected": frozenset(),
}
#: These never run again, but may be queued to finish undoing their effects. They then end as they did before.
REOPENED_TO_UNDO = ("cancelled", "rejected")


class IllegalTransition(RuntimeError):
    """A fault in crewledger: code tried to move a job in a way that `TRANSITIONS` does not allow."""


def stage_of(status: Status, phase: Phase) -> Stage:
    if phase != "done":
        return phase
    return "failed" if status == "running" else status


def status_and_phase(stage: Stage) -> tuple[Status, Phase]:
    match stage:
        case "completed" | "failed" | "cancelled":
            return stage, "done"
        case "rejected" | "needs_review":
            return "failed", stage
        case _:
            return "running", stage
