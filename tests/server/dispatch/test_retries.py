import pytest

from support.waiting import wait_until
from support.world import script


@pytest.mark.slow
def test_fifty_jobs_outlast_a_storm_of_429s_and_a_kill(launch, world, tag):
    server, names = launch(), [f"{tag}-{number}" for number in range(50)]
    for name in names:
        world.throttled[f"model:{name}:1"] = "2"
        body = {"crew_id": "one", "action_id": name, "input": {"a": script(name, pay=name)}}
        headers = {"Idempotency-Key": "k", "Prefer": "respond-async"}
        server.http.post("/jobs", json=body, headers=headers).raise_for_status()

    def first_retry(name):
        waits = (wait for event in server.events(name) for wait in event["data"].get("waiting_for", ()))
        return next(waits, None)

    errors = {wait_until(lambda name=name: first_retry(name))["error"]["failure_class"] for name in names}
    assert errors == {"transient"}
    server.kill()
    world.throttled.clear()
    server = launch()
    assert {server.settled(name)["status"] for name in names} == {"completed"}
    assert {(world.count[f"model:{name}:0"], world.count[f"effect:{name}"]) for name in names} == {(1, 1)}
