"""What callers see of jobs, receipts and approvals."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any, Literal, overload

from pydantic import BaseModel, Field, model_validator

from crewledger.flows.model import gateway_json
from crewledger.flows.model.compensation import Compensation
from crewledger.flows.model.failure_classes import CLASS_OF_TYPE, RESUMABLE, FailureClass
from crewledger.flows.model.phases import Phase, Status
from crewledger.receipts import Receipt
from crewledger.receipts.approvals import Approval, ApprovalStatus
from crewledger.receipts.receipt import Status as ReceiptStatus

Removal = Literal["pruned", "erased"]


class Usage(BaseModel):
    total_tokens: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cache_creation_tokens: int = 0
    successful_requests: int = 0

    def add(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            setattr(self, name, getattr(self, name) + count)


class Spent(BaseModel):
    usage: Usage = Field(default_factory=Usage)
    #: Of the model calls whose cost is known.
    cost: float = 0.0
    has_unknown_cost: bool = False

    def plus(self, other: Spent, times: int = 1) -> Spent:
        usage = Usage(**{name: count + times * getattr(other.usage, name) for name, count in self.usage})
        cost = round(self.cost + times * other.cost, 12)
        return Spent(usage=usage, cost=cost, has_unknown_cost=self.has_unknown_cost or other.has_unknown_cost)

    def minus(self, other: Spent) -> Spent:
        return self.plus(other, -1)


class Children(BaseModel):
    """The child jobs of all a job's maps. The rest of the `total` have yet to get their turn."""

    total: int
    running: int
    completed: int
    failed: int
    #: It is part of the parent's own usage and cost too.
    spent: Spent
    #: Whether one of them has ended with effects that are undone if the parent is.
    undoable: bool = False


class JobError(BaseModel):
    """Why a job failed. It never quotes an exception, a prompt or an argument; the timeline has those."""

    type: str
    message: str
    failure_class: FailureClass = "permanent"
    #: Whether resuming the job can help.
    resumable: bool = False

    @model_validator(mode="before")
    @classmethod
    def _classified(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        failure_class = fields.get("failure_class") or CLASS_OF_TYPE.get(fields.get("type", ""), "permanent")
        return {"failure_class": failure_class, "resumable": failure_class in RESUMABLE, **fields}


class UncertainEffect(BaseModel):
    receipt_id: str
    operation_id: str
    name: str


class Job(BaseModel):
    """What callers see of a job."""

    action_id: str
    state_id: str
    crew_id: str
    operation: str
    status: Status
    phase: Phase
    attempt: int
    #: The releases of CrewAI that its attempts have run on, in order.
    crewai_versions: list[str] = []
    event_count: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    output: dict[str, Any] | None
    usage: Usage
    #: None if the cost of some model call is unknown.
    cost: float | None
    error: JobError | None
    uncertain_outcome: bool
    uncertain_effects: list[UncertainEffect]
    waiting_for: list[dict[str, Any]]
    #: Why the job waits in memory, if it does.
    held: str | None
    #: Whether it has effects that could be undone, and how undoing them has gone, once that has begun.
    undoable: bool = False
    compensation: Compensation | None = None
    cancel_reason: str | None
    forked_from: str | None
    #: The `version` of the registry entry that it runs on.
    version: str | None
    content_removed: Removal | None
    #: The action id of the job whose `map` started it.
    parent: str | None = None
    children: Children | None = None
    tags: dict[str, str] = {}
    priority: int = 0
    concurrency_key: str | None = None
    session_id: str | None = None
    start_at: datetime | None = None


class JobInput(BaseModel):
    action_id: str
    input: dict[str, Any]


class ReceiptView(BaseModel):
    receipt_id: str
    operation_id: str
    name: str
    status: ReceiptStatus
    state_id: str | None
    action_id: str | None
    crew_id: str | None
    approval_id: str | None
    payload: Any
    payload_hash: str
    result: Any
    error: str | None
    note: str | None
    #: Whether `reconcile` or an idempotency key can settle an uncertain outcome without a person.
    recoverable: bool
    #: The JSON Schema that the result of a resolution must fit.
    result_schema: dict[str, Any] | None = None
    #: The person whose word its outcome is. Only such an outcome can be corrected.
    resolved_by: str | None = None
    undone: bool = False
    #: On the receipt of an undo: that of the effect which it takes back.
    undoes: str | None = None
    created_at: datetime | None
    updated_at: datetime | None


class ApprovalView(BaseModel):
    approval_id: str
    status: ApprovalStatus
    action_id: str
    state_id: str
    crew_id: str
    name: str
    operation_id: str
    #: The arguments that the effect will be called with.
    payload: Any
    payload_hash: str
    started_by: list[str]
    created_at: datetime
    #: While it is pending, its job's deadline if that comes first.
    expires_at: datetime
    approver: str | None
    note: str | None
    decided_at: datetime | None
    #: Whether it was rejected with leave for the job to go on.
    continued: bool = False
    #: What whoever reads this may do with it now.
    may_approve: bool = False
    may_reject: bool = False
    receipt_id: str | None


class JobsPage(BaseModel):
    jobs: list[Job]
    next_cursor: str | None


class ReceiptsPage(BaseModel):
    receipts: list[ReceiptView]
    next_cursor: str | None


class ApprovalsPage(BaseModel):
    approvals: list[ApprovalView]
    next_cursor: str | None


def approval_view(approval: Approval) -> ApprovalView:
    times = {name: moment(getattr(approval, name)) for name in ("created_at", "expires_at", "decided_at")}
    payload = gateway_json.readable(approval.payload_json)
    return ApprovalView.model_validate(vars(approval) | times | {"payload": payload})


def approval_error(approval: Approval) -> JobError:
    """Why a job ends over an approval that it did not get."""
    kind, ending = ("ApprovalExpired", "expired") if approval.status == "expired" else ("Rejected", "was rejected")
    message = (
        f"the approval {approval.approval_id} of {approval.name!r} {ending}, so the call was not made; "
        "fork the job or start a new action to ask again"
    )
    return JobError(type=kind, message=message)


def receipt_view(receipt: Receipt) -> ReceiptView:
    same: tuple[str, ...] = ("receipt_id", "operation_id", "name", "status", "state_id", "payload_hash", "note")
    same += ("action_id", "crew_id", "approval_id", "recoverable", "resolved_by", "undone", "undoes")
    return ReceiptView(
        **{name: getattr(receipt, name) for name in same},
        payload=gateway_json.readable(receipt.payload_json),
        result=gateway_json.readable(receipt.result_json),
        result_schema=json.loads(receipt.result_schema or "null"),
        error=None if receipt.resolved_by else receipt.error or receipt.unstorable,
        created_at=moment(receipt.created_at),
        updated_at=moment(receipt.updated_at),
    )


@overload
def moment(seconds: float) -> datetime: ...
@overload
def moment(seconds: None) -> None: ...
def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
