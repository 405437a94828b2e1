"""What the person on call waits for, and what a stream's reader can cost the server."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

import httpx

from benchmarks.bench import Bench, expect
from benchmarks.report import ALONE, US, Figure
from benchmarks.rows_stored import filled
from support.sidecar import Sidecar

_PATHS = {
    "The job list": ["/jobs"],
    "The job list, filtered": ["/jobs?status=failed&crew_id=wired", "/jobs?status=completed&crew_id=instant"],
    "A job page": ["/jobs/{job}", "/jobs/{job}/timeline", "/jobs/{job}/events"],
    "The inbox": ["/approvals", "/receipts?status=uncertain", "/jobs?phase=needs_review"],
    "/metrics": ["/metrics"],
}
_READERS = 50


def reading(bench: Bench) -> Iterator[Figure]:
    """The console's requests, commands and start-up, with 100 and with 100,000 jobs stored."""
    with ExitStack() as stack:
        servers = {
            count: stack.enter_context(bench.server(US, 1, folder=filled(bench, count)))
            for count in (100, bench.scaled(100_000))
        }
        job = next(iter(servers.values())).http.get("/jobs").json()["jobs"][-1]["action_id"]

        def compare(work: str, act: Callable[[Sidecar], object], times: int) -> Iterator[Figure]:
            # In turns, so that a busy machine slows both alike.
            rounds = [[milliseconds(partial(act, server)) for server in servers.values()] for _ in range(times)]
            for count, taken in zip(servers, zip(*rounds, strict=True), strict=True):
                yield Figure(ALONE, f"{work}, {count:,} stored, median", "ms", {US: median(taken)})

        for work, paths in _PATHS.items():
            yield from compare(work, partial(_get, [path.format(job=job) for path in paths]), 100)
        yield from compare("`crewledger list`", lambda server: server.cli("list"), 3)
        yield from compare("`crewledger inspect --url`", lambda s: s.cli("inspect", job, "--url", s.url), 3)
        yield from compare("Start-up", lambda server: server.kill() or server.start(), 1)


def slow_readers(bench: Bench) -> Iterator[Figure]:
    """The server's memory with readers that do not read, after two earlier crowds of them have vanished."""
    with bench.server(US, 1) as server:
        for megabytes in (1, 4):
            job = f"job-{megabytes}"
            server.run(job, {"text": f"<<abcdefghij {megabytes * 100_000} 0>>"}, "instant").raise_for_status()
            before = server.process.memory_info().rss
            for _ in range(3):
                with ExitStack() as readers:
                    for _ in range(_READERS):
                        _stall(readers.enter_context(socket.socket()), server, job)
                    time.sleep(2)
                    grown = (server.process.memory_info().rss - before) / 1e6
            yield Figure(ALONE, f"Growth with {_READERS} stalled readers of a {megabytes} MB answer", "MB", {US: grown})


def _stall(reader: socket.socket, server: Sidecar, job: str) -> None:
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    url = httpx.URL(server.url)
    reader.connect((url.host, url.port))
    headers = f"Host: {url.host}\r\nAuthorization: {server.http.headers['Authorization']}\r\nAccept: text/event-stream"
    reader.sendall(f"GET /jobs/{job}/events HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    expect(reader.recv(12), b"HTTP/1.1 200")


def _get(paths: list[str], server: Sidecar) -> None:
    for path in paths:
        server.http.get(path).raise_for_status()


def milliseconds(act: Callable[[], object]) -> float:
    began = time.perf_counter()
    act()
    return (time.perf_counter() - began) * 1000


ROWS = (reading, slow_readers)
