"""Random SIGKILLs of a busy server and its workers, and an audit of what its clients and the outside world saw.

    PYTHONPATH=tests python -m support.chaos --kills 1000 --seed 1

The seed fixes the jobs, the pauses and the kinds of kill. Where a kill lands is up to the scheduler.
"""

from __future__ import annotations

import itertools
import json
import os
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import httpx
import psutil

from support.sidecar import TERMINAL, Sidecar
from support.world import World, script

CLIENTS = 6
WORKERS = 4
MEAN_PAUSE_SECONDS = 0.15
PATIENCE_SECONDS = 120


@dataclass
class Order:
    """One job, as its client knows it."""

    action_id: str
    crew_id: str
    input: dict[str, str]
    effects: list[str]
    #: From the answer that acknowledged it.
    state_id: str | None = None
    delivered: list[dict[str, Any]] = field(default_factory=list)
    reviews: int = 0
    resolved: int = 0
    problem: str | None = None


@dataclass
class Findings:
    figures: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)


def run_chaos(folder: Path, *, kills: int, seed: int, server_every: int = 10) -> Findings:
    world, findings, enough = World(), Findings(), threading.Event()
    server = Sidecar(folder, world.url, REGISTRY="support.chaos_crews:crews", WORKERS=WORKERS, MAX_CONCURRENCY=CLIENTS)
    began = time.monotonic()
    server.start()
    try:
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(_Client(server, world).work, f"c{n}", seed, enough) for n in range(CLIENTS)]
            try:
                _wreak(server, world, random.Random(seed), kills, server_every, findings.figures)
            finally:
                enough.set()
        for order in itertools.chain.from_iterable(client.result() for client in clients):
            _audit(server, world, order, findings)
    finally:
        server.kill()
        server.http.close()
    findings.figures["seconds"] = round(time.monotonic() - began)
    return findings


def _wreak(server: Sidecar, world: World, dice: random.Random, kills: int, every: int, figures: Counter[str]) -> None:
    for number in range(1, kills + 1):
        # A kill that comes before any work has been done since the last one tests nothing.
        seen, deadline = len(world.count), time.monotonic() + PATIENCE_SECONDS
        while len(world.count) == seen or not _workers(server):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no job has moved since kill {number - 1}")
            time.sleep(0.01)
        time.sleep(dice.expovariate(1 / MEAN_PAUSE_SECONDS))
        pick = dice.random()
        if number % 100 == 0:
            click.echo(f"kill {number} of {kills}", err=True)
        if number % every:
            while not _kill_worker(server, pick):
                time.sleep(0.01)
            figures["kills of a worker"] += 1
            continue
        if number // every % 2:
            server.process.kill()
            server.process.wait()
            figures["kills of the server alone"] += 1
        else:
            server.kill()
            figures["kills of the server with its workers"] += 1
        server.start()


def _workers(server: Sidecar) -> list[psutil.Process]:
    found = []
    for process in server.process.children(recursive=True):
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == process.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _kill_worker(server: Sidecar, pick: float) -> bool:
    with suppress(psutil.NoSuchProcess):
        if workers := _workers(server):
            workers[int(pick * len(workers))].kill()
            return True
    return False


def _order(tag: str, dice: random.Random) -> Order:
    def task(part: str, pay: str) -> str:
        return script(f"{tag}-{part}", pay=pay.replace("@", f"{tag}-"), words=20, wait=dice.choice([0, 0.02, 0.05]))

    crew_id, inputs, effects = dice.choice(
        [
            ("one", {"a": task("a", "@a,@b+@c")}, "abc"),
            ("three", {part: task(part, f"@{part}") for part in "abc"}, "abc"),
            ("rounds", {"tag": tag}, "012"),
            ("branches", {"tag": tag, "a": task("a", "@a")}, ["a", "left", "right"]),
            ("plain", {part: task(part, f"@{part}") for part in "ab"}, "ab"),
        ]
    )
    return Order(tag, crew_id, inputs, [f"{tag}-{name}" for name in effects])


