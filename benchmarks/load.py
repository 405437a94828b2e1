"""Clients for the servers. Every answer is checked."""

from __future__ import annotations

import asyncio
import json
import random
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from benchmarks.bench import cpu_seconds, expect, total
from support.sidecar import TOKEN, Sidecar
from support.world import World, script

#: Makes one request, and returns the seconds that it took, or that its first token did.
Request = Callable[[aiohttp.ClientSession], Awaitable[float]]


@dataclass(frozen=True)
class Load:
    times: list[float]
    seconds: float
    cpu_seconds: float

    @property
    def rate(self) -> float:
        return len(self.times) / self.seconds

    @property
    def cpu_ms(self) -> float:
        return self.cpu_seconds / len(self.times) * 1000


def new_id() -> str:
    return uuid.uuid4().hex


def instant(*, size: int = 0, words: int = 1, wait: float = 0) -> Request:
    """A one-task crew whose model class gives its input's first word back, `words` times."""
    padding = ("lorem ipsum " * (size // 12 + 1))[:size]

    async def request(session: aiohttp.ClientSession) -> float:
        began, action = time.perf_counter(), new_id()
        output = await _post(session, "instant", action, f"<<{action} {words} {wait}>> {padding}")
        seconds = time.perf_counter() - began
        expect(output["raw"], action * words)
        return seconds

    return request


def wired(world: World, *, wait: float = 0) -> Request:
    """Two calls through the OpenAI provider, a tool between them, and an answer of 200 tokens."""

    async def request(session: aiohttp.ClientSession) -> float:
        began, action = time.perf_counter(), new_id()
        output = await _post(session, "wired", action, script(action, pay="a", words=200, wait=wait))
        expect([output["raw"]], world.answers.pop(action))
        expect([world.count.pop(f"model:{action}:{turn}") for turn in (0, 1)], [1, 1])
        expect(world.told.pop(action, None), "paid a")
        return time.perf_counter() - began

    return request


def streamed(world: World, words: int) -> Request:
    async def request(session: aiohttp.ClientSession) -> float:
        began, action = time.perf_counter(), new_id()
        first, text, event = 0.0, "", {}
        async with session.post("/jobs/stream", json=_body("wired", action, script(action, words=words))) as response:
            async for line in response.content:
                if line.startswith(b"data:") and (event := json.loads(line[5:]))["event"] == "chunk":
                    first = first or time.perf_counter() - began
                    text += event["data"]["content"]
        expect([event.get("event"), text], ["completed", *world.answers.pop(action)])
        return first

    return request


def waiting(flow: str, number: float = 0) -> Request:
    """A job of waiting_flows.py. Gives the seconds from its start, or from its signal, to the step after its wait."""

    async def request(session: aiohttp.ClientSession) -> float:
        began, action = time.time(), new_id()
        job = asyncio.create_task(_post(session, flow, action, "", number=number))
        if flow == "listening":
            # Long enough for the job to come to rest, and uneven, in case a server polls.
            await asyncio.sleep(random.uniform(0.3, 0.5))
            began = time.time()
            async with session.post(f"/jobs/{action}/signals/go", json={"word": "now"}) as response:
                expect(response.ok, True)
        return float((await job)["raw"]) - began

    return request


def status(action: str) -> Request:
    async def request(session: aiohttp.ClientSession) -> float:
        began = time.perf_counter()
        async with session.get(f"/jobs/{action}") as response:
            expect((await response.json())["status"], "completed")
        return time.perf_counter() - began

    return request


def drive(server: Sidecar, request: Request, count: int, clients: int) -> Load:
    return asyncio.run(drive_async(server, request, count, clients))


def warm_and_drive(server: Sidecar, request: Request, count: int, clients: int) -> Load:
    drive(server, request, max(2 * clients, 5), clients)
    return drive(server, request, count, clients)


async def drive_async(server: Sidecar, request: Request, count: int, clients: int) -> Load:
    """Each client sends its next request as soon as it has the answer to its last."""
    turns = iter(range(count))
    times: list[float] = []

    async def client(session: aiohttp.ClientSession) -> None:
        for _ in turns:
            times.append(await request(session))

    async with connect(server) as session:
        began, cpu = time.perf_counter(), total(server, cpu_seconds)
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return Load(times, time.perf_counter() - began, total(server, cpu_seconds) - cpu)


def connect(server: Sidecar) -> aiohttp.ClientSession:
    headers = {"Authorization": f"Bearer {TOKEN}", "Idempotency-Key": "benchmark"}
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(server.url, headers=headers, connector=connector, read_bufsize=1 << 20)


def _body(crew: str, action: str, text: str, **more: Any) -> dict[str, Any]:
    return {"crew_id": crew, "action_id": action, "input": {"text": text, **more}}


async def _post(session: aiohttp.ClientSession, crew: str, action: str, text: str, **more: Any) -> Any:
    async with session.post("/jobs", json=_body(crew, action, text, **more)) as response:
        body = await response.read()
        expect(response.status if response.ok else body, 200)
        return json.loads(body)
