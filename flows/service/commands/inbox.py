"""Reading the inbox."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import ANY_ROLE, Principal
from crewledger.flows.model.request import require_one_of
from crewledger.flows.model.views import ApprovalView, Job, ReceiptView, moment, receipt_view
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.reports.inbox import Section, Waiting, checked_cursor, waiting_for_people
from crewledger.flows.service.reports.purpose import Purpose, purpose_of
from crewledger.flows.store.paging import read_page
from crewledger.receipts import StoreError


class InboxItem(BaseModel):
    section: Section
    key: str
    #: Lists the items that come after this one.
    cursor: str
    since: datetime
    #: When it lapses, by its own expiry or by its job's timeout.
    due_at: datetime | None
    #: Whether the principal who asked can act on it now.
    can_act: bool
    #: Without its output and its waits. None if the job is archived or cannot be read.
    job: Job | None
    approval: ApprovalView | None = None
    purpose: Purpose | None = None
    #: An entry of the job's `waiting_for`.
    question: dict[str, Any] | None = None
    receipt: ReceiptView | None = None


class SectionCount(BaseModel):
    total: int
    can_act: int


class InboxPage(BaseModel):
    sections: dict[Section, SectionCount]
    items: list[InboxItem]
    next_cursor: str | None


class Inbox(Commands):
    @command(ANY_ROLE)
    def inbox(
        self,
        who: Principal,
        *,
        section: Section | None = None,
        action_id: str | None = None,
        cursor: str | None = None,
        limit: int = 25,
    ) -> InboxPage:
        """What `who` can act on comes first. The counts are of all sections, whichever one is listed."""
        if section is not None:
            require_one_of(section, get_args(Section), "section")
        after = checked_cursor(cursor)
        job = None
        if action_id is not None:
            self._require_own(who, action_id=action_id)
            job = self._jobs.states.brief(action_id)
        waiting = waiting_for_people(self._jobs, who, job)
        wanted = [item for item in waiting if section in (None, item.section) and item.place > after]
        page, next_cursor = read_page(lambda count: wanted[:count], limit, lambda item: item.place)
        counts = {name: [item.can_act for item in waiting if item.section == name] for name in get_args(Section)}
        job_of = cache(self._readable_job)
        return InboxPage(
            sections={name: SectionCount(total=len(flags), can_act=sum(flags)) for name, flags in counts.items()},
            items=[whole for item in page if (whole := self._inbox_item(who, item, job_of(item.action_id)))],
            next_cursor=next_cursor,
        )

    def _readable_job(self, action_id: str | None) -> JobState | None:
        with suppress(UnknownId, StoreError):
            return self._jobs.states.brief(action_id) if action_id else None
        return None

    def _inbox_item(self, who: Principal, waiting: Waiting, job: JobState | None) -> InboxItem | None:
        """None if it has been dealt with since it was listed."""
        item = InboxItem(
            section=waiting.section,
            key=waiting.key,
            cursor=waiting.place,
            since=moment(waiting.since),
            due_at=moment(waiting.due) if waiting.due else None,
            can_act=waiting.can_act,
            job=job.view().model_copy(update={"waiting_for": []}) if job else None,
        )
        if waiting.section == "effects":
            item.receipt = receipt_view(self._jobs.ledger.get(waiting.key))
        elif job is None:
            return None
        elif waiting.section == "approvals":
            item.approval = self._jobs.decisions.view(self._jobs.decisions.get(waiting.key), who)
            item.purpose = purpose_of(self._jobs, job, waiting.key)
        elif waiting.section == "questions":
            if not (wait := job.wait(waiting.key)):
                return None
            item.question = wait.view()
        return item
