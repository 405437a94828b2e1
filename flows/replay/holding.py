"""Whether a job that must wait may leave memory to do so."""

from __future__ import annotations

from crewledger.flows.replay.run import Run


def reason_to_stay(run: Run) -> str | None:
    """Why the job could not be replayed faithfully from here, in words for its view. None if it could."""
    with run.control.changed:
        unsafe = [scope for scope in run.control.exposed if scope.record and scope.kind in ("step", "callback")]
    return f"{unsafe[0].place()} may have reached the outside world" if unsafe else None
