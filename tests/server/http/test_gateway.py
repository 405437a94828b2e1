"""What the AIP gateway relies on."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.sidecar import parse_events
from support.world import script


def test_health(sidecar):
    health = sidecar.http.get("/health").json()
    assert health["status"] == "ready" and health["durable_journal"] is True
    assert {"one", "three"} <= set(health["crews"])
    assert {"run", "train", "status", "events", "cancel"} <= set(health["operations"])


@pytest.mark.parametrize("path", ["/health", "/jobs/x", "/jobs/x/events", "/runs/x"])
@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_token_is_required(sidecar, path, headers):
    response = httpx.get(sidecar.url + path, headers=headers, trust_env=False)
    assert response.status_code == 401 and response.headers["WWW-Authenticate"].startswith("Bearer")


@pytest.mark.parametrize("root", ["/jobs", "/runs"])
def test_blocking_run_returns_the_crew_output(sidecar, world, tag, root):
    output = sidecar.run(tag, {"a": script(tag, pay=tag)}, route=root).raise_for_status().json()
    assert [output["raw"]] == world.answers[tag] == [output["tasks_output"][0]["raw"]]
    assert output["token_usage"]["total_tokens"] == 30
    view = sidecar.http.get(f"{root}/{tag}").json()
    assert (view["action_id"], view["crew_id"], view["operation"]) == (tag, "one", "run")
    assert (view["status"], view["output"], view["event_count"]) == ("completed", output, len(sidecar.events(tag)))


def test_stream_carries_the_text_and_can_be_read_again(sidecar, world, tag):
    events = list(sidecar.stream(tag, {"a": script(tag, words=40)}))
    assert "started" in [e["event"] for e in events] and events[-1]["event"] == "completed"
    text = "".join(e["data"]["content"] for e in events if e["event"] == "chunk")
    assert [text] == world.answers[tag] == [events[-1]["data"]["raw"]]
    assert list(sidecar.stream(tag, {"a": script(tag, words=40)})) == events == sidecar.events(tag)
    page = sidecar.http.get(f"/jobs/{tag}/events?cursor=1").json()
    assert (page["cursor"], page["next_cursor"], page["events"]) == (1, len(events), events[1:])
    with sidecar.http.stream("GET", f"/jobs/{tag}/events?cursor=1", headers={"Accept": "text/event-stream"}) as again:
        assert list(parse_events(again, cursor=1)) == events[1:]
    assert sidecar.http.get(f"/jobs/{tag}/events?cursor={len(events) + 1}").status_code == 416


def test_simultaneous_duplicates_run_once(sidecar, world, tag):
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda _: sidecar.run(tag, {"a": script(tag, pay=tag)}), range(12)))
    assert {r.raise_for_status().json()["raw"] for r in replies} == set(world.answers[tag])
    assert world.count[f"effect:{tag}"] == world.count[f"model:{tag}:0"] == 1


def test_an_id_is_bound_to_its_request(sidecar, tag):
    first = {"a": script(tag), "z": 1}
    sidecar.run(tag, first).raise_for_status()
    assert sidecar.run(tag, {"z": 1, "a": script(tag)}).status_code == 200
    assert sidecar.run(tag, {**first, "z": 2}).status_code == 409
    assert sidecar.run(tag, first, key="other").status_code == 409
    assert sidecar.run(tag, first, timeout_ms=5000).status_code == 409


@pytest.mark.parametrize(
    ("status", "request_"),
    [
        (404, {"input": {}, "crew": "absent"}),
        (428, {"input": {}, "key": ""}),
        (403, {"input": {}, "operation": "status"}),
        (413, {"input": {"a": "x" * 1_048_600}}),
        (400, {"input": {"inputs": [{}]}, "operation": "batch_run", "route": "/runs"}),
        (422, {"input": {}, "surplus": 1}),
        (422, {"input": []}),
        (422, {"input": {}, "timeout_ms": 0}),
        (422, {"input": {"inputs": []}, "operation": "batch_run"}),
        (422, {"input": {"n_iterations": 1, "artifact_name": "../up"}, "operation": "train"}),
        (422, {"input": {"n_iterations": True, "artifact_name": "a"}, "operation": "train"}),
        (422, {"input": {"n_iterations": 101, "eval_llm": "m"}, "operation": "test"}),
        (422, {"input": {"n_iterations": 1, "eval_llm": "a\nb"}, "operation": "test"}),
        (422, {"input": {"query": ["q"], "score_threshold": 2}, "operation": "knowledge_query"}),
        (422, {"input": {"command_type": "everything"}, "operation": "memory_reset"}),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_job(sidecar, tag, status, request_):
    response = sidecar.run(tag, **request_)
    assert response.status_code == status and response.json()["detail"]
    assert sidecar.http.get(f"/jobs/{tag}").status_code == 404


def test_unknown_ids(sidecar, tag):
    assert sidecar.http.get(f"/jobs/{tag}/events").status_code == 404
    assert sidecar.cancel(tag).status_code == 404
    assert sidecar.http.get(f"/runs/{tag}").status_code == 404


def test_cancel_then_archive(sidecar, world, tag):
    world.hold(f"model:{tag}:0")
    sidecar.submit(tag, {"a": script(tag, pay=tag)})
    world.reached(f"model:{tag}:0")
    confirmed = {"X-AIP-Archive-Confirmation": tag}
    assert sidecar.http.delete(f"/jobs/{tag}", headers=confirmed).status_code == 409
    assert sidecar.cancel(tag, crew="three").status_code == 404
    assert [sidecar.cancel(tag).json()["status"] for _ in range(2)] == ["cancelled"] * 2
    world.release(f"model:{tag}:0")
    assert sidecar.events(tag)[-1]["event"] == "cancelled"
    assert sidecar.run(tag, {"a": script(tag, pay=tag)}).status_code == 409
    assert sidecar.http.delete(f"/jobs/{tag}").status_code == 428
    assert sidecar.http.delete(f"/jobs/{tag}", headers=confirmed).json()["archived"] is True
    assert sidecar.http.get(f"/jobs/{tag}").status_code == 404
    assert world.count[f"effect:{tag}"] == 0


def test_timeout_fails_the_job(sidecar, tag):
    last = list(sidecar.stream(tag, {"a": script(tag, wait=3)}, timeout_ms=500))[-1]
    assert (last["event"], last["data"]["error_type"]) == ("failed", "TimeoutError")
    assert isinstance(last["data"]["uncertain_outcome"], bool)


def test_a_failed_crew_is_a_502(sidecar, tag):
    assert sidecar.run(tag, {"not_a": "the template needs a"}).status_code == 502
    assert sidecar.settled(tag)["status"] == "failed"
