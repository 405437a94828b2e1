"""Everything that waits for a person, most urgent first, and which of it one principal can act on."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Literal, NamedTuple

from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import APPROVAL_READERS, CALLERS_AND_OPERATORS, Principal
from crewledger.flows.store import open_items
from crewledger.flows.store.stores import Stores

Section = Literal["approvals", "questions", "effects", "reviews", "undos"]

#: An item ranks as due this long after it began to wait, unless it lapses sooner.
_PATIENCE_SECONDS = 24 * 3600
_ALL = 1_000_000


class Waiting(NamedTuple):
    section: Section
    #: The id of the approval, the question, the receipt or the job's state.
    key: str
    action_id: str | None
    since: float
    #: When it lapses, by its own expiry or by its job's timeout.
    due: float | None
    can_act: bool

    @property
    def place(self) -> str:
        """Sorts as text into the inbox's order, and so serves as a cursor."""
        rank = min(self.since + _PATIENCE_SECONDS, self.due or float("inf"))
        return f"{int(not self.can_act)}-{round(rank * 1000):015d}-{self.key}"


def checked_cursor(cursor: str | None) -> str:
    if cursor and not re.fullmatch(r"[01]-\d{15}-[\w-]+", cursor):
        raise InvalidRequest("cursor must be the next_cursor of an earlier page of the inbox")
    return cursor or ""


def waiting_for_people(stores: Stores, who: Principal, job: JobState | None = None) -> list[Waiting]:
    """What `who` may see, of one job or of all."""
    narrowing: open_items.Narrowing = {"crew_id IN ?": who.crews, "state_id = ?": job.id if job else None}
    steers = not set(who.roles).isdisjoint(CALLERS_AND_OPERATORS)
    uncertain = stores.ledger.receipts(status="uncertain", limit=_ALL)
    items = [] if set(who.roles).isdisjoint(APPROVAL_READERS) else list(_approvals(stores, who, narrowing))

    for row in open_items.questions(stores.database, narrowing):
        due = _earliest(row["due_at"], row["deadline"])
        items.append(Waiting("questions", row["key"], row["action_id"], _seconds(row["timestamp"]), due, steers))

    for receipt in uncertain if "operator" in who.roles else ():
        # With a business key, another job's effect can stop this one.
        concerned = job is None or receipt.state_id == job.id or receipt.receipt_id in job.stopped_by
        if concerned and who.reaches(receipt.crew_id):
            items.append(Waiting("effects", receipt.receipt_id, receipt.action_id, receipt.created_at, None, True))

    unresolved = {receipt.receipt_id for receipt in uncertain}
    listed = open_items.receipts_listed_by_stopped_jobs(stores.database) if unresolved else []
    blocked = {row["state_id"] for row in listed if row["receipt_id"] in unresolved}
    for row in open_items.stopped_for_review(stores.database, narrowing):
        can_act = steers and row["state_id"] not in blocked
        items.append(Waiting("reviews", row["state_id"], row["action_id"], _seconds(row["timestamp"]), None, can_act))

    for row in open_items.left_with_effects_to_undo(stores.database, narrowing):
        can_act = "operator" in who.roles
        items.append(Waiting("undos", row["state_id"], row["action_id"], _seconds(row["timestamp"]), None, can_act))
    return sorted(items, key=lambda item: item.place)


def _approvals(stores: Stores, who: Principal, narrowing: open_items.Narrowing) -> Iterator[Waiting]:
    rows = open_items.pending_approvals(stores.ledger.database, narrowing)
    deadlines = open_items.deadlines(stores.database, [row["state_id"] for row in rows])
    for row in rows:
        if row["state_id"] in deadlines:
            due = _earliest(row["expires_at"], deadlines[row["state_id"]])
            can_act = "approver" in who.roles and who.name not in json.loads(row["started_by"])
            yield Waiting("approvals", row["approval_id"], row["action_id"], row["created_at"], due, can_act)


def _earliest(*moments: float | None) -> float | None:
    return min(filter(None, moments), default=None)


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
