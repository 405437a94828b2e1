"""The ledger: reading receipts, and resolving the uncertain ones."""

from __future__ import annotations

from typing import Any, Literal

from aiohttp import web
from pydantic import Field

from crewledger.flows.model.job_filter import ReceiptFilter
from crewledger.flows.model.principal import OPERATORS
from crewledger.flows.model.request import MAX_NOTE_LENGTH
from crewledger.flows.model.views import ReceiptsPage, ReceiptView, receipt_view
from crewledger.flows.service.job_service import JobService
from crewledger.server.http.access import ask
from crewledger.server.http.messages import Body
from crewledger.server.http.routing import Routes

routes = Routes()


class ReceiptsQuery(ReceiptFilter):
    cursor: str | None = Field(None, pattern=r"^\w*$")
    limit: int = Field(50, ge=1, le=1000)


class ResolveBody(Body):
    outcome: Literal["applied", "not_applied"]
    result: Any = None
    note: str | None = Field(None, max_length=MAX_NOTE_LENGTH)
    #: Replaces an earlier resolution.
    correct: bool = False
    #: False is for an effect whose return annotation is wrong.
    check: bool = True


@routes.get("/receipts", roles=OPERATORS, query=ReceiptsQuery, response=ReceiptsPage)
async def list_receipts(request: web.Request, query: ReceiptsQuery) -> ReceiptsPage:
    """Receipts, newest first."""
    return await ask(request, JobService.receipts, **dict(query))


@routes.get("/receipts/{receipt_id}", roles=OPERATORS, response=ReceiptView)
async def get_receipt(request: web.Request) -> ReceiptView:
    """One receipt, with its payload and result."""
    return await ask(request, JobService.receipt, request.match_info["receipt_id"])


@routes.post("/receipts/{receipt_id}/resolve", roles=OPERATORS, body=ResolveBody, response=ReceiptView)
async def resolve_receipt(request: web.Request, body: ResolveBody) -> ReceiptView:
    """Say whether an uncertain effect happened, or correct what was said."""
    given = {name: getattr(body, name) for name in body.model_fields_set}
    return receipt_view(await ask(request, JobService.resolve, request.match_info["receipt_id"], **given))
