"""The event feed, and the webhooks that have not arrived."""

from __future__ import annotations

from crewledger.flows.api.base import Base, given_cursor, given_id
from crewledger.flows.api.endpoint import get, post
from crewledger.flows.model.deliveries import DeliveriesPage, DeliveryStatus, FeedPage, Resent, require_feed_range
from crewledger.flows.runner.async_methods import async_method


class Webhooks(Base):
    def feed(self, *, cursor: int = 0, limit: int = 100) -> FeedPage:
        """All jobs' endings and waits after `cursor`, oldest first. Ask again with the page's `next_cursor`."""
        require_feed_range(cursor, limit)
        return self._ask(
            FeedPage,
            lambda service, who: service.feed(who, cursor=cursor, limit=limit),
            get("events", cursor=cursor, limit=limit),
        )

    def deliveries(
        self,
        job_id: str | None = None,
        *,
        status: DeliveryStatus | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> DeliveriesPage:
        """The webhooks of one job or of all that have not arrived, newest first."""
        action_id, cursor = None if job_id is None else self._action_id(job_id), given_cursor(cursor)
        return self._ask(
            DeliveriesPage,
            lambda service, who: service.deliveries(
                who, status=status, action_id=action_id, cursor=cursor, limit=limit
            ),
            get("deliveries", status=status, action_id=action_id, cursor=cursor, limit=limit),
        )

    def resend(self, delivery_id: str | None = None, *, job_id: str | None = None) -> int:
        """Have a server send one webhook now, or else all the failed ones, or those of one job. Returns how many."""
        delivery_id = None if delivery_id is None else given_id(delivery_id, "delivery_id")
        action_id = None if job_id is None else self._action_id(job_id)
        return self._ask(
            Resent,
            lambda service, who: service.resend(who, delivery_id, action_id=action_id),
            post("deliveries", "resend", body={"delivery_id": delivery_id, "action_id": action_id}),
        ).resent

    feed_async = async_method(feed)
    deliveries_async = async_method(deliveries)
    resend_async = async_method(resend)
