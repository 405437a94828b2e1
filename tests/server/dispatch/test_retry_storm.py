from datetime import datetime, timedelta

import pytest
from pydantic import TypeAdapter

from support.waiting import wait_until
from support.world import script

moment = TypeAdapter(datetime).validate_python


@pytest.mark.slow
def test_fifty_jobs_outlast_a_storm_of_429s(launch, world, tag):
    # CrewAI's own retries of a 429 take nine seconds, which the jobs spend side by side.
    server, names = launch(MAX_CONCURRENCY=50), [f"{tag}-{number}" for number in range(50)]
    for name in names:
        world.throttled[f"model:{name}:1"] = "2"
        body = {"crew_id": "one", "action_id": name, "input": {"a": script(name, pay=name)}}
        headers = {"Idempotency-Key": "k", "Prefer": "respond-async"}
        server.http.post("/jobs", json=body, headers=headers).raise_for_status()

    def first_retry(name):
        if waiting := [event for event in server.events(name) if event["event"] == "waiting"]:
            return waiting[0]["data"]["waiting_for"][0]
        return None

    for name in names:
        wait = wait_until(lambda name=name: first_retry(name))
        assert (wait["kind"], wait["error"]["type"]) == ("retry", "RateLimitError")
        timeline = server.http.get(f"/jobs/{name}/timeline").json()["timeline"]
        failed_at = next(entry["started_at"] for entry in timeline if entry["name"] == "failure")
        assert moment(wait["due_at"]) - moment(failed_at) >= timedelta(seconds=2)
    world.throttled.clear()
    assert {server.settled(name)["status"] for name in names} == {"completed"}
    assert {(world.count[f"model:{name}:0"], world.count[f"effect:{name}"]) for name in names} == {(1, 1)}
