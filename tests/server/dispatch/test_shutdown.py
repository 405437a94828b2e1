"""SIGTERM while a model call is in flight."""

import psutil
import pytest

from support.world import script

SETTINGS = {"REGISTRY": "support.unruly_crews:crews", "AUTO_RESUME": "false", "WORKERS": 1}


def terminate(server):
    server.process.terminate()
    assert server.process.wait(60) == 0


@pytest.mark.parametrize("restarts", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_it_costs_that_call_and_nothing_else(launch, world, tag, restarts):
    server = launch(DRAIN_SECONDS=1000, **SETTINGS)
    jobs = {tag: "one", f"{tag}-in-a-step": "drafts"}
    for name, crew in jobs.items():
        world.hold(f"model:{name}:1")
        server.submit(name, {"a": script(name, pay=name)}, crew=crew)
    for restart in range(restarts):
        for name in jobs:
            world.reached(f"model:{name}:1", restart + 1)
        terminate(server)
        server.start()
    for name in jobs:
        world.reached(f"model:{name}:1", restarts + 1)
        world.release(f"model:{name}:1")
        job = server.settled(name)
        assert (job["status"], job["attempt"]) == ("completed", restarts + 1)
        assert (world.count[f"model:{name}:0"], world.count[f"effect:{name}"]) == (1, 1)


@pytest.mark.slow
def test_a_step_that_has_made_contact_gets_the_whole_drain_time_and_is_never_repeated(launch, world, tag):
    server = launch(DRAIN_SECONDS=8, **SETTINGS | {"AUTO_RESUME": "true"})
    in_time, too_slow, free = names = [f"{tag}-{name}" for name in ("in-time", "too-slow", "free")]
    for name in names:
        world.hold(f"model:{name}:0")
        server.submit(name, {"a": script(name), "posts": None if name == free else name}, crew="drafts")
        world.reached(f"model:{name}:0")
    server.process.terminate()
    # Long enough for calls to be abandoned, which these two must not be.
    with pytest.raises(psutil.TimeoutExpired):
        server.process.wait(3)
    world.release(f"model:{in_time}:0")
    assert server.process.wait(60) == 0
    world.release(f"model:{free}:0")
    world.release(f"model:{too_slow}:0")
    server.start()
    assert [server.settled(name)["phase"] for name in names] == ["done", "needs_review", "done"]
    assert [world.count[f"effect:{name}"] for name in names] == [1, 1, 0]
