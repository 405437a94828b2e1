"""The history of a session, which is the state that its latest completed turn left in its journal.

Each turn is linked to the turn whose state it copied, as a fork is to its source, so erasing one erases those after it.
"""

from __future__ import annotations

import json

from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.store.states import note_copy
from crewledger.receipts import codec
from crewledger.receipts.db.database import Database, Transaction

#: The name of the record in which a turn leaves its state.
TURN_RECORD = "conversation_after"

_LEFT_A_STATE = (
    "{job}.status = 'completed' AND {record}.state_id = {job}.state_id AND {record}.status = 'returned' "
    f"AND {{record}}.key = 'memo:{TURN_RECORD}#0'"
)
# A turn that was resumed ends after turns with higher numbers, so the latest is the one that no other has copied.
_LATEST = (
    "SELECT action_id, body_json FROM jobs, journal WHERE crew_id = ? AND session_id = ? "
    f"AND {_LEFT_A_STATE.format(job='jobs', record='journal')} AND NOT EXISTS ("
    "SELECT 1 FROM jobs AS later, journal AS its WHERE later.forked_from = jobs.action_id "
    f"AND later.session_id = jobs.session_id AND {_LEFT_A_STATE.format(job='later', record='its')}) "
    "ORDER BY session_turn DESC LIMIT 1"
)


def copy_latest(database: Database, job: JobState) -> tuple[str, codec.Tree] | None:
    """The action id and the state of the latest completed turn of the job's session, if it has one."""

    def copy(transaction: Transaction) -> tuple[str, codec.Tree] | None:
        if not (row := transaction.execute(_LATEST, (job.crew_id, job.options.session_id)).fetchone()):
            return None
        note_copy(transaction, job, row["action_id"])
        return row["action_id"], json.loads(row["body_json"])["result"]

    return database.write(copy, lock_key=job.action_id)


def has_waiting_turn(database: Database, job: JobState) -> bool:
    """Whether the turn that holds up the job's session is waiting."""
    sql = "SELECT phase FROM jobs WHERE crew_id = ? AND session_id = ? AND status = 'running' AND blocked = 0"
    rows = database.read(sql, (job.crew_id, job.options.session_id)) if job.options.session_id else []
    return any(row["phase"] in WAITING for row in rows)
