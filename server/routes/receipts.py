"""The ledger: reading receipts, and resolving the uncertain ones."""

from __future__ import annotations

import asyncio
from typing import Any, Literal

from aiohttp import web
from pydantic import Field

from crewledger.flows.timeline import receipt_view
from crewledger.receipts.receipt import Status
from crewledger.server.context import CONTEXT
from crewledger.server.messages import Body, Query, read_body, read_query, reply

routes = web.RouteTableDef()


class ReceiptsQuery(Query):
    status: Status | None = None
    cursor: str | None = Field(None, pattern=r"^\w*$")
    limit: int = Field(50, ge=1, le=1000)


class ResolveBody(Body):
    outcome: Literal["applied", "not_applied"]
    result: Any = None
    note: str | None = Field(None, max_length=2048)


@routes.get("/receipts")
async def list_receipts(request: web.Request) -> web.Response:
    query = read_query(request, ReceiptsQuery)
    ledger = request.app[CONTEXT].jobs.ledger
    page = await asyncio.to_thread(ledger.receipts, status=query.status, before=query.cursor, limit=query.limit + 1)
    shown = page[: query.limit]
    next_cursor = shown[-1].receipt_id if page != shown else None
    return reply({"receipts": [receipt_view(receipt) for receipt in shown], "next_cursor": next_cursor})


@routes.get("/receipts/{receipt_id}")
async def get_receipt(request: web.Request) -> web.Response:
    return reply(
        receipt_view(await asyncio.to_thread(request.app[CONTEXT].jobs.ledger.get, request.match_info["receipt_id"]))
    )


@routes.post("/receipts/{receipt_id}/resolve")
async def resolve_receipt(request: web.Request) -> web.Response:
    body = await read_body(request, ResolveBody)
    resolve = request.app[CONTEXT].jobs.resolve
    return reply(receipt_view(await asyncio.to_thread(resolve, request.match_info["receipt_id"], **dict(body))))
