"""One attempt at one webhook, signed as Standard Webhooks lays down, and when to make the next."""

from __future__ import annotations

import asyncio
import random
import time
from datetime import datetime, timezone
from http import HTTPStatus

import aiohttp
from standardwebhooks import Webhook
from yarl import URL

from crewledger.flows.model.addresses import Address
from crewledger.flows.service.reports.notifications import Message
from crewledger.flows.store.deliveries import Delivery, Outcome
from crewledger.server.settings import PREFIX, Settings

TIMEOUT_SECONDS = 15.0
_LONGEST_DELAY = 3600
#: The seconds between attempts, which add up to more than a day. Time in which no server runs uses up none.
RETRY_DELAYS = tuple(min(2**doublings, _LONGEST_DELAY) for doublings in range(35))


class Transport:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._signers = [Webhook(secret) for secret in settings.webhook_secret]
        self._session = aiohttp.ClientSession(
            # The sender limits connections, so that time in a queue never counts against a receiver.
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
            headers={"Content-Type": "application/json", "User-Agent": "crewledger"},
            auto_decompress=False,
            trust_env=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def attempt(self, delivery: Delivery, message: Message) -> Outcome:
        address = Address.parse(delivery.url or self._settings.webhook_url or "")
        # The list may have changed since admission, and a `Runtime` admits jobs without one.
        if delivery.url and not address.is_among(self._settings.webhook_allowed_hosts):
            return Outcome(delivery, f"{PREFIX}WEBHOOK_ALLOWED_HOSTS does not list its host")
        headers = self._headers(delivery, message)
        try:
            # Only the head of the answer is read. A connection with more to come is closed.
            async with self._session.post(
                URL(address.url, encoded=True), data=message.body, headers=headers, allow_redirects=False
            ) as response:
                status, retry_after = response.status, response.headers.get("Retry-After", "")
        except asyncio.TimeoutError:
            return to_retry(delivery, f"no answer within {TIMEOUT_SECONDS:g} s")
        except (aiohttp.ClientError, OSError) as error:
            # The error's text may quote the address.
            return to_retry(delivery, type(error).__name__)
        if 200 <= status < 300:
            return Outcome(delivery)
        if status == HTTPStatus.GONE:
            return Outcome(delivery, f"HTTP {status}")
        asked = min(float(retry_after), _LONGEST_DELAY) if retry_after.isdecimal() else 0
        return to_retry(delivery, f"HTTP {status}", at_least=asked)

    def _headers(self, delivery: Delivery, message: Message) -> dict[str, str]:
        now = datetime.now(timezone.utc)
        signatures = (signer.sign(delivery.delivery_id, now, message.body.decode()) for signer in self._signers)
        return {
            "webhook-id": delivery.delivery_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signatures),
            **({"Authorization": message.authorization} if message.authorization else {}),
        }


def to_retry(delivery: Delivery, error: str, *, at_least: float = 0) -> Outcome:
    if delivery.attempts >= len(RETRY_DELAYS):
        return Outcome(delivery, error)
    # Spread out, so that a receiver which comes back does not get everything at once.
    delay = RETRY_DELAYS[delivery.attempts] * random.uniform(1, 1.2)
    return Outcome(delivery, error, time.time() + max(delay, at_least))
