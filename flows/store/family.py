"""One job's maps and their items, inside a transaction that has that job's lock."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

from crewledger.flows.model import gateway_json
from crewledger.flows.model.children import IN_LINE, UNDER_WAY, Item, ItemStatus, Map, child_id, total_of
from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import Status
from crewledger.flows.model.views import JobError
from crewledger.flows.store import family_changes
from crewledger.flows.store.state_json import DamagedState
from crewledger.flows.store.states import States
from crewledger.receipts.db.database import Database, Row, Transaction

_ROWS_AT_A_TIME = 500
_COLUMNS = ("action_id", "map_id", "position", "status")
_ABOVE = """
SELECT jobs.action_id AS parent, map_items.*, map_json FROM jobs JOIN map_items USING (state_id)
JOIN maps USING (state_id, map_id) WHERE jobs.action_id = ? AND map_items.action_id = ?
"""
_DESCENDANTS = """
WITH RECURSIVE family (action_id, status) AS (
    SELECT action_id, status FROM jobs WHERE parent = ?
    UNION ALL SELECT jobs.action_id, jobs.status FROM jobs JOIN family ON jobs.parent = family.action_id
) SELECT action_id FROM family WHERE status = ?
"""
_COMPLETED_DESCENDANTS = """
WITH RECURSIVE family (action_id, state_id, status, child) AS (
    SELECT action_id, state_id, status, action_id FROM jobs WHERE parent = ?
    UNION ALL SELECT jobs.action_id, jobs.state_id, jobs.status, family.child
    FROM jobs JOIN family ON jobs.parent = family.action_id WHERE family.status = 'completed'
) SELECT * FROM family WHERE status = 'completed' ORDER BY state_id
"""


class _Within:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self._transaction.execute(sql, parameters).fetchall()

    def write(self, work: Callable[[Transaction], Any], *, lock_key: str | None = None) -> Any:
        return work(self._transaction)


def within(transaction: Transaction) -> Database:
    """A database whose reads and writes are part of an open transaction. It has no other methods."""
    return cast("Database", _Within(transaction))


class Family:
    """Call `save` after changing it. Its cost does not grow with the number of children that have not changed."""

    def __init__(self, transaction: Transaction, job: JobState) -> None:
        self.job, self.states, self._transaction = job, States(within(transaction)), transaction
        rows = transaction.execute("SELECT map_id, map_json FROM maps WHERE state_id = ?", [job.id]).fetchall()
        self._stored = {row["map_id"]: row["map_json"] for row in rows}
        self.maps = {map_id: Map.model_validate_json(text) for map_id, text in self._stored.items()}

    def add(self, new: Map, inputs: Sequence[str]) -> None:
        """Store a map with its inputs, which are JSON texts."""
        self.maps[new.map_id], new.counts = new, {"pending": len(inputs)}
        ids = (child_id(self.job, new.map_id, position) for position in range(len(inputs)))
        self._insert([(each, new.map_id, at, "pending", "{}", inputs[at]) for at, each in enumerate(ids)])

    def copy(self, source: Family, source_id: str, map_id: str, undone: Collection[str]) -> None:
        """For a fork: keep the outputs of the source's map. A child that is unfinished or `undone` is forked too."""
        if source.maps[source_id].count("running"):
            raise Conflict(f"children of job {source.job.action_id!r} are running; fork it once they have ended")
        copy = self.maps[map_id] = source.maps[source_id].model_copy(deep=True, update={"map_id": map_id})
        rows = []
        for row in self._transaction.execute("SELECT * FROM map_items WHERE map_id = ?", [source_id]).fetchall():
            item = _item(row)
            if item.status not in ("pending", "completed") or item.action_id in undone:
                item.fork_of, item.attempt = item.action_id if source.child(item) else item.fork_of, 0
                copy.move(item, "again" if item.fork_of else "failed")
            action_id = item.action_id if item.status == "completed" else child_id(self.job, map_id, item.position)
            rows.append((action_id, map_id, item.position, item.status, _item_json(item), row["data_json"]))
        self._insert(rows)

    def items(self, map_id: str, status: ItemStatus, limit: int = 1_000_000) -> list[Item]:
        sql = "SELECT * FROM map_items WHERE map_id = ? AND status = ? ORDER BY position LIMIT ?"
        return list(map(_item, self._transaction.execute(sql, (map_id, status, limit)).fetchall()))

    def item(self, action_id: str) -> Item | None:
        return _item(row) if (row := self._row(action_id)) else None

    def input(self, item: Item) -> dict[str, Any]:
        return dict(json.loads(self._row(item.action_id)["data_json"]))

    def child(self, item: Item) -> JobState | None:
        """None if it has been archived or damaged, or has not been started."""
        try:
            found = self.states.get(item.action_id)
        except (UnknownId, DamagedState):
            return None
        return found if found.parent == self.job.action_id else None

    def move(self, item: Item, status: ItemStatus, data_json: str | None = None) -> None:
        self.maps[item.map_id].move(item, status)
        self._transaction.execute(
            "UPDATE map_items SET status = ?, item_json = ?, data_json = ? WHERE state_id = ? AND action_id = ?",
            (status, _item_json(item), data_json, self.job.id, item.action_id),
        )

    def catch_up(self) -> None:
        """Take in the changes that have been noted for this parent."""
        for action_id in family_changes.take(self._transaction, self.job.action_id):
            if (item := self.item(action_id)) and item.status != "completed":
                self.update(item)

    def update(self, item: Item, *, turn_used: bool = False) -> None:
        """Bring an item up to date with its child. One that is to run again stays so until its turn has been used."""
        own, child = self.maps[item.map_id], self.child(item)
        if child is None or child.content_removed:
            message = "its content is gone" if child or not item.fork_of else f"{item.fork_of!r} could not be forked"
            item.error = JobError(type="ChildGone", message=message, resumable=child is None and bool(item.fork_of))
            self.move(item, "failed")
            return
        own.spent, item.counted = own.spent.plus(child.spent()).minus(item.counted), child.spent()
        own.undoable |= child.undoable and child.status != "running" and not child.compensation
        stayed_down = child.attempt == item.attempt and (child.status == "failed" or child.phase == "cancelling")
        item.attempt, item.error = child.attempt, _error_of(child)
        if item.status in ("again", "reopening") and stayed_down and not turn_used:
            self.move(item, item.status)
        elif child.status == "completed":
            self.move(item, "completed", output := gateway_json.dumps(child.output))
            own.output_bytes += len(output)
        else:
            self.move(item, "running" if child.status == "running" else "failed")

    def run_unfinished_again(self, *, in_bulk: bool) -> None:
        """The parent is being resumed. A child that its timeout has stopped may not have ended yet."""
        self.catch_up()
        for each in self.maps.values():
            each.in_bulk, each.stopped = in_bulk, None
            for item in self.items(each.map_id, "failed"):
                if item.error and item.error.resumable:
                    self.move(item, "again")
            for item in self.items(each.map_id, "running"):
                if (child := self.child(item)) and child.stopping == "interrupt":
                    item.attempt = child.attempt
                    self.move(item, "again")
        self.save()

    def overspent(self, own: Map) -> JobError | None:
        """Why the map may start no more children: its job's budget is spent, or that of a job above it."""
        job, spent = self.job, self.job.spent()
        while not (error := own.budget.spent_by(job, spent)):
            if not (row := job.parent and self._transaction.execute(_ABOVE, (job.parent, job.action_id)).fetchone()):
                return None
            job, own = self.states.brief(row["parent"]), Map.model_validate_json(row["map_json"])
            # The job above may not have heard of the latest spending beneath it.
            spent = job.spent().plus(spent).minus(_item(row).counted)
        return error

    def is_over(self, own: Map) -> bool:
        return not own.count(*UNDER_WAY) and not (own.count(*IN_LINE) and not self.overspent(own))

    def save(self) -> None:
        """Store the maps, and count their children and what those have spent in the job's state."""
        for map_id, each in self.maps.items():
            if (text := each.model_dump_json()) != self._stored.get(map_id):
                self._stored[map_id] = text
                self._transaction.execute(
                    "INSERT INTO maps (state_id, map_id, map_json) VALUES (?, ?, ?) "
                    "ON CONFLICT (state_id, map_id) DO UPDATE SET map_json = excluded.map_json",
                    (self.job.id, map_id, text),
                )
        if self.maps:
            self.job.count_children(total_of(list(self.maps.values())))

    def _row(self, action_id: str) -> Row:
        sql = "SELECT * FROM map_items WHERE state_id = ? AND action_id = ?"
        return self._transaction.execute(sql, (self.job.id, action_id)).fetchone()

    def _insert(self, rows: Sequence[Iterable[Any]]) -> None:
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            some = rows[start : start + _ROWS_AT_A_TIME]
            self._transaction.execute(
                f"INSERT INTO map_items (state_id, {', '.join(_COLUMNS)}, item_json, data_json) "
                f"VALUES {', '.join(['(?, ?, ?, ?, ?, ?, ?)'] * len(some))}",
                [value for row in some for value in (self.job.id, *row)],
            )


