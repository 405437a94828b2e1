"""The ledger: reading receipts, and resolving the uncertain ones."""

from __future__ import annotations

import asyncio
from typing import Any, Literal

from aiohttp import web
from pydantic import Field

from crewledger.flows.model.request import MAX_NOTE_LENGTH
from crewledger.flows.model.views import ReceiptsPage, ReceiptView, receipt_view
from crewledger.flows.service.listings import receipts_page
from crewledger.receipts.receipt import Status
from crewledger.server.http.access import principal
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Body, Query
from crewledger.server.http.routing import OPERATORS, Routes

routes = Routes()


class ReceiptsQuery(Query):
    status: Status | None = None
    cursor: str | None = Field(None, pattern=r"^\w*$")
    limit: int = Field(50, ge=1, le=1000)


class ResolveBody(Body):
    outcome: Literal["applied", "not_applied"]
    result: Any = None
    note: str | None = Field(None, max_length=MAX_NOTE_LENGTH)


@routes.get("/receipts", roles=OPERATORS, query=ReceiptsQuery, response=ReceiptsPage)
async def list_receipts(request: web.Request, query: ReceiptsQuery) -> ReceiptsPage:
    """Receipts, newest first."""
    jobs = request.app[CONTEXT].jobs
    return await asyncio.to_thread(receipts_page, jobs, crews=principal(request).crews, **dict(query))


@routes.get("/receipts/{receipt_id}", roles=OPERATORS, response=ReceiptView)
async def get_receipt(request: web.Request) -> ReceiptView:
    """One receipt, with its payload and result."""
    return receipt_view(await asyncio.to_thread(request.app[CONTEXT].jobs.ledger.get, request.match_info["receipt_id"]))


@routes.post("/receipts/{receipt_id}/resolve", roles=OPERATORS, body=ResolveBody, response=ReceiptView)
async def resolve_receipt(request: web.Request, body: ResolveBody) -> ReceiptView:
    """Say whether an uncertain effect happened."""
    resolve = request.app[CONTEXT].jobs.resolve
    return receipt_view(await asyncio.to_thread(resolve, request.match_info["receipt_id"], **dict(body)))
