"""The audit trail as people read it: the entries of both databases, in one order."""

from __future__ import annotations

from datetime import datetime

from pydantic import BaseModel

from crewledger.flows.model.views import moment
from crewledger.flows.store.paging import read_page
from crewledger.flows.store.stores import Stores
from crewledger.receipts import audit
from crewledger.receipts.db.database import storable


class AuditView(BaseModel):
    entry_id: str
    time: datetime
    actor: str
    action: str
    action_id: str | None
    crew_id: str | None
    subject: str | None


class AuditPage(BaseModel):
    entries: list[AuditView]
    next_cursor: str | None


def trail(
    stores: Stores,
    *,
    action_id: str | None = None,
    crews: tuple[str, ...] | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> AuditPage:
    databases = (stores.database, stores.ledger.database)
    page, next_cursor = read_page(
        lambda count: audit.entries(
            databases, action_id=storable(action_id), crews=crews, before=cursor or None, limit=count
        ),
        limit,
        lambda entry: entry.entry_id,
    )
    return AuditPage(
        entries=[AuditView.model_validate(vars(entry) | {"time": moment(entry.time)}) for entry in page],
        next_cursor=next_cursor,
    )
