"""Reading receipts. One that is stored as pending reads as uncertain once its owner is gone."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from crewledger.receipts.db.database import (
    Database,
    Row,
    storable,
    where,
)
from crewledger.receipts.db.searching import containing
from crewledger.receipts.receipt import (
    Receipt,
    Status,
)
from crewledger.receipts.support.errors import UnknownReceipt

_AFTER_ALL_RECEIPTS = "z"
_SEARCHED = ("receipt_id", "operation_id", "action_id", "name")
_SEARCHED_JSON = ("payload_json", "result_json")
# The condition for each status, spelled as in its partial index so that the database uses that index.
_STORED_AS: dict[str | None, str] = {
    None: "1 = 1",
    "applied": "status = 'applied'",
    "not_applied": "status = 'not_applied'",
    **dict.fromkeys(("pending", "uncertain"), "status IN ('pending', 'uncertain')"),
}
_SELECT = (
    "SELECT *, CASE WHEN undo_by IS NOT NULL THEN "
    "(SELECT status FROM receipts AS undos WHERE undos.undoes = receipts.receipt_id) END AS undo_status FROM receipts"
)


class ReceiptReader:
    database: Database

    def get(self, receipt_id: str) -> Receipt:
        """The receipt with this receipt id or operation id."""
        for column in ("receipt_id", "operation_id"):
            if found := self._select(f"WHERE {column} = ?", [storable(receipt_id)]):
                return found[0]
        raise UnknownReceipt(f"no receipt has the id {receipt_id!r}")

    def receipts(
        self,
        *,
        status: Status | None = None,
        crews: tuple[str, ...] | None = None,
        action_id: str | None = None,
        state_ids: tuple[str, ...] | None = None,
        since: float | None = None,
        until: float | None = None,
        search: str | None = None,
        before: str | None = None,
        limit: int = 100,
    ) -> list[Receipt]:
        """Receipts, newest first; `before` is the last receipt id of the previous page."""
        found: list[Receipt] = []
        # A receipt that is stored as pending is uncertain if its owner is gone, so the query alone cannot tell.
        stored = _STORED_AS[status]
        wanted = {"crew_id IN ?": crews, "action_id = ?": action_id, "state_id IN ?": state_ids}
        wanted_times = {"created_at >= ?": since, "created_at < ?": until}
        holds, texts = containing(search, _SEARCHED, _SEARCHED_JSON) if search else ("1 = 1", [])
        while len(found) < limit:
            clause, values = where({"receipt_id < ?": before or _AFTER_ALL_RECEIPTS, **wanted, **wanted_times})
            page = self._select(
                f"{clause} AND {stored} AND {holds} ORDER BY receipt_id DESC LIMIT ?", [*values, *texts, limit]
            )
            found += [receipt for receipt in page if status in (None, receipt.status)]
            if len(page) < limit:
                break
            before = page[-1].receipt_id
        return found[:limit]

    def of_job(self, state_id: str) -> list[Receipt]:
        return self._select("WHERE state_id = ? ORDER BY receipt_id", [state_id])

    def undoable(self, state_id: str) -> list[Receipt]:
        """The effects with an undo that this job has performed, or may have."""
        return self._select("WHERE undo_by = ? AND status <> 'not_applied'", [state_id])

    def _select(self, clause: str, values: list[Any]) -> list[Receipt]:
        return [self._as_it_stands(row) for row in self.database.read(f"{_SELECT} {clause}", values)]

    def _as_it_stands(self, row: Row) -> Receipt:
        """A pending receipt whose owner has died or fallen silent is uncertain."""
        while row["status"] == "pending" and not self.database.owners.alive(row["owner"]):
            # The owner may have settled it and left since the row was read.
            [latest] = self.database.read(f"{_SELECT} WHERE receipt_id = ?", [row["receipt_id"]])
            if latest["owner"] == row["owner"]:
                return replace(_receipt(row), status="uncertain")
            row = latest
        return _receipt(row)


def _receipt(row: Row) -> Receipt:
    return Receipt(**{**dict(row), "recoverable": bool(row["recoverable"])})
