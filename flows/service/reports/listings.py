"""Pages of jobs and of receipts, as `Runtime`, the command line and the server all give them."""

from __future__ import annotations

from heapq import nlargest

from crewledger.flows.model.job_filter import JobFilter, ReceiptFilter
from crewledger.flows.model.views import JobsPage, ReceiptsPage, receipt_view
from crewledger.flows.store.finding import tagged
from crewledger.flows.store.paging import read_page
from crewledger.flows.store.stores import Stores
from crewledger.receipts import Receipt


def jobs_page(
    stores: Stores, wanted: JobFilter, *, crews: tuple[str, ...] | None, in_inputs: bool, cursor: str | None, limit: int
) -> JobsPage:
    """Newest first, without their outputs. `crews` are those that the caller may see."""
    page, next_cursor = read_page(
        lambda count: stores.states.page(wanted, crews=crews, in_inputs=in_inputs, before=cursor, limit=count),
        limit,
        lambda job: job.id,
    )
    return JobsPage(jobs=[job.view() for job in page], next_cursor=next_cursor)


def receipts_page(
    stores: Stores,
    wanted: ReceiptFilter,
    *,
    crews: tuple[str, ...] | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> ReceiptsPage:
    if wanted.crew_id is not None:
        crews = (wanted.crew_id,) if crews is None or wanted.crew_id in crews else ()

    def read(count: int) -> list[Receipt]:
        # Tags are in the other database, so no query can join them.
        found = (
            receipt
            for state_ids in (tagged(stores.database, wanted.tags) if wanted.tags else [None])
            for receipt in stores.ledger.receipts(
                status=wanted.status,
                crews=crews,
                action_id=wanted.action_id,
                state_ids=state_ids,
                since=wanted.since.timestamp() if wanted.since else None,
                until=wanted.until.timestamp() if wanted.until else None,
                search=wanted.search,
                before=cursor,
                limit=count,
            )
        )
        return nlargest(count, found, key=lambda receipt: receipt.receipt_id)

    page, next_cursor = read_page(read, limit, lambda receipt: receipt.receipt_id)
    return ReceiptsPage(receipts=list(map(receipt_view, page)), next_cursor=next_cursor)
