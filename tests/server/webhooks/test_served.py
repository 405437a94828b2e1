"""Webhooks, the event feed and CrewAI AMP's API, on one running server."""

import importlib
import json
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from httpx_sse import connect_sse
from pydantic import Field

from crewledger.flows import Client
from crewledger.flows.service.jobs import Jobs
from crewledger.server.cli.commands import webhooks
from support.receiver import SECRET, Receiver
from support.sidecar import TOKEN, Sidecar
from support.waiting import wait_until
from support.world import script


@pytest.fixture(scope="module")
def hooks():
    with closing(Receiver()) as running:
        yield running


@pytest.fixture(scope="module")
def server(world, new_store, hooks, tmp_path_factory):
    settings = {"WEBHOOK_URL": f"{hooks.url}/all", "WEBHOOK_SECRET": SECRET, "WEBHOOK_ALLOWED_HOSTS": hooks.host}
    folder = tmp_path_factory.mktemp("webhooks")
    running = Sidecar(folder, world.url, REGISTRY="support.amp_crews:crews", **settings, **new_store()).start()
    yield running
    running.kill()


@pytest.fixture
def client(server):
    with Client(server.url, TOKEN) as opened:
        yield opened


@pytest.fixture
def token(server, tag):
    def make(*roles, crews=()):
        url = server.env.get("AIP_CREWAI_DATABASE_URL")
        with closing(Jobs.connect(url) if url else Jobs.open(server.folder / "state")) as jobs:
            return {"Authorization": f"Bearer {jobs.tokens.create(tag, roles, crews)}"}

    return make


def kickoff(server, crew, inputs, headers=None, **more):
    return server.http.post(f"/crews/{crew}/kickoff", json={"inputs": inputs, **more}, headers=headers)


def status(server, crew, kickoff_id):
    return server.http.get(f"/crews/{crew}/status/{kickoff_id}").json()


def resume(server, crew, kickoff_id, task_id, feedback, approve, **more):
    body = {"execution_id": kickoff_id, "task_id": task_id, "human_feedback": feedback, "is_approve": approve}
    return server.http.post(f"/crews/{crew}/resume", json=body | more)


def refusal(response):
    assert {"error", "message"} <= set(response.json()) <= {"error", "message", "details"}
    return response.status_code


def test_a_page_a_stream_and_the_webhooks_tell_the_same(server, client, hooks, tag):
    cursor = server.http.get("/events?cursor=&limit=1000").json()["next_cursor"]
    with connect_sse(server.http, "GET", "/events", params={"cursor": cursor}) as source:
        stream = (event for event in source.iter_sse() if tag in event.data)
        server.submit(tag, {}, "question", callback_url=f"{hooks.url}/{tag}?key=s3cret")
        [question] = (waiting := next(stream)).json()["data"]["waiting_for"]
        server.http.post(f"/jobs/{tag}/feedback", json={"request_id": question["request_id"], "feedback": "red"})
        completed = next(stream)
    assert (waiting.event, completed.event) == ("job.waiting", "job.completed")
    view = server.settled(tag)
    assert completed.json()["data"] == view and view["output"]["raw"] == "You said red"

    page = server.http.get("/events", params={"cursor": cursor}).json()
    assert [event for event in page["events"] if event["data"]["action_id"] == tag] == [
        waiting.json(),
        completed.json(),
    ]
    assert client.feed(cursor=int(waiting.id) - 1, limit=1).events[0].model_dump(mode="json") == waiting.json()
    bodies = [{name: event.json()[name] for name in ("type", "timestamp", "data")} for event in (waiting, completed)]
    assert [each.body for each in hooks.wait(f"/{tag}", 2)] == bodies
    wait_until(lambda: [each.body for each in hooks.got["/all"] if each.body["data"]["action_id"] == tag] == bodies)
    with connect_sse(server.http, "GET", "/events", headers={"Last-Event-ID": str(int(completed.id) - 1)}) as again:
        assert next(again.iter_sse()).id == completed.id

    for path in (f"/flows/{view['state_id']}", f"/jobs/{tag}/inspection", "/audit", "/events"):
        assert "s3cret" not in server.http.get(path).raise_for_status().text
    assert [server.http.get(f"/events?cursor={bad}").status_code for bad in (10**30, -1, "x")] == [416, 422, 422]


