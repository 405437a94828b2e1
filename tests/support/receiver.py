"""A receiver of webhooks on loopback, which verifies each with the standardwebhooks library."""

from __future__ import annotations

import asyncio
import base64
import threading
from collections import defaultdict
from typing import Any, NamedTuple

from aiohttp import web
from standardwebhooks import Webhook

from support.waiting import wait_until

SECRET = "whsec_" + base64.b64encode(b"the key of the tests' webhooks..").decode()


class Received(NamedTuple):
    id: str
    body: dict[str, Any]
    headers: dict[str, str]
    target: str
    raw: bytes


class Receiver:
    def __init__(self) -> None:
        #: By path.
        self.got: dict[str, list[Received]] = defaultdict(list)
        #: By path, the answers to give before 200: each a status, or an async function of the request.
        self.answers: dict[str, list[Any]] = defaultdict(list)
        #: The paths whose answers are held back.
        self.held: set[str] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.host = asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        self.url = f"http://{self.host}"

    def wait(self, path: str, count: int = 1) -> list[Received]:
        wait_until(lambda: len(self.got[path]) >= count, pause=0.005)
        return list(self.got[path])

    def close(self) -> None:
        self.held.clear()
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _listen(self) -> str:
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._receive)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        return f"127.0.0.1:{self._runner.addresses[0][1]}"

    async def _receive(self, request: web.Request) -> web.StreamResponse:
        raw, headers = await request.read(), dict(request.headers)
        body = Webhook(SECRET).verify(raw, headers)
        self.got[request.path].append(Received(headers["webhook-id"], body, headers, request.raw_path, raw))
        while request.path in self.held:
            await asyncio.sleep(0.01)
        answer = self.answers[request.path].pop(0) if self.answers[request.path] else 200
        return await answer(request) if callable(answer) else web.Response(status=answer)
