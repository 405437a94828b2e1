"""The inbox of gated effects, and the two decisions."""

from __future__ import annotations

from typing import Literal

from aiohttp import web
from pydantic import Field

from crewledger.flows.model.principal import APPROVAL_READERS, APPROVERS
from crewledger.flows.model.request import MAX_NOTE_LENGTH
from crewledger.flows.model.views import ApprovalsPage, ApprovalView
from crewledger.flows.service.job_service import JobService
from crewledger.receipts.approvals import ApprovalStatus, Verdict
from crewledger.server.http.access import ask
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Body, Query
from crewledger.server.http.routing import Routes

routes = Routes()


class ApprovalsQuery(Query):
    status: ApprovalStatus | Literal["all"] = "pending"
    action_id: str | None = None
    cursor: str | None = Field(None, pattern=r"^\w*$")
    limit: int = Field(50, ge=1, le=1000)


class DecisionBody(Body):
    payload_hash: str
    note: str | None = Field(None, max_length=MAX_NOTE_LENGTH)


class RejectionBody(DecisionBody):
    continued: bool = Field(False, alias="continue")


@routes.get("/approvals", roles=APPROVAL_READERS, query=ApprovalsQuery, response=ApprovalsPage)
async def list_approvals(request: web.Request, query: ApprovalsQuery) -> ApprovalsPage:
    """Approvals with their payloads, newest first."""
    return await ask(request, JobService.approvals, **dict(query))


@routes.get("/approvals/{approval_id}", roles=APPROVAL_READERS, response=ApprovalView)
async def get_approval(request: web.Request) -> ApprovalView:
    """One approval."""
    return await ask(request, JobService.approval, request.match_info["approval_id"])


@routes.post("/approvals/{approval_id}/approve", roles=APPROVERS, body=DecisionBody, response=ApprovalView)
async def approve(request: web.Request, body: DecisionBody) -> ApprovalView:
    """Let the effect happen once, with exactly this payload. Whoever started the job may not."""
    return await _decide(request, "approved", body)


@routes.post("/approvals/{approval_id}/reject", roles=APPROVERS, body=RejectionBody, response=ApprovalView)
async def reject(request: web.Request, body: RejectionBody) -> ApprovalView:
    """Refuse the effect, and end its job. With `continue`, the call raises `Rejected` and the job goes on."""
    return await _decide(request, "rejected", body)


async def _decide(request: web.Request, verdict: Verdict, body: DecisionBody) -> ApprovalView:
    context = request.app[CONTEXT]
    approval = await ask(request, JobService.decide, request.match_info["approval_id"], verdict, **dict(body))
    if (verdict == "approved" or approval.continued) and approval.crew_id in context.crews:
        context.dispatcher.submit(approval.action_id)
    context.changes.notify(approval.action_id)
    return approval
