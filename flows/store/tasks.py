"""Finding a stored task by its id, for the `replay` operation."""

import time

from crewledger.flows.model.errors import UnknownId
from crewledger.receipts.db.database import Database


def job_of_task(database: Database, crew_id: str, task_id: str) -> str:
    """The action id of the job that ran this task. Forks share a task's id with the job that they kept it from."""
    rows = database.read(
        "SELECT action_id FROM journal JOIN jobs ON jobs.state_id = journal.state_id "
        "WHERE kind = 'task' AND ref = ? AND crew_id = ? "
        "AND started_at > COALESCE((SELECT time FROM output_resets WHERE crew_id = ?), 0) "
        "ORDER BY jobs.state_id LIMIT 1",
        (task_id, crew_id, crew_id),
    )
    if not rows:
        raise UnknownId(f"crew {crew_id!r} has no stored task with the id {task_id!r}; task events carry the ids")
    return str(rows[0]["action_id"])


def forget_tasks(database: Database, crew_id: str) -> None:
    """Keep the `replay` operation from finding any task that this crew has begun so far. The journals stay."""
    sql = "INSERT INTO output_resets VALUES (?, ?) ON CONFLICT (crew_id) DO UPDATE SET time = excluded.time"
    database.write(lambda transaction: transaction.execute(sql, (crew_id, time.time())).rowcount)
