"""The peers' server: aiohttp, with each kickoff on a thread. "bare" stores nothing; "DBOS" makes it one step."""

from __future__ import annotations

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from benchmarks.workloads import REGISTRY

_THREADS = int(os.environ["AIP_CREWAI_MAX_CONCURRENCY"])
#: The default is DBOS's own.
_POLL_SECONDS = float(os.environ.get("AIP_CREWAI_PEER_POLL_SECONDS", "1"))
_pool = ThreadPoolExecutor(_THREADS)


def kick_off(crew_id: str, inputs: dict[str, Any]) -> dict[str, Any]:
    output = REGISTRY[crew_id]().kickoff(inputs)
    return output.model_dump(mode="json", exclude={"tasks_output": {"__all__": {"messages"}}})


class Bare:
    def __init__(self) -> None:
        self._statuses: dict[str, str] = {}

    def run(self, body: dict[str, Any]) -> dict[str, Any]:
        output = kick_off(body["crew_id"], body["input"])
        self._statuses[body["action_id"]] = "completed"
        return output

    async def status(self, action_id: str) -> str:
        return self._statuses.get(action_id, "running")


class Durable:
    def __init__(self) -> None:
        from dbos import DBOS, SetWorkflowID

        url = os.environ.get("AIP_CREWAI_DATABASE_URL", "sqlite:///dbos.sqlite")
        polling = {"notification_listener_polling_interval_sec": _POLL_SECONDS}
        DBOS(config={"name": "peer", "system_database_url": url, "log_level": "ERROR", **polling})
        step = DBOS.step()(kick_off)

        @DBOS.workflow()
        def job(crew_id: str, inputs: dict[str, Any]) -> dict[str, Any]:
            return step(crew_id, inputs)

        @DBOS.step()
        def go_on() -> float:
            return time.time()

        @DBOS.step()
        def echo(number: int) -> int:
            return number

        @DBOS.workflow()
        def echoing(number: int) -> int:
            return echo(number)

        @DBOS.workflow()
        def waiting(crew_id: str, inputs: dict[str, Any]) -> dict[str, Any]:
            """The Flows of waiting_flows.py, without CrewAI."""
            if crew_id == "listening":
                assert DBOS.recv("go", 600) == {"word": "now"}
            elif crew_id == "sleeping":
                DBOS.sleep(inputs["number"])
            elif crew_id == "parent":
                queue, numbers = DBOS.retrieve_queue("children"), list(range(inputs["number"]))
                children = [queue.enqueue(echoing, number) for number in numbers]
                assert [child.get_result(polling_interval_sec=_POLL_SECONDS) for child in children] == numbers
            return {"raw": go_on()}

        DBOS.launch()
        # A queue is polled, which the other rows need not pay for.
        if "waiting_flows" in os.environ["AIP_CREWAI_REGISTRY"]:
            DBOS.register_queue("children", polling_interval_sec=_POLL_SECONDS)
        self._job, self._waiting, self._with_id, self._find = job, waiting, SetWorkflowID, DBOS.get_workflow_status
        self.send = DBOS.send

    def run(self, body: dict[str, Any]) -> dict[str, Any]:
        with self._with_id(body["action_id"]):
            return (self._job if body["crew_id"] in REGISTRY else self._waiting)(body["crew_id"], body["input"])

    async def status(self, action_id: str) -> str:
        found = await asyncio.to_thread(self._find, action_id)
        return "completed" if found and found.status == "SUCCESS" else "running"


def stream(body: dict[str, Any], send: Callable[[str, dict[str, Any]], object]) -> None:
    crew = REGISTRY[body["crew_id"]]()
    crew.stream = True
    chunks = crew.kickoff(body["input"])
    for chunk in chunks:
        send("chunk", {"content": chunk.content})
    send("completed", {"raw": chunks.result.raw})


def build_app(peer: Bare | Durable) -> web.Application:
    routes = web.RouteTableDef()

    @routes.get("/health")
    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    @routes.post("/jobs")
    async def start(request: web.Request) -> web.Response:
        return web.json_response(await asyncio.wrap_future(_pool.submit(peer.run, await request.json())))

    @routes.get("/jobs/{action_id}")
    async def status(request: web.Request) -> web.Response:
        return web.json_response({"status": await peer.status(request.match_info["action_id"])})

    @routes.post("/jobs/{action_id}/signals/{name}")
    async def signal(request: web.Request) -> web.Response:
        assert isinstance(peer, Durable)
        await asyncio.to_thread(
            peer.send, request.match_info["action_id"], await request.json(), request.match_info["name"]
        )
        return web.json_response({})

    @routes.post("/jobs/stream")
    async def start_stream(request: web.Request) -> web.StreamResponse:
        loop = asyncio.get_running_loop()
        frames: asyncio.Queue[str] = asyncio.Queue()

        def send(event: str, data: dict[str, Any]) -> None:
            loop.call_soon_threadsafe(frames.put_nowait, f"data: {json.dumps({'event': event, 'data': data})}\n\n")

        work = loop.run_in_executor(_pool, stream, await request.json(), send)
        work.add_done_callback(lambda _: frames.put_nowait(""))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while frame := await frames.get():
            await response.write(frame.encode())
        await work
        return response

    app = web.Application(client_max_size=2 << 20)
    app.add_routes(routes)
    return app


if __name__ == "__main__":
    application = build_app({"bare": Bare, "DBOS": Durable}[sys.argv[1]]())
    web.run_app(application, host="127.0.0.1", port=int(os.environ["AIP_CREWAI_PORT"]), backlog=2048, access_log=None)