def test_an_unlisted_or_odd_address_starts_nothing(server, hooks, receiver, tag):
    for url, code in ((receiver.url, 403), (f"http://{hooks.host}@{receiver.host}/", 422)):
        assert server.run(tag, {}, "question", callback_url=url).status_code == code
    for more in ({"stepWebhookUrl": receiver.url}, {"humanInputWebhook": {"url": receiver.url}}):
        assert refusal(kickoff(server, "question", {}, **more)) == 403
    assert server.http.get(f"/jobs/{tag}").status_code == 404 and not receiver.got


def test_a_refused_webhook_is_sent_again_and_goes_with_its_job(server, client, hooks, tag):
    hooks.answers[path := f"/s3cret-{tag}"] = [410] * 3
    server.run(tag, {"a": script(tag)}, callback_url=hooks.url + path).raise_for_status()

    def failed():
        return client.deliveries(tag, status="failed").deliveries

    def command(*arguments):
        done = CliRunner().invoke(getattr(webhooks, arguments[0]), arguments[1:], env=server.env)
        assert done.exit_code == 0, done.output
        return done.output

    [delivery] = wait_until(failed)
    assert 'crewledger_undelivered_webhooks{status="failed"} 1.0' in server.http.get("/metrics").text
    assert client.resend(delivery.delivery_id) == 1
    wait_until(failed)
    assert delivery.delivery_id in command("deliveries", tag, "--status", "failed")
    assert json.loads(command("resend", "--job", tag, "--json", "--url", server.url)) == {"resent": 1}
    assert [each.id for each in hooks.wait(path, 3)] == [delivery.delivery_id] * 3
    wait_until(failed)
    client.erase(tag)
    assert not failed() and not server.stores(path) and path not in (server.folder / "sidecar.log").read_text()


@pytest.mark.slow
def test_a_crew_s_inputs_are_its_placeholders_and_a_flow_s_its_state(server):
    def inputs(crew):
        return server.http.get(f"/crews/{crew}/inputs")

    assert inputs("three").json() == {"inputs": ["a", "b", "c"], "required": ["a", "b", "c"]}
    assert inputs("defaults").json() == {"inputs": ["a", "tone"], "required": []}
    assert inputs("rounds").json() == {"inputs": ["tag", "answers"], "required": []}
    assert (refusal(inputs("absent")), refusal(inputs("broken"))) == (404, 503)
    assert "secret of the factory" not in (server.folder / "sidecar.log").read_text()


