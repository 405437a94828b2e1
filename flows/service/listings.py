"""Pages of jobs and of receipts, as `Runtime`, the command line and the server all give them."""

from __future__ import annotations

from typing import get_args

from pydantic import BaseModel

from crewledger.flows.model.job import Job, Phase, Status
from crewledger.flows.model.request import require_one_of
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.timeline import ReceiptView, receipt_view
from crewledger.flows.store.paging import read_page
from crewledger.receipts.receipt import Status as ReceiptStatus


class JobsPage(BaseModel):
    jobs: list[Job]
    next_cursor: str | None


class ReceiptsPage(BaseModel):
    receipts: list[ReceiptView]
    next_cursor: str | None


def jobs_page(
    jobs: Jobs,
    *,
    status: str | None = None,
    phase: str | None = None,
    crew_id: str | None = None,
    crews: tuple[str, ...] | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> JobsPage:
    """Newest first, without their outputs. `crews` are those that the caller may see."""
    for name, value, choices in (("status", status, Status), ("phase", phase, Phase)):
        if value is not None:
            require_one_of(value, get_args(choices), name)
    page, next_cursor = read_page(
        lambda count: jobs.states.page(
            status=status, phase=phase, crew_id=crew_id, crews=crews, before=cursor or None, limit=count
        ),
        limit,
        lambda job: job.id,
    )
    return JobsPage(jobs=[job.view() for job in page], next_cursor=next_cursor)


def receipts_page(
    jobs: Jobs,
    *,
    status: ReceiptStatus | None = None,
    crews: tuple[str, ...] | None = None,
    cursor: str | None = None,
    limit: int = 50,
) -> ReceiptsPage:
    page, next_cursor = read_page(
        lambda count: jobs.ledger.receipts(status=status, crews=crews, before=cursor, limit=count),
        limit,
        lambda receipt: receipt.receipt_id,
    )
    return ReceiptsPage(receipts=list(map(receipt_view, page)), next_cursor=next_cursor)
