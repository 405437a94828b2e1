"""The loop that sends a store's webhooks. One server does so at a time, and another takes over when it is gone.

A delivery stays in the store until its receiver has accepted it, so after a kill it is simply sent again.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from crewledger.flows.service.reports.notifications import message_of
from crewledger.flows.store import deliveries, webhook_sender
from crewledger.flows.store.deliveries import SERVER_RECEIVER, SERVER_URL, Delivery, Outcome
from crewledger.flows.store.stores import Stores
from crewledger.receipts import StoreError
from crewledger.receipts.db.owners import Owner
from crewledger.server.dispatch.webhooks.transport import Transport, to_retry
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")
T = TypeVar("T")

#: Requests in flight. Each receiver has its own share, so a slow one takes nothing from another.
MAX_FOR_AN_ADDRESS = 16
MAX_FOR_AN_ORIGIN = 128
MAX_IN_ALL = 1024
_POLL_SECONDS = 0.1
#: How often a server that is not the sender, or cannot use the store, looks again.
_STANDBY_SECONDS = 1.0
#: How long a shutdown waits for the answers to requests in flight.
_FINISH_SECONDS = 1.0


@asynccontextmanager
async def sending_webhooks(settings: Settings, stores: Stores) -> AsyncIterator[None]:
    note_setting = webhook_sender.turn_on if settings.webhook_url else webhook_sender.turn_off
    await asyncio.to_thread(note_setting, stores.database)
    if not (settings.webhook_url or settings.webhook_allowed_hosts):
        yield
        return
    sender = Sender(settings, stores)
    running = asyncio.create_task(sender.run())
    try:
        yield
    finally:
        sender.stop()
        await running


class Sender:
    def __init__(self, settings: Settings, stores: Stores) -> None:
        self._stores, self._database = stores, stores.database
        self._has_server_url = bool(settings.webhook_url)
        self._transport = Transport(settings)
        # Its own threads, so that a backlog of webhooks delays no request and no job.
        self._threads = ThreadPoolExecutor(2, "crewledger-webhooks")
        #: By job and address. A delivery stays here until its outcome is stored.
        self._in_flight: dict[tuple[str, str], Delivery] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._outcomes: list[Outcome] = []
        self._woken = asyncio.Event()
        self._stopping = False
        self._owner: Owner | None = None
        self._next_poll = 0.0
        self._leads = False

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()

    async def run(self) -> None:
        while not self._stopping:
            self._woken.clear()
            try:
                await self._round()
            except Exception as error:
                self._leads, self._next_poll = False, time.monotonic() + _STANDBY_SECONDS
                known = isinstance(error, StoreError)
                log.error("webhooks are held up: %s", error if known else "a fault in crewledger", exc_info=not known)
            timer = asyncio.get_running_loop().call_later(self._next_poll - time.monotonic(), self._woken.set)
            await self._woken.wait()
            timer.cancel()
        await self._finish()

    async def _round(self) -> None:
        await self._store_outcomes()
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + await self._off_loop(self._poll)
        if self._leads:
            for delivery in await self._off_loop(self._pick, dict(self._in_flight)):
                self._in_flight[_queue_of(delivery)] = delivery
                self._tasks.add(task := asyncio.create_task(self._send(delivery)))
                task.add_done_callback(self._tasks.discard)

    def _poll(self) -> float:
        """Returns the seconds until the next."""
        self._owner = self._owner or self._database.owners.take()
        self._leads = webhook_sender.lead(self._database, self._owner.token)
        if not self._leads:
            return _STANDBY_SECONDS
        behind = self._has_server_url and webhook_sender.queue_new_entries(self._database)
        return 0 if behind else _POLL_SECONDS

    def _pick(self, taken: dict[tuple[str, str], Delivery]) -> list[Delivery]:
        """The due deliveries that there is room for. A receiver without room is passed over, whatever its backlog."""
        urls, origins = Counter(each.url for each in taken.values()), Counter(each.origin for each in taken.values())
        if not self._has_server_url:
            urls[SERVER_URL] = MAX_FOR_AN_ADDRESS
        picked: list[Delivery] = []
        while len(taken) < MAX_IN_ALL:
            full_urls = [url for url, count in urls.items() if count >= MAX_FOR_AN_ADDRESS]
            full_origins = [origin for origin, count in origins.items() if count >= MAX_FOR_AN_ORIGIN]
            # Those in flight are still due, so they are read again.
            limit, before = len(taken) + MAX_FOR_AN_ADDRESS, len(picked)
            found = deliveries.due(self._database, limit, full_origins, full_urls)
            for each in found:
                has_room = urls[each.url] < MAX_FOR_AN_ADDRESS and origins[each.origin] < MAX_FOR_AN_ORIGIN
                if has_room and _queue_of(each) not in taken and len(taken) < MAX_IN_ALL:
                    taken[_queue_of(each)] = each
                    urls[each.url] += 1
                    origins[each.origin] += 1
                    picked.append(each)
            if len(found) < limit or len(picked) == before:
                break
        return picked

    async def _send(self, delivery: Delivery) -> None:
        try:
            message = await self._off_loop(message_of, self._stores, delivery)
            outcome = await self._transport.attempt(delivery, message) if message else Outcome(delivery)
        except StoreError:
            outcome = to_retry(delivery, "the store could not be read")
        except Exception as error:
            log.exception("the webhook %s met a fault in crewledger", delivery.delivery_id)
            outcome = to_retry(delivery, type(error).__name__)
        _report(outcome)
        self._outcomes.append(outcome)
        self._woken.set()

    async def _store_outcomes(self) -> None:
        if outcomes := list(self._outcomes):
            await self._off_loop(deliveries.settle, self._database, outcomes)
            del self._outcomes[: len(outcomes)]
            for outcome in outcomes:
                del self._in_flight[_queue_of(outcome.delivery)]

    async def _finish(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_FINISH_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(StoreError):
            await self._store_outcomes()
        await self._transport.close()
        self._threads.shutdown(cancel_futures=True)
        if self._owner:
            self._owner.end()

    async def _off_loop(self, call: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, partial(call, *arguments))


def _queue_of(delivery: Delivery) -> tuple[str, str]:
    return delivery.state_id, delivery.url


def _report(outcome: Outcome) -> None:
    """Only the first failure and the last, or a dead receiver would fill the log."""
    delivery, error, retry_at = outcome
    if error and (retry_at is None or not delivery.attempts):
        log.log(
            logging.WARNING if retry_at else logging.ERROR,
            "the webhook %s to %s failed (%s), and %s",
            *(delivery.delivery_id, delivery.origin or SERVER_RECEIVER, error),
            "will be tried again" if retry_at else "waits for `crewledger resend`",
            extra={"action_id": delivery.action_id},
        )