class _Client:
    """Starts one job after another, follows its events, and reviews it truthfully when it stops."""

    def __init__(self, server: Sidecar, world: World) -> None:
        self._http, self._world = server.http, world

    def work(self, name: str, seed: int, enough: threading.Event) -> list[Order]:
        dice, orders = random.Random(f"{seed}-{name}"), []
        while not enough.is_set():
            orders.append(order := _order(f"{name}-{len(orders)}", dice))
            deadline = None
            while not order.problem and not (order.delivered and order.delivered[-1]["event"] == "completed"):
                deadline = deadline or (enough.is_set() and time.monotonic() + PATIENCE_SECONDS)
                try:
                    self._advance(order)
                except httpx.TransportError:
                    time.sleep(0.1)
                except httpx.HTTPStatusError as error:
                    order.problem = f"{error.request.method} {error.request.url.path} got {error.response.status_code}"
                if deadline and time.monotonic() > deadline:
                    order.problem = "it never ended"
        return orders

    def _advance(self, order: Order) -> None:
        if order.state_id is None:
            body = {"crew_id": order.crew_id, "action_id": order.action_id, "input": order.input}
            answer = self._http.post("/jobs", json=body, headers={"Idempotency-Key": "k", "Prefer": "respond-async"})
            order.state_id = answer.raise_for_status().json()["state_id"]
        path = f"/jobs/{order.action_id}"
        view = self._http.get(path).raise_for_status().json()
        if view["status"] == "failed" and view["phase"] != "needs_review":
            order.problem = f"it failed: {view['error']}"
            return
        if view["status"] == "failed":
            self._review(order, view)
        cursor, accept = {"cursor": len(order.delivered)}, {"Accept": "text/event-stream"}
        with self._http.stream("GET", f"{path}/events", params=cursor, headers=accept) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith(":"):
                    return
                # The last line of a stream that was cut may be part of an event, which no client would act on.
                with suppress(json.JSONDecodeError):
                    if line.startswith("data:"):
                        order.delivered.append(json.loads(line[5:]))
                        if order.delivered[-1]["event"] in TERMINAL:
                            return

    def _review(self, order: Order, view: dict[str, Any]) -> None:
        needless = order.crew_id == "plain" and view["error"]["type"] == "Interrupted"
        if needless or view["error"]["type"] not in ("OutcomeUncertain", "Interrupted", "CrashLoop"):
            order.problem = f"it stopped for {view['error']}"
            return
        for effect in view["uncertain_effects"]:
            path = f"/receipts/{effect['receipt_id']}"
            receipt = self._http.get(path).raise_for_status().json()
            if receipt["status"] == "uncertain":
                # What the dead worker sent is ahead of this request in the world's queue.
                httpx.get(self._world.url, trust_env=False)
                applied = self._world.count[f"effect:{receipt['payload']['name']}"]
                verdict = {"outcome": "applied", "result": "found"} if applied else {"outcome": "not_applied"}
                self._http.post(f"{path}/resolve", json=verdict).raise_for_status()
                order.resolved += 1
        self._http.post(f"/jobs/{order.action_id}/resume", json={}).raise_for_status()
        order.reviews += 1


def _audit(server: Sidecar, world: World, order: Order, findings: Findings) -> None:
    faults = [order.problem] if order.problem else []
    counts = {name: world.count[f"effect:{name}"] for name in order.effects}
    faults += [f"the effect {name} happened {count} times" for name, count in counts.items() if count != 1]
    view = server.http.get(f"/jobs/{order.action_id}").json()
    if view.get("state_id") != order.state_id or order.state_id is None:
        faults.append("it was lost")
    else:
        stored = server.events(order.action_id)
        # The last `failed` of a job that was never resumed keeps its name.
        expected = [
            event | {"event": "interrupted"} if event["event"] == "failed" and event != stored[-1] else event
            for event in order.delivered
        ]
        if view["status"] != "completed":
            faults.append(f"it is {view['status']}")
            stored = stored[: len(expected)]
        if stored != expected:
            faults.append("its events are not as delivered")
        findings.figures["attempts cut short"] += view["attempt"] - 1
    findings.figures.update(
        {
            "jobs acknowledged": 1,
            "effects": sum(counts.values()),
            "events delivered": len(order.delivered),
            "stops for review": order.reviews,
            "effects resolved": order.resolved,
        }
    )
    findings.faults += [f"{order.action_id} ({order.crew_id}): {fault}" for fault in faults]


@click.command()
@click.option("--kills", default=1000)
@click.option("--seed", default=1)
@click.option("--server-every", default=20, help="Every so many kills, the server is the one to die.")
def main(kills: int, seed: int, server_every: int) -> None:
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    click.echo(f"The state and the server's log are in {folder}", err=True)
    findings = run_chaos(folder, kills=kills, seed=seed, server_every=server_every)
    click.echo(json.dumps({**findings.figures, "faults": findings.faults}, indent=2))
    raise SystemExit(bool(findings.faults))


if __name__ == "__main__":
    main()
