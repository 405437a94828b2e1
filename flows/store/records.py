"""The journal as it is stored: one record for each call, keyed by its place in the run."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from crewledger.flows.store.record_body import RecordBody
from crewledger.receipts import Receipt, codec
from crewledger.receipts.db.database import Database, Row, Transaction

#: The format of new records.
FORMAT = 2
#: The first eight are containers, which replay always enters.
Kind = Literal[
    "flow",
    "crew",
    "task",
    "agent",
    "answer",
    "delegation",
    "review",
    "item",
    "step",
    "callback",
    "model",
    "effect",
    "read",
    "feedback",
    "wait",
    "memo",
    "note",
]
#: The user's own code, which may do things that nothing records.
PLAIN_CODE = ("step", "callback")
#: All the calls whose body is the user's.
USER_CODE = (*PLAIN_CODE, "effect", "read")
#: Once one of these has finished, replay does not enter it.
SKIPPED = (*PLAIN_CODE, "model", "effect", "read")

_COLUMNS = (
    *("began", "ended", "key", "kind", "name", "status", "repeatable"),
    *("attempt", "replays", "ref", "started_at", "finished_at", "format"),
)
_column_values = attrgetter(*_COLUMNS)
_UPSERT = (
    f"INSERT INTO journal (state_id, {', '.join(_COLUMNS)}, body_json) VALUES ({', '.join('?' * (len(_COLUMNS) + 2))}) "
    "ON CONFLICT (state_id, began) DO UPDATE SET "
    + ", ".join(f"{column} = excluded.{column}" for column in (*_COLUMNS[1:], "body_json"))
)


@dataclass(eq=False)
class Record:
    #: `began` and `ended` are ticks of one counter for the job, and order all that it did.
    began: int
    #: The keys of the enclosing calls and this one's own part, joined by "/".
    key: str
    kind: Kind
    name: str
    attempt: int
    started_at: float
    #: A superseded record is a try that was made again; only the timeline reads it.
    status: Literal["started", "returned", "raised", "superseded"] = "started"
    ended: int | None = None
    finished_at: float | None = None
    #: Whether it is safe to run again after an interruption.
    repeatable: bool = True
    replays: int = 0
    #: The operation id of an effect, or the id that events give to a task or a model call.
    ref: str | None = None
    body: RecordBody = field(default_factory=lambda: RecordBody())
    #: The format that it was written in. One of format 1 (release 0.1.0) holds no information on contact.
    format: int = FORMAT

    @property
    def finished(self) -> bool:
        return self.status in ("returned", "raised")

    @property
    def scope(self) -> str:
        return self.key.rpartition("/")[0]

    def learn_from(self, receipt: Receipt) -> None:
        """Take on what the ledger knows of this effect, which a crash may have kept from the journal."""
        self.ref, self.body["happened"] = receipt.operation_id, True
        if not self.finished:
            self.body["writes"] = json.loads(receipt.writes_json or "null")

    def row(self, state_id: str) -> tuple[Any, ...]:
        values = [int(value) if type(value) is bool else value for value in _column_values(self)]
        return state_id, *values, codec.dumps(self.body)


def enclosing(key: str) -> Iterator[str]:
    """The keys of the calls around this one, innermost first."""
    while key := key.rpartition("/")[0]:
        yield key


def write_records(transaction: Transaction, rows: Iterable[tuple[Any, ...]]) -> None:
    transaction.executemany(_UPSERT, rows)


def count_replays(transaction: Transaction, state_id: str, began: Iterable[int]) -> None:
    sql = "UPDATE journal SET replays = replays + 1 WHERE state_id = ? AND began = ?"
    if rows := [(state_id, tick) for tick in began]:
        transaction.executemany(sql, rows)


def finish_waiting_record(transaction: Transaction, state_id: str, ref: str, result: Any) -> None:
    """Give a result to the record of a call that waits, as the last thing that has happened in the job."""
    [ticks] = transaction.execute(
        "SELECT MAX(began) AS began, MAX(ended) AS ended FROM journal WHERE state_id = ?", [state_id]
    ).fetchall()
    waiting = "SELECT * FROM journal WHERE state_id = ? AND ref = ? AND status = 'started'"
    for record in map(_record, transaction.execute(waiting, (state_id, ref)).fetchall()):
        record.status, record.finished_at, record.body["result"] = "returned", time.time(), codec.encode(result)
        record.ended = 1 + max(ticks["began"], ticks["ended"] or 0)
        write_records(transaction, [record.row(state_id)])


def allow_repeat_of_format_1(transaction: Transaction, state_id: str) -> None:
    """Mark a job's unfinished records of format 1 as safe to run again."""
    sql = "UPDATE journal SET repeatable = 1 WHERE state_id = ? AND status = 'started' AND format = 1"
    transaction.execute(sql, [state_id])


def read_records(database: Database, state_id: str) -> list[Record]:
    return [
        _record(row) for row in database.read("SELECT * FROM journal WHERE state_id = ? ORDER BY began", [state_id])
    ]


def _record(row: Row) -> Record:
    fields: dict[str, Any] = {column: row[column] for column in _COLUMNS} | {"repeatable": bool(row["repeatable"])}
    return Record(**fields, body=json.loads(row["body_json"]))
