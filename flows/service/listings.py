"""Pages of jobs and of receipts, as `Runtime`, the command line and the server all give them."""

from __future__ import annotations

from typing import get_args

from crewledger.flows.model.phases import Phase, Status
from crewledger.flows.model.request import checked_id, require_one_of
from crewledger.flows.model.views import JobsPage, ReceiptsPage, receipt_view
from crewledger.flows.store.paging import read_page
from crewledger.flows.store.stores import Stores
from crewledger.receipts.receipt import Status as ReceiptStatus


def jobs_page(
    stores: Stores,
    *,
    status: str | None = None,
    phase: str | None = None,
    crew_id: str | None = None,
    version: str | None = None,
    crews: tuple[str, ...] | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> JobsPage:
    """Newest first, without their outputs. `crews` are those that the caller may see."""
    for name, value, choices in (("status", status, Status), ("phase", phase, Phase)):
        if value is not None:
            require_one_of(value, get_args(choices), name)
    version = None if version is None else checked_id(version, "version")
    page, next_cursor = read_page(
        lambda count: stores.states.page(
            status=status,
            phase=phase,
            crew_id=crew_id,
            version=version,
            crews=crews,
            before=cursor or None,
            limit=count,
        ),
        limit,
        lambda job: job.id,
    )
    return JobsPage(jobs=[job.view() for job in page], next_cursor=next_cursor)


def receipts_page(
    stores: Stores,
    *,
    status: ReceiptStatus | None = None,
    crews: tuple[str, ...] | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> ReceiptsPage:
    page, next_cursor = read_page(
        lambda count: stores.ledger.receipts(status=status, crews=crews, before=cursor, limit=count),
        limit,
        lambda receipt: receipt.receipt_id,
    )
    return ReceiptsPage(receipts=list(map(receipt_view, page)), next_cursor=next_cursor)
