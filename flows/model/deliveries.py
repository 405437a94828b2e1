"""What callers see of webhook deliveries and of the event feed."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from crewledger.flows.model.errors import InvalidRequest

MAX_FEED_LIMIT = 1000
#: A delivery that has arrived is not kept.
DeliveryStatus = Literal["pending", "failed"]


class DeliveryView(BaseModel):
    #: The `webhook-id` header of every attempt.
    delivery_id: str
    type: str
    action_id: str
    crew_id: str
    #: The scheme, host and port of the job's own address, or "WEBHOOK_URL". A path may hold a secret.
    receiver: str
    status: DeliveryStatus
    attempts: int
    #: Why the last attempt failed.
    error: str | None
    created_at: datetime
    next_attempt_at: datetime | None


class DeliveriesPage(BaseModel):
    deliveries: list[DeliveryView]
    next_cursor: str | None


class Resent(BaseModel):
    resent: int


class FeedEvent(BaseModel):
    """The body of a webhook, with its place in the feed."""

    sequence: int
    type: str
    timestamp: datetime
    #: The job view at that time, or only the job's ids once its content has been removed.
    data: dict[str, Any]


class FeedPage(BaseModel):
    events: list[FeedEvent]
    next_cursor: int
    #: Whether to ask again at once.
    has_more: bool


def require_feed_range(cursor: int, limit: int) -> None:
    if type(cursor) is not int or cursor < 0:
        raise InvalidRequest("cursor must be 0, or the next_cursor of an earlier page")
    if type(limit) is not int or not 1 <= limit <= MAX_FEED_LIMIT:
        raise InvalidRequest(f"limit must be a whole number from 1 to {MAX_FEED_LIMIT}")
