"""Reading jobs, receipts and the audit trail. A page's `next_cursor` is the `cursor` of the next."""

from __future__ import annotations

import builtins
from typing import Any

from typing_extensions import Unpack

from crewledger.flows.api.base import Base, given_cursor, given_id
from crewledger.flows.api.endpoint import get
from crewledger.flows.model.job_filter import JobFilter, JobKeywords, ReceiptFilter, ReceiptKeywords
from crewledger.flows.model.request import trimmed_id
from crewledger.flows.model.views import Job, JobInput, JobsPage, ReceiptsPage, ReceiptView
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.service.access.audit_trail import AuditPage
from crewledger.flows.service.reports.inspection import Inspection


class Reading(Base):
    def inspect(self, job_id: str) -> Inspection:
        """The job with its timeline, its Flow's state and its receipts. Changes nothing."""
        action_id = self._action_id(job_id)
        return self._ask(
            Inspection,
            lambda service, who: service.inspect(who, service.get(who, action_id)),
            get("jobs", action_id, "inspection"),
        )

    def input(self, job_id: str) -> dict[str, Any]:
        """The inputs that the job was started with."""
        action_id = self._action_id(job_id)
        return self._ask(
            JobInput, lambda service, who: service.input(who, action_id), get("jobs", action_id, "input")
        ).input

    def list(self, *, before: str | None = None, limit: int = 50, **filters: Unpack[JobKeywords]) -> builtins.list[Job]:
        """Jobs, newest first and without their outputs. `before` is the last job of the previous page."""
        before = None if before is None or before == "" else trimmed_id(before, "before")
        return self._jobs_page(filters, None, before, limit).jobs

    def list_page(self, *, cursor: str | None = None, limit: int = 50, **filters: Unpack[JobKeywords]) -> JobsPage:
        """As `list`, with the cursor of the next page."""
        return self._jobs_page(filters, given_cursor(cursor), None, limit)

    def receipts(
        self, *, cursor: str | None = None, limit: int = 50, **filters: Unpack[ReceiptKeywords]
    ) -> ReceiptsPage:
        """The receipts of all jobs, newest first."""
        cursor = given_cursor(cursor)
        return self._ask(
            ReceiptsPage,
            lambda service, who: service.receipts(who, cursor=cursor, limit=limit, **filters),
            get("receipts", cursor=cursor, limit=limit, **ReceiptFilter.of(filters).as_query()),
        )

    def receipt(self, receipt_id: str) -> ReceiptView:
        """One receipt, by its own id or its operation id."""
        receipt_id = given_id(receipt_id, "receipt_id")
        return self._ask(
            ReceiptView, lambda service, who: service.receipt(who, receipt_id), get("receipts", receipt_id)
        )

    def audit(self, action_id: str | None = None, *, cursor: str | None = None, limit: int = 50) -> AuditPage:
        """Who did what, newest first, to one job or to all."""
        action_id = None if action_id is None else given_id(action_id, "action_id")
        cursor = given_cursor(cursor)
        return self._ask(
            AuditPage,
            lambda service, who: service.audit(who, action_id=action_id, cursor=cursor, limit=limit),
            get("audit", action_id=action_id, cursor=cursor, limit=limit),
        )

    inspect_async = async_method(inspect)
    input_async = async_method(input)
    list_async = async_method(list)
    list_page_async = async_method(list_page)
    receipts_async = async_method(receipts)
    receipt_async = async_method(receipt)
    audit_async = async_method(audit)

    def _jobs_page(self, filters: JobKeywords, cursor: str | None, before: str | None, limit: int) -> JobsPage:
        if (crew_id := filters.get("crew_id")) is not None:
            filters["crew_id"] = trimmed_id(crew_id, "crew_id")
        return self._ask(
            JobsPage,
            lambda service, who: service.jobs(who, cursor=cursor, before=before, limit=limit, **filters),
            get("jobs", cursor=cursor, before=before, limit=limit, **JobFilter.of(filters).as_query()),
        )
