"""Resuming and cancelling many jobs: those that match a filter, or those in a list."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from typing_extensions import Unpack

from crewledger.flows.api.base import Base, given_id
from crewledger.flows.api.endpoint import post
from crewledger.flows.model.errors import InvalidRequest, validated
from crewledger.flows.model.job_filter import JobFilter, JobKeywords
from crewledger.flows.model.request import MAX_NOTE_LENGTH, checked_note
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.service.commands.bulk import JOBS_AT_A_TIME, BulkReport, Selection


class Bulk(Base):
    def resume_many(
        self, job_ids: Iterable[str] | None = None, *, dry_run: bool = False, **filters: Unpack[JobKeywords]
    ) -> BulkReport:
        """Queue these jobs again, or the failed ones that match the filters, and return at once.

        A job that a person must look at first is left as it is, and named in `refused`.
        """

        def ask(selection: Selection) -> BulkReport:
            endpoint = post("jobs", "resume", body=_body(selection))
            return self._ask(BulkReport, lambda service, who: service.resume_many(who, selection), endpoint)

        return self._for_all(job_ids, dry_run, filters, ask)

    def cancel_many(
        self,
        job_ids: Iterable[str] | None = None,
        *,
        reason: str | None = None,
        dry_run: bool = False,
        **filters: Unpack[JobKeywords],
    ) -> BulkReport:
        """Cancel these jobs, or the running ones that match the filters, without waiting for their work to stop."""
        checked_note(reason, "reason", MAX_NOTE_LENGTH)

        def ask(selection: Selection) -> BulkReport:
            endpoint = post("jobs", "cancel", body=_body(selection) | {"reason": reason})
            return self._ask(BulkReport, lambda service, who: service.cancel_many(who, selection, reason), endpoint)

        return self._for_all(job_ids, dry_run, filters, ask)

    resume_many_async = async_method(resume_many)
    cancel_many_async = async_method(cancel_many)

    def _for_all(
        self, job_ids: Iterable[str] | None, dry_run: bool, filters: JobKeywords, ask: Callable[[Selection], BulkReport]
    ) -> BulkReport:
        given = {"filter": JobFilter.of(filters), "dry_run": dry_run}
        selections = [validated(Selection, given | {"job_ids": some}) for some in _in_parts(job_ids)]
        whole = BulkReport(dry_run=dry_run)
        for selection in selections:
            report = ask(selection)
            whole.refused += report.refused
            whole.done += report.done if dry_run else [self._go_on(job, wait=False) for job in report.done]
            if report.next_cursor:
                selections.append(selection.model_copy(update={"cursor": report.next_cursor}))
        return whole


def _in_parts(job_ids: Iterable[str] | None) -> list[list[str] | None]:
    if job_ids is None:
        return [None]
    if isinstance(job_ids, str | bytes) or not isinstance(job_ids, Iterable):
        raise InvalidRequest(f"job_ids must be a list of ids, not a {type(job_ids).__name__}")
    ids = list(dict.fromkeys(given_id(each, "each of job_ids") for each in job_ids))
    return [ids[start : start + JOBS_AT_A_TIME] for start in range(0, len(ids) or 1, JOBS_AT_A_TIME)]


def _body(selection: Selection) -> dict[str, Any]:
    return selection.model_dump(mode="json", exclude_defaults=True)
