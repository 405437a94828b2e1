"""The turns of a session. Exactly one of its open jobs is not `blocked`, and only that one can be claimed."""

from __future__ import annotations

from crewledger.flows.model.job import JobState
from crewledger.flows.store.locks import lock
from crewledger.receipts.db.database import Transaction

_OF_SESSION = "FROM jobs WHERE crew_id = ? AND session_id = ?"


def lock_session(transaction: Transaction, job: JobState) -> None:
    """Take this before writing the job's row, since passing the turn writes the rows of the session's other jobs."""
    lock(transaction, "session", f"{job.crew_id}/{job.options.session_id}")


def join_session(transaction: Transaction, job: JobState) -> None:
    """Make a new job the last of its session."""
    lock_session(transaction, job)
    session = (job.crew_id, job.options.session_id)
    last = transaction.execute(f"SELECT MAX(session_turn) AS turn {_OF_SESSION}", session).fetchall()[0]["turn"]
    transaction.execute(
        "UPDATE jobs SET session_id = ?, session_turn = ?, blocked = 1 WHERE action_id = ?",
        (job.options.session_id, (last or 0) + 1, job.action_id),
    )
    pass_turn(transaction, job)


def pass_turn(transaction: Transaction, job: JobState) -> None:
    """After a change to `job`: give the turn to the session's oldest open job, unless another has begun to use it."""
    if job.status != "running":
        # If it is resumed, it needs the turn again.
        _set_blocked(transaction, job.action_id, True)
    rows = transaction.execute(
        f"SELECT action_id, blocked, session_turn, fence {_OF_SESSION} AND status = 'running' "
        "ORDER BY blocked, session_turn LIMIT 2",
        (job.crew_id, job.options.session_id),
    ).fetchall()
    if not rows:
        return
    first, oldest = rows[0], min(rows, key=lambda row: row["session_turn"])
    if first["blocked"] or (oldest is not first and first["fence"] == 0):
        _set_blocked(transaction, first["action_id"], True)
        _set_blocked(transaction, oldest["action_id"], False)


def _set_blocked(transaction: Transaction, action_id: str, blocked: bool) -> None:
    sql = "UPDATE jobs SET blocked = ? WHERE action_id = ? AND blocked <> ?"
    transaction.execute(sql, (blocked, action_id, blocked))
