"""A server's start and end: signals, a second server, and a disk that fills up."""

import resource
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from support.sidecar import Sidecar
from support.waiting import gone, wait_until
from support.world import script


def test_sigterm_parks_jobs_and_the_next_start_finishes_them(launch, world, tag):
    server, queued = launch(MAX_CONCURRENCY=1, AUTO_RESUME="false", DRAIN_SECONDS=100), f"{tag}-queued"
    second = subprocess.run([*server.command, "--port", "0"], env=server.env, capture_output=True, text=True)
    assert second.returncode == 2 and "another server" in second.stderr and second.stderr.count("\n") == 1

    given = {"a": script(tag, pay=f"{tag},{tag}-next")}
    world.hold(f"effect:{tag}")
    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(server.run, tag, given)
        world.reached(f"effect:{tag}")
        server.submit(queued, {"a": script(queued)})
        before = server.events(tag)
        server.process.terminate()
        wait_until(lambda: server.http.get("/health").json()["status"] == "draining")
        world.release(f"effect:{tag}")
        assert (server.process.wait(100), caller.result().status_code) == (0, 503)
    assert world.count[f"model:{queued}:0"] == 0

    server.start()
    assert [server.run(tag, given).raise_for_status().json()["raw"]] == world.answers[tag]
    assert server.settled(queued)["status"] == "completed" and server.events(tag)[: len(before)] == before
    points = [f"effect:{tag}", f"effect:{tag}-next", *(f"model:{tag}:{turn}" for turn in range(3))]
    assert [world.count[point] for point in points] == [1] * 5


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)], ids=str)
def test_workers_and_their_programs_die_with_the_server(launch, world, tag, number):
    server = launch(REGISTRY="support.awkward_crews:crews", DRAIN_SECONDS=0.1)
    names = [tag, f"{tag}-detached", f"{tag}-frozen"]
    for name in names:
        server.submit(name, {"a": script(name, tool="run_program", pay=name)}, crew="tools")
        world.reached(f"effect:{name}-child")
    family = server.process.children(recursive=True)
    assert len(family) >= 2 * len(names)
    server.process.send_signal(number)
    wait_until(lambda: all(map(gone, [server.process, *family])))
    if number == signal.SIGTERM:
        view = server.start().settled(tag)
        assert (view["status"], view["phase"], view["uncertain_outcome"]) == ("failed", "needs_review", True)


@pytest.mark.slow
def test_a_signal_ends_a_server_whose_registry_is_still_loading(world, tmp_path, tag):
    (tmp_path / "stuck.py").write_text(f"from support.stock_crews import effect\neffect({tag!r})\n")
    server = Sidecar(tmp_path, world.url, REGISTRY="stuck:crews")
    world.hold(f"effect:{tag}")
    with psutil.Popen(server.command, env=server.env, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        world.reached(f"effect:{tag}", timeout=120)
        family = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 0
    wait_until(lambda: all(map(gone, family)))


@pytest.mark.slow
def test_a_registry_that_will_not_import_is_one_line(world, tmp_path):
    (tmp_path / "broken.py").write_text("raise ImportError('first line\\nsecond line')")
    server = Sidecar(tmp_path, world.url, REGISTRY="broken:crews")
    ended = subprocess.run(server.command, env=server.env, cwd=tmp_path, capture_output=True, text=True)
    [line] = ended.stderr.splitlines()
    assert ended.returncode == 2 and "AIP_CREWAI_REGISTRY" in line and "ImportError: first line" in line


def limit_files(server, size):
    for process in (server.process, *server.process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change the limits of a running process")
def test_a_full_disk_loses_nothing_and_work_goes_on_when_there_is_room(launch, world, tag):
    server, done, refused = launch(), f"{tag}-done", f"{tag}-refused"
    answer = server.run(done, {"a": script(done, pay=done)}).raise_for_status().json()
    given = {"a": script(tag, pay=tag)}
    world.hold(f"model:{tag}:0")
    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(server.run, tag, given)
        world.reached(f"model:{tag}:0")
        limit_files(server, 40_000)
        world.release(f"model:{tag}:0")
        assert caller.result().status_code == 507 and "disk" in caller.result().json()["detail"]
    health = server.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "unavailable")
    assert server.run(refused, {"a": script(refused)}).status_code == 507
    assert server.run(done, {"a": script(done, pay=done)}).json() == answer
    assert server.http.get("/health").status_code == 503 and world.count[f"effect:{tag}"] == 0

    limit_files(server, resource.RLIM_INFINITY)
    assert server.settled(tag)["status"] == "completed" and server.http.get("/health").status_code == 200
    assert server.http.get(f"/jobs/{refused}").status_code == 404
    assert world.count[f"effect:{tag}"] == world.count[f"effect:{done}"] == 1


@pytest.mark.slow
def test_a_database_damaged_in_the_middle_is_named(launch, world, tag):
    server = launch()
    server.run(tag, {"a": script(tag)}).raise_for_status()
    state_id = server.settled(tag)["state_id"]
    server.process.terminate()
    server.process.wait(60)
    file = server.folder / "state" / "flow-state.sqlite3"
    with closing(sqlite3.connect(file)) as database:
        [(page,)] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'flow_states'")
        [(size,)] = database.execute("PRAGMA page_size")
    with file.open("r+b") as content:
        content.seek((page - 1) * size)
        content.write(b"\xff" * size)
    server.start()
    for path in (f"/flows/{state_id}", "/health"):
        reply = server.http.get(path)
        assert reply.status_code == 503 and "flow-state.sqlite3 is damaged" in reply.json()["detail"]