def outputs(database: Database, map_id: str) -> dict[int, dict[str, Any]]:
    """Those of the children that have completed, by position."""
    rows = database.read(
        "SELECT position, data_json FROM map_items WHERE map_id = ? AND status = 'completed'", [map_id]
    )
    return {row["position"]: json.loads(row["data_json"]) for row in rows}


def children_of(database: Database, action_id: str) -> list[Row]:
    return database.read("SELECT * FROM jobs WHERE parent = ? ORDER BY state_id", [action_id])


def running_descendants(database: Database, action_id: str) -> list[str]:
    return descendants(database, action_id, "running")


def descendants(database: Database, action_id: str, status: Status) -> list[str]:
    return [row["action_id"] for row in database.read(_DESCENDANTS, [action_id, status])]


def completed_descendants(database: Database, job: JobState) -> list[Row]:
    """Its completed children, and theirs, oldest first. A row has a `state_id`, and the job's `child` on the way."""
    return database.read(_COMPLETED_DESCENDANTS, [job.action_id]) if job.children else []


def maps_of(database: Database, job: JobState, children: Collection[str]) -> set[str]:
    """The ids of the maps that started these children of the job."""
    rows = database.read("SELECT action_id, map_id FROM map_items WHERE state_id = ?", [job.id]) if children else []
    return {row["map_id"] for row in rows if row["action_id"] in children}


def running_children(database: Database, action_id: str) -> list[Row]:
    return database.read("SELECT crew_id FROM jobs WHERE parent = ? AND status = 'running'", [action_id])


def keeps_children_of(database: Database, fork: JobState, source: JobState) -> bool:
    """Whether an unfinished map of the fork has taken over the output of one of the source's children."""
    sql = "SELECT 1 FROM map_items JOIN jobs USING (action_id) WHERE map_items.state_id = ? AND parent = ? LIMIT 1"
    return bool(database.read(sql, [fork.id, source.action_id]))


def _item(row: Row) -> Item:
    return Item(**{name: row[name] for name in _COLUMNS}, **json.loads(row["item_json"]))


def _item_json(item: Item) -> str:
    return item.model_dump_json(exclude=set(_COLUMNS), exclude_none=True)


def _error_of(child: JobState) -> JobError | None:
    if child.status == "cancelled":
        return JobError(type="Cancelled", message="it was cancelled", resumable=False)
    if child.error is None:
        return None
    ending = {"needs_review": "needs review", "rejected": "was rejected"}.get(child.phase, "failed")
    message = f"it {ending} with {child.error.type}"
    return child.error.model_copy(update={"message": message, "resumable": child.can_be_resumed})