def test_a_kickoff_reports_its_progress_its_result_and_each_webhook_in_order(server, hooks, world, tag):
    world.hold(f"model:{tag}-b:0")
    inputs = {"a": script(f"{tag}-a", pay="an-argument"), "b": script(f"{tag}-b"), "c": script(f"{tag}-c")}
    urls = dict.fromkeys(("taskWebhookUrl", "stepWebhookUrl", "crewWebhookUrl"), f"{hooks.url}/{tag}")
    unused = {"trainingFilename": "", "humanInputWebhook": {}}
    kickoff_id = kickoff(server, "three", inputs, meta={"n": 1}, **unused, **urls).json()["kickoff_id"]
    assert str(uuid.UUID(kickoff_id)) == kickoff_id
    running = wait_until(lambda: (now := status(server, "three", kickoff_id))["current_task"] == "task 2" and now)
    assert (running["status"], running["state"]) == ("running", "RUNNING")
    assert running["progress"] == {"completed_tasks": 1, "total_tasks": 3}
    world.release(f"model:{tag}-b:0")

    tool, *steps_and_tasks, crew = (each.body for each in hooks.wait(f"/{tag}", 8))
    steps, tasks = steps_and_tasks[::2], steps_and_tasks[1::2]
    answers, ours = [world.answers[f"{tag}-{name}"][0] for name in "abc"], {"kickoff_id": kickoff_id, "meta": {"n": 1}}
    assert tool == {"prompt": "", "thought": "", "tool": "pay", "tool_input": "", "result": "", **ours}
    assert steps == [tool | {"tool": "", "result": answer} for answer in answers]
    assert [(task["description"], task["output"]) for task in tasks] == list(zip(inputs.values(), answers, strict=True))
    assert set(tasks[0]) > {"name", "expected_output", "summary", "agent", "output_json", *ours}
    assert crew == {
        "result": answers[-1],
        "result_json": None,
        "token_usage": server.settled(kickoff_id)["usage"],
        **ours,
    }

    done = status(server, "three", kickoff_id)
    assert set(done) == {"status", "state", "result", "execution_time"}
    assert (done["status"], done["state"], done["result"]["output"]) == ("completed", "SUCCESS", answers[-1])
    assert [(task["task_id"], task["output"], task["agent"]) for task in done["result"]["tasks"]] == [
        (task["task_id"], task["output"], "Clerk") for task in tasks
    ]


def test_a_crew_inside_a_tool_is_not_reported(server, hooks, world, tag):
    inputs = {"a": script(tag, tool="consult", pay=f"{tag}-inner")}
    kickoff_id = kickoff(server, "consulting", inputs, taskWebhookUrl=f"{hooks.url}/{tag}").json()["kickoff_id"]
    [task] = hooks.wait(f"/{tag}")
    server.settled(kickoff_id)
    assert world.answers[f"{tag}-inner"] and task.body["description"] == inputs["a"]
    assert [each["output"] for each in status(server, "consulting", kickoff_id)["result"]["tasks"]] == world.answers[
        tag
    ]


def test_disapproval_has_the_task_done_again_and_approval_accepts_it(server, client, hooks, world, tag):
    human = {"url": f"{hooks.url}/{tag}", "authentication": {"strategy": "bearer", "token": f"token-{tag}"}}
    kickoff_id = kickoff(server, "reviewed", {"a": script(tag)}, humanInputWebhook=human).json()["kickoff_id"]
    [first] = hooks.wait(f"/{tag}")
    assert (first.body["execution_id"], first.body["task_output"]) == (kickoff_id, world.answers[tag][0])
    assert first.headers["Authorization"] == f"Bearer token-{tag}"
    assert status(server, "reviewed", kickoff_id)["waiting_for"][0]["task_id"] == first.body["task_id"]
    assert refusal(resume(server, "reviewed", kickoff_id, "another", "", True)) == 404

    # Passed on as it is, this empty feedback would accept the answer.
    assert resume(server, "reviewed", kickoff_id, first.body["task_id"], "", False).json()["status"] == "retrying"
    second = hooks.wait(f"/{tag}", 2)[1].body["task_output"]
    assert second != first.body["task_output"]
    # And this praise would ask for a third.
    praise, url = f"Good, {tag}!", f"{hooks.url}/{tag}-end"
    approved = resume(server, "reviewed", kickoff_id, "draft", praise, True, crewWebhookUrl=url)
    [end] = hooks.wait(f"/{tag}-end")
    assert (approved.json()["status"], end.body["result"], "Authorization" in end.headers) == ("resumed", second, False)
    assert refusal(resume(server, "reviewed", kickoff_id, "draft", "", True)) == 400
    assert "changed_webhooks" in server.http.get("/audit", params={"action_id": kickoff_id}).text
    assert [row.result for row in client.inspect(kickoff_id).timeline if row.name == "comment"] == [praise]
    server.http.post(f"/jobs/{kickoff_id}/erase").raise_for_status()
    assert not server.stores(f"token-{tag}") and not server.stores(praise)
    assert refusal(server.http.get(f"/crews/reviewed/status/{kickoff_id}")) == 404


