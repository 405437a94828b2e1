"""Commands on the event feed and on webhook deliveries."""

from __future__ import annotations

import re
from typing import get_args

from crewledger.flows.model import gateway_json
from crewledger.flows.model.deliveries import (
    DeliveriesPage,
    DeliveryStatus,
    FeedEvent,
    FeedPage,
    Resent,
    require_feed_range,
)
from crewledger.flows.model.errors import InvalidRequest, UnknownId
from crewledger.flows.model.principal import ANY_ROLE, OPERATORS, Principal
from crewledger.flows.model.request import checked_id, require_one_of
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.reports.notifications import job_event
from crewledger.flows.store import deliveries, outbox
from crewledger.flows.store.paging import read_page

#: A page of the feed ends with the event that takes it past this.
_PAGE_BYTES = 1024 * 1024


class CursorPastEnd(InvalidRequest):
    """The cursor is from another store, or from a later time than the backup that this one was restored from."""


class Webhooks(Commands):
    @command(ANY_ROLE)
    def feed(self, who: Principal, *, cursor: int = 0, limit: int = 100) -> FeedPage:
        """The endings and waits after `cursor`, oldest first. The cursor also moves past those of other crews."""
        require_feed_range(cursor, limit)
        last, more = outbox.number_entries(self._jobs.database)
        if cursor > last:
            raise CursorPastEnd(f"the cursor must be from 0 to {last}, the number of events so far")
        entries = outbox.read_numbered(self._jobs.database, cursor, last, limit, who.crews) if cursor < last else []
        events, size = [], 0
        for entry in entries:
            body = job_event(self._jobs, entry, entry.time, entry.job)
            events.append(FeedEvent(sequence=entry.sequence, **body))
            if (size := size + gateway_json.size(body)) > _PAGE_BYTES or len(events) == limit:
                return FeedPage(events=events, next_cursor=entry.sequence, has_more=more or entry.sequence < last)
        return FeedPage(events=events, next_cursor=last, has_more=more)

    @command(OPERATORS)
    def deliveries(
        self,
        who: Principal,
        *,
        status: DeliveryStatus | None = None,
        action_id: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> DeliveriesPage:
        """The webhooks that have not arrived, newest first."""
        if status is not None:
            require_one_of(status, get_args(DeliveryStatus), "status")
        if cursor and not re.fullmatch(r"[0-9]{1,18}", str(cursor)):
            raise InvalidRequest("cursor must be the next_cursor of an earlier page")
        job, before = _optional_id(action_id, "action_id"), int(cursor) if cursor else None
        page, next_cursor = read_page(
            lambda count: deliveries.page(
                self._jobs.database, status=status, action_id=job, crews=who.crews, before=before, limit=count
            ),
            limit,
            lambda numbered: str(numbered[0]),
        )
        return DeliveriesPage(deliveries=[view for _, view in page], next_cursor=next_cursor)

    @command(OPERATORS)
    def resend(self, who: Principal, delivery_id: str | None = None, *, action_id: str | None = None) -> Resent:
        """Send one delivery now. Without an id, send all the failed ones again, or those of one job."""
        delivery_id, action_id = _optional_id(delivery_id, "delivery_id"), _optional_id(action_id, "action_id")
        if action_id is not None:
            crew_id = self._jobs.states.crew_of("action_id", action_id)
            if crew_id is None or not who.reaches(crew_id):
                raise UnknownId(f"no job has the id {action_id!r}")
        count = deliveries.resend(
            self._jobs.database, who.name, delivery_id=delivery_id, action_id=action_id, crews=who.crews
        )
        if delivery_id is not None and not count:
            raise UnknownId(f"no pending or failed delivery has the id {delivery_id!r}")
        return Resent(resent=count)


def _optional_id(value: str | None, name: str) -> str | None:
    return None if value is None else checked_id(value, name)
