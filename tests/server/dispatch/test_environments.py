"""Jobs that share a worker each keep their own environment and working directory."""

import json

import pytest

from support.sidecar import Sidecar
from support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    running = Sidecar(folder, world.url, REGISTRY="support.unruly_crews:crews", WORKERS=1).start()
    yield running
    running.kill()


def start(server, tag, folder=None, **more):
    server.submit(tag, {"tag": tag, "folder": folder and str(folder), **more}, crew="moves")


def hold(server, tag, folder=None):
    start(server, tag, folder, asks=True)
    wait_until(lambda: server.http.get(f"/jobs/{tag}").json()["held"])


def answer(server, tag):
    [question] = server.http.get(f"/jobs/{tag}").json()["waiting_for"]
    body = {"request_id": question["request_id"], "feedback": "yes"}
    server.http.post(f"/jobs/{tag}/feedback", json=body).raise_for_status()


def seen_by(server, tag):
    job = server.settled(tag)
    assert (job["status"], job["attempt"]) == ("completed", 1)
    return json.loads(job["output"]["raw"])


def test_held_jobs_wake_up_to_their_own(server, tag, tmp_path):
    hold(server, plain := f"{tag}-plain")
    hold(server, tag, tmp_path)
    answer(server, plain)
    *own, pid = seen_by(server, plain)
    assert own == ["", "", str(server.folder)]
    answer(server, tag)
    assert seen_by(server, tag) == [tag, tag, str(tmp_path), pid]


def test_a_held_job_that_is_answered_waits_for_a_job_that_has_made_changes(server, world, tag, tmp_path):
    hold(server, plain := f"{tag}-plain")
    world.hold(f"effect:{tag}")
    start(server, tag, tmp_path)
    world.reached(f"effect:{tag}")
    answer(server, plain)
    wait_until(lambda: server.http.get(f"/jobs/{plain}").json()["phase"] == "executing")
    world.release(f"effect:{tag}")
    *changed, pid = seen_by(server, tag)
    assert (changed, seen_by(server, plain)) == ([tag, tag, str(tmp_path)], ["", "", str(server.folder), pid])


def test_a_change_waits_for_the_job_that_executes_beside_it(server, world, tag, tmp_path):
    world.hold(f"effect:{(plain := f'{tag}-plain')}")
    start(server, plain)
    world.reached(f"effect:{plain}")
    start(server, tag, tmp_path)
    wait_until(lambda: "need different environments" in (server.folder / "sidecar.log").read_text())
    world.release(f"effect:{plain}")
    *own, pid = seen_by(server, plain)
    assert (own, seen_by(server, tag)) == (["", "", str(server.folder)], [tag, tag, str(tmp_path), pid])


def test_a_folder_that_is_not_there_raises_as_usual(server, tag, tmp_path):
    start(server, tag, tmp_path / "absent")
    assert server.settled(tag)["error"]["type"] == "FileNotFoundError"
