"""Runs the server and its clients, and kills the server's processes meanwhile."""

from __future__ import annotations

import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import click
import psutil

from support.chaos.audit import Findings, audit
from support.chaos.client import PATIENCE_SECONDS, Client
from support.chaos.orders import TimedWorld
from support.sidecar import Sidecar
from support.world import World

CLIENTS = 8
WORKERS = 4
MEAN_PAUSE_SECONDS = 0.15


def run_chaos(folder: Path, *, kills: int, seed: int, server_every: int = 10) -> Findings:
    world, findings, enough = TimedWorld(), Findings(), threading.Event()
    server = Sidecar(folder, world.url, REGISTRY="support.chaos.crews:crews", WORKERS=WORKERS, MAX_CONCURRENCY=CLIENTS)
    began = time.monotonic()
    server.start()
    try:
        client = Client(server.http, world, server.cli("token", "create", "ann", "--role", "approver").strip())
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client.work, number, seed, enough) for number in range(CLIENTS)]
            try:
                _wreak(server, world, random.Random(seed), kills, server_every, findings.figures)
            finally:
                enough.set()
        for order in itertools.chain.from_iterable(each.result() for each in clients):
            audit(server, world, order, findings)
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