@pytest.mark.slow
def test_a_resume_answers_a_flow_s_question_and_approves_no_effect(server, hooks, world, tag):
    human = {"url": f"{hooks.url}/{tag}", "authentication": {"strategy": "basic", "username": "a", "password": "b"}}
    asks = kickoff(server, "question", {}, humanInputWebhook=human).json()["kickoff_id"]
    [(_, question, headers, *_)] = hooks.wait(f"/{tag}")
    assert (question["message"], headers["Authorization"]) == ("Which colour?", "Basic YTpi")
    assert refusal(resume(server, "question", asks, question["task_id"], " ", False)) == 400
    resume(server, "question", asks, question["task_id"], "red", True).raise_for_status()
    assert server.settled(asks)["output"]["raw"] == "You said red"

    gated = kickoff(server, "transfer", {"order": tag, "cents": 9000}).json()["kickoff_id"]
    [approval] = wait_until(lambda: status(server, "transfer", gated)["waiting_for"])
    assert refusal(resume(server, "transfer", gated, approval["request_id"], "yes", True)) == 400
    server.cancel(gated, "transfer").raise_for_status()
    ended = status(server, "transfer", gated)
    assert (ended["status"], ended["state"], world.count[f"effect:{tag}"]) == ("error", "FAILED", 0)


def test_a_bad_kickoff_is_refused_in_amp_s_shapes(server):
    missing = kickoff(server, "three", {"b": "x"})
    assert (refusal(missing), missing.json()["details"]) == (422, {"missing_inputs": ["a", "c"]})
    for body in ("{", "[]", "{}", '{"inputs": []}', '{"inputs": {}, "webhooks": {"url": "x"}}'):
        assert refusal(server.http.post("/crews/question/kickoff", content=body)) == 400
    assert refusal(kickoff(server, "question", {}, crewWebhookUrl="no address")) == 400
    assert refusal(kickoff(server, "question", {}, meta={"a": "x" * 70_000})) == 413
    assert refusal(kickoff(server, "question", {}, {"Authorization": "Bearer wrong"})) == 401
    assert refusal(kickoff(server, "absent", {})) == 404


def test_a_kickoff_is_its_crew_s_and_its_key_s_and_is_audited(server, token, tag):
    headers = token("caller", crews=["question"]) | {"Idempotency-Key": tag}
    [kickoff_id] = {kickoff(server, "question", {}, headers).json()["kickoff_id"] for _ in range(2)}
    assert refusal(kickoff(server, "question", {}, headers, meta={"other": 1})) == 409
    assert refusal(kickoff(server, "three", {}, headers)) == 404
    assert refusal(server.http.get(f"/crews/three/status/{kickoff_id}")) == 404
    assert refusal(resume(server, "three", kickoff_id, "choose", "red", True)) == 404
    entries = server.http.get("/audit", params={"action_id": kickoff_id}).json()["entries"]
    assert [(entry["actor"], entry["action"]) for entry in entries] == [(tag, "started")]


@pytest.mark.releases
def test_crewai_s_own_client_gets_a_result_and_a_failure(server, world, tag, monkeypatch):
    # Its file alone, because the package imports every tool and their dependencies.
    files = list((Path(__file__).parents[3] / ".venv/crewai-tools").rglob("invoke_crewai_automation_tool.py"))
    assert files, "run `make .venv/crewai-tools` first"
    monkeypatch.syspath_prepend(files[0].parent)
    monkeypatch.setenv("no_proxy", "*")
    client = importlib.import_module(files[0].stem).InvokeCrewAIAutomationTool

    def invoke(crew):
        tool = client(f"{server.url}/crews/{crew}", TOKEN, crew, "Works", crew_inputs={"a": Field(description="Task")})
        return tool.run(a=script(tag))

    result = invoke("one")
    assert world.answers[tag][0] in result and not result.startswith("Error")
    assert invoke("broken").startswith("Error: Crew task failed")
