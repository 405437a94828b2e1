"""One job, or one client, must not harm the next."""

import asyncio
import json
import os
import socket
import subprocess
from contextlib import ExitStack

import pytest
from aiohttp import web
from pydantic import RootModel

from crewledger.server.http.app import _explain_refusals
from crewledger.server.http.connections import listening, mark_busy
from crewledger.server.http.messages import read_body, reply
from support.sidecar import Sidecar
from support.waiting import wait_until
from support.world import script

LIMITS = {"WORKERS": 1, "MAX_WORKER_GROWTH_MB": 150, "MAX_PRINTED_MB": 1, "MAX_QUEUED_JOBS": 2}


@pytest.fixture(scope="module")
def server(world, tmp_path_factory):
    running = Sidecar(tmp_path_factory.mktemp("unruly"), world.url, REGISTRY="support.unruly_crews:crews", **LIMITS)
    running.command = ["sh", "-c", 'ulimit -n 256 && exec "$0"', *running.command]
    yield running.start()
    running.kill()


def do(server, tag, deed):
    return json.loads(server.run(tag, {"tag": tag, "deed": deed}, crew="unruly").raise_for_status().json()["raw"])


def log_of(server):
    return (server.folder / "sidecar.log").read_text()


def test_ordinary_jobs_keep_their_worker(server, tag):
    before = do(server, f"{tag}-before", "nothing")
    server.run(tag, {"a": script(tag, pay=tag)}).raise_for_status()
    assert do(server, f"{tag}-after", "terminate") == before


@pytest.mark.parametrize(
    "deed", ["environment", "directory", "stdout", "descriptor", "memory", "timeout", "umask", "limit"]
)
def test_what_a_job_does_to_its_process_reaches_no_later_job(server, tag, deed):
    before, after = do(server, tag, deed), do(server, f"{tag}-next", "nothing")
    assert before.pop("pid") != after.pop("pid") and before == after
    wait_until(lambda: f"said by {tag}-next" in log_of(server))


def test_a_job_does_not_join_a_worker_that_a_running_job_has_changed(server, world, tag):
    world.hold(f"effect:{tag}")
    server.submit(tag, {"tag": tag, "deed": "environment"}, crew="unruly")
    world.reached(f"effect:{tag}")
    assert do(server, f"{tag}-beside", "nothing")["tenant"] is None
    world.release(f"effect:{tag}")
    assert server.settled(tag)["status"] == "completed"


def test_a_forked_childs_exit_ends_only_the_child(server, world, tag):
    before = do(server, f"{tag}-before", "nothing")
    assert [server.run(tag, {"a": script(tag)}, crew="forking").json().get("raw")] == world.answers[tag]
    assert do(server, f"{tag}-after", "nothing") == before


@pytest.mark.parametrize("deed", ["print", "program"])
def test_what_a_job_prints_is_bounded(server, tag, deed):
    size = len(log_of(server))
    do(server, tag, deed)
    do(server, f"{tag}-next", "nothing")
    wait_until(lambda: f"said by {tag}-next" in log_of(server))
    added = log_of(server)[size:]
    assert 1_000_000 < len(added) < 1_300_000
    assert f"job '{tag}' has printed over 1 MB" in added and f"job '{tag}' is completed" in added


def test_a_full_queue_refuses_only_new_jobs_of_its_crew(server, tag):
    def start(action):
        body = {"crew_id": "one", "action_id": action, "input": {"a": script(action)}}
        return server.http.post("/jobs", json=body, headers={"Idempotency-Key": "k", "Prefer": "respond-async"})

    server.http.post("/pause", json={"crew_id": "one"}).raise_for_status()
    assert [start(f"{tag}-{n}").status_code for n in (0, 1, 2, 0)] == [202, 202, 429, 202]
    refusal = start(f"{tag}-2")
    assert "MAX_QUEUED_JOBS" in refusal.json()["detail"] and refusal.headers["Retry-After"]
    assert server.http.get(f"/jobs/{tag}-2").status_code == 404 and do(server, tag, "nothing")
    server.http.post("/unpause", json={}).raise_for_status()
    assert server.settled(f"{tag}-1")["status"] == "completed" and start(f"{tag}-2").status_code == 202


def test_more_half_sent_requests_than_descriptors_keep_no_job_out(server, tag):
    size = len(log_of(server))
    with ExitStack() as opened:
        for _ in range(400):
            client = opened.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
            client.sendall(b"POST /jobs HTTP/1.1\r\nHost: x")
        do(server, tag, "environment")
        do(server, f"{tag}-on-a-new-worker", "nothing")
    assert log_of(server)[size:].count("connections are open") == 1 and len(log_of(server)) - size < 5000


HEAD = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n"


@pytest.mark.parametrize(
    ("parts", "statuses"),
    [([b""], []), ([HEAD[:20]], []), ([HEAD + b"{"], [b"408"]), ([HEAD + b"{}", HEAD[:20]], [b"200"])],
    ids=["silent", "half a head", "half a body", "half a second head"],
)
def test_a_request_that_stalls_is_ended(monkeypatch, parts, statuses):
    monkeypatch.setattr("crewledger.server.http.connections.HEAD_SECONDS", 0.5)
    monkeypatch.setattr("crewledger.server.http.messages.BODY_SECONDS", 0.2)

    async def slow_echo(request):
        body = await read_body(request, RootModel[dict])
        # Serving a request may take longer than sending one.
        await asyncio.sleep(0.7)
        return reply(body)

    async def talk():
        app = web.Application(middlewares=[mark_busy, _explain_refusals])
        app.router.add_post("/", slow_echo)
        await (runner := web.AppRunner(app, lingering_time=0)).setup()
        async with listening(runner.server, "127.0.0.1", 0, None) as port:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            heard = b""
            for part in parts[:-1]:
                writer.write(part)
                heard += await reader.readuntil(b"{}")
            writer.write(parts[-1])
            heard += await asyncio.wait_for(reader.read(), 60)
            writer.close()
        await runner.cleanup()
        return heard

    assert [answer[:3] for answer in asyncio.run(talk()).split(b"HTTP/1.1 ")[1:]] == statuses


@pytest.mark.slow
def test_a_server_whose_registry_fails_late_never_says_that_it_is_ready(world, tmp_path):
    (tmp_path / "late.py").write_text("import time\ntime.sleep(1)\nraise KeyError('SERPER_API_KEY')\n")
    server = Sidecar(tmp_path, world.url, REGISTRY="late:crews")
    env = server.env | {"PYTHONPATH": os.fspath(tmp_path)}
    done = subprocess.run(server.command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "SERPER_API_KEY" in done.stderr and "ready" not in done.stdout
