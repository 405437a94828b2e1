"""Tokens, roles, approvals, pauses and the audit trail, on a running server."""

import json
import re
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import trustme
from click.testing import CliRunner

from crewledger.flows.service.access.rules import OWNED_BY_A_CREW
from crewledger.flows.service.jobs import Jobs
from crewledger.server.cli.commands.pauses import pause
from crewledger.server.http.routes import all_routes
from support.sidecar import Sidecar
from support.waiting import wait_until
from support.world import script

REGISTRY = "support.gated_crews:crews"
ROUTES = [route for route in all_routes() if route.roles != "public"]


@pytest.fixture(scope="module")
def server(world, new_store, tmp_path_factory):
    running = Sidecar(tmp_path_factory.mktemp("gated"), world.url, REGISTRY=REGISTRY, **new_store()).start()
    yield running
    running.kill()


@pytest.fixture
def holder(server, tag):
    """Makes a token, and gives the headers that carry it."""
    url = server.env.get("AIP_CREWAI_DATABASE_URL")
    jobs = Jobs.connect(url) if url else Jobs.open(server.folder / "state")

    def make(name, *roles, crews=()):
        token = jobs.tokens.create(f"{name}-{tag}", roles, crews)
        return {"Authorization": f"Bearer {token}", "Idempotency-Key": "k", "Prefer": "respond-async"}

    yield make
    jobs.close()


def cli(server, *arguments, code=0):
    command = [Path(sys.executable).with_name("crewledger"), *arguments]
    environment = {name: value for name, value in server.env.items() if name.endswith(("STATE_FILE", "DATABASE_URL"))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == code, done.stderr
    return done.stdout or done.stderr


def is_stored(server, text):
    if url := server.env.get("AIP_CREWAI_DATABASE_URL"):
        return text in subprocess.check_output(["pg_dump", url], text=True)
    # In another process, since closing a database's file here would drop this one's locks on it.
    return subprocess.run(["grep", "-rqF", text, server.folder / "state"]).returncode == 0


def awaited(server, action):
    wait_until(lambda: server.http.get(f"/jobs/{action}").json()["phase"] == "awaiting_approval")
    return server.http.get("/approvals", params={"action_id": action}).json()["approvals"][0]


def decide(server, approval, headers, verb="approve", **body):
    body = {"payload_hash": approval["payload_hash"], **body}
    return server.http.post(f"/approvals/{approval['approval_id']}/{verb}", json=body, headers=headers)


def trail(server, action):
    entries = server.http.get("/audit", params={"action_id": action}).json()["entries"]
    return [(entry["actor"], entry["action"]) for entry in reversed(entries)]


def test_every_route_refuses_no_token_and_each_role_that_it_does_not_name(server, holder):
    tokens = {role: holder(role, role) for role in ("caller", "operator", "approver")}
    for route in ROUTES:
        assert set(re.findall(r"\{(\w+)\}", route.path)) <= {*OWNED_BY_A_CREW, "name"}, route.path
        path = re.sub(r"\{\w+\}", "x", route.path)
        assert server.http.request(route.method, path, headers={"Authorization": "Bearer crl_x"}).status_code == 401
        for role in set(tokens) - set(route.roles):
            assert server.http.request(route.method, path, headers=tokens[role]).status_code == 403, (path, role)
    for path in ("/jobs/x/timeline", "/receipts", "/approvals", "/audit"):
        assert server.http.get(path, headers=tokens["caller"]).status_code == 403


def test_a_token_is_printed_once_stored_as_a_hash_and_revoked_at_once(server, tag):
    printed = cli(server, "token", "create", tag, "--role", "caller", "--role", "approver", "--crew", "two")
    [token] = printed.split()
    headers = {"Authorization": f"Bearer {token}"}
    who = {"name": tag, "roles": ["approver", "caller"], "crews": ["two"]}
    assert server.http.get("/whoami", headers=headers).json() == who
    assert not is_stored(server, token)
    assert tag in (listed := cli(server, "token", "list")) and token not in listed
    assert "already" in cli(server, "token", "create", tag, "--role", "caller", code=2)

    server.submit(f"{tag}-2", {"a": script(tag, pay=tag)}, "two")
    with server.http.stream(
        "GET", f"/jobs/{tag}-2/events", headers=headers | {"Accept": "text/event-stream"}
    ) as stream:
        cli(server, "token", "revoke", tag)
        assert server.http.get("/whoami", headers=headers).status_code == 401
        server.cancel(f"{tag}-2", "two")
        assert b"event: cancelled" not in stream.read()


def test_racing_approvers_spend_one_approval_once(server, holder, world, tag):
    starter = holder("starter", "caller", "approver")
    body = {"crew_id": "one", "action_id": tag, "input": {"a": script(tag, pay=tag)}}
    assert server.http.post("/jobs", json=body, headers=starter).status_code == 202
    approval = awaited(server, tag)
    approvers = [holder(f"approver{n}", "approver") for n in range(8)]
    assert approval["payload"] == {"name": tag}
    assert [decide(server, approval, headers).status_code for headers in ({}, starter)] == [403, 403]
    assert decide(server, approval, approvers[0], payload_hash="0" * 64).status_code == 409

    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda headers: decide(server, approval, headers).status_code, approvers))
    assert sorted(statuses) == [200] + [409] * 7
    assert (server.settled(tag)["status"], world.count[f"effect:{tag}"]) == ("completed", 1)
    spent = server.http.get(f"/approvals/{approval['approval_id']}").json()
    assert server.http.get(f"/receipts/{spent['receipt_id']}").json()["approval_id"] == approval["approval_id"]
    assert trail(server, tag) == [(f"starter-{tag}", "started"), (f"approver{statuses.index(200)}-{tag}", "approved")]


def test_a_token_for_one_crew_finds_nothing_of_another(server, holder, tag):
    server.submit(tag, {"a": script(tag, pay=f"{tag}-1,{tag}-2")})
    decide(server, first := awaited(server, tag), holder("approver", "approver"))
    second = wait_until(lambda: (found := awaited(server, tag)) != first and found)
    ids = second | {"receipt_id": server.http.get(f"/approvals/{first['approval_id']}").json()["receipt_id"]}
    stranger = holder("stranger", "caller", "operator", "approver", crews=["two"])

    for route in ROUTES:
        if "{" in route.path:
            assert (
                server.http.request(
                    route.method, route.path.format(**{"name": "x"} | ids), headers=stranger
                ).status_code
                == 404
            )
        elif route.method == "GET":
            assert not re.search(f'"{tag}["-]|"one"', server.http.get(route.path, headers=stranger).text), route.path
    assert server.http.post("/jobs", json={"crew_id": "one", "action_id": "x"}, headers=stranger).status_code == 404
    assert [
        server.http.post("/pause", json=body, headers=stranger).status_code for body in ({}, {"crew_id": "one"})
    ] == [403, 404]
    own = holder("own", "operator", crews=["one"])
    assert ids["receipt_id"] in server.http.get("/receipts", headers=own).text
    assert server.http.get(f"/approvals/{ids['approval_id']}", headers=own).json()["status"] == "pending"


def test_a_token_for_one_crew_reaches_no_other_through_a_job_of_its_own(server, holder, tag):
    server.run(tag, {"kept": "private"}, "keeps")
    inputs = {"id": server.settled(tag)["state_id"]}
    stranger = holder("stranger", "caller", crews=["keeps-too"])

    def start(headers, crew="keeps-too", **body):
        return server.http.post("/jobs", json={"crew_id": crew, "action_id": f"{tag}-2", **body}, headers=headers)

    assert start(stranger, input=inputs).status_code == 404
    assert start(stranger, operation="batch_run", input={"inputs": [inputs]}).status_code == 404
    assert start(stranger, operation="train", input={"n_iterations": 1, "artifact_name": "a.json"}).status_code == 403
    assert start(holder("own", "caller", crews=["keeps"]), "keeps", input=inputs).status_code == 202
    assert server.settled(f"{tag}-2")["output"]["raw"] == "private"


def test_an_archived_job_is_still_its_crew_s_to_erase(server, holder, tag):
    server.run(tag, {"a": script(tag)})
    server.http.delete(f"/jobs/{tag}", headers={"X-AIP-Archive-Confirmation": tag})
    tokens = [holder(crew, "operator", crews=[crew]) for crew in ("two", "one")]
    assert [server.http.post(f"/jobs/{tag}/erase", headers=token).status_code for token in tokens] == [404, 200]


def test_a_pause_of_a_crew_that_has_had_no_job_is_questioned(server, tag):
    done = CliRunner().invoke(pause, [tag], env=server.env)
    server.http.post("/unpause", json={})
    assert (done.exit_code, "check that the name is right" in done.stderr) == (0, True)


def test_a_batch_asks_for_each_item_and_a_replay_asks_again(server, holder, world, tag):
    starter, approver = holder("starter", "caller", "approver"), holder("approver", "approver")
    inputs = [{"a": script(f"{tag}-{n}", pay=f"{tag}-{n}")} for n in range(2)]
    server.submit(f"{tag}-batch", {"inputs": inputs}, operation="batch_run")
    for _ in inputs:
        assert decide(server, awaited(server, f"{tag}-batch"), approver).status_code == 200
    assert server.settled(f"{tag}-batch")["status"] == "completed"
    assert [world.count[f"effect:{tag}-{n}"] for n in range(2)] == [1, 1]

    server.http.post("/jobs", json={"crew_id": "one", "action_id": tag, "input": inputs[0]}, headers=starter)
    decide(server, awaited(server, tag), approver)
    server.settled(tag)
    [task_id] = {event["data"]["task_id"] for event in server.events(tag) if event["event"] == "task_started"}
    server.submit(f"{tag}-again", {"task_id": task_id}, operation="replay")
    assert decide(server, awaited(server, f"{tag}-again"), starter).status_code == 403


def test_expiry_ends_a_job_that_nobody_asks_about(server, world, tag):
    events = list(server.stream(tag, {"a": script(tag, pay=tag, tool="pay_soon")}))
    assert events[-1]["data"].items() >= {"phase": "rejected", "error_type": "ApprovalExpired"}.items()
    assert (server.http.post(f"/jobs/{tag}/resume").status_code, world.count[f"effect:{tag}"]) == (409, 0)


@pytest.mark.parametrize(("verb", "status", "paid"), [("approve", "completed", 1), ("reject", "failed", 0)])
def test_a_decision_from_the_command_line_reaches_the_server(server, world, tag, verb, status, paid):
    server.submit(tag, {"a": script(tag, pay=tag)})
    approval = awaited(server, tag)
    assert approval["approval_id"] in cli(server, "approvals", "--job", tag)
    assert "payload hash" in cli(server, verb, approval["approval_id"], "--payload-hash", "0", code=2)
    cli(server, verb, approval["approval_id"], approval["payload_hash"], "--approver", "vera")
    assert (server.settled(tag)["status"], world.count[f"effect:{tag}"]) == (status, paid)
    assert json.loads(cli(server, "audit", tag, "--json"))["entries"][0]["actor"] == "vera"


def test_secrets_stay_out_of_all_that_a_caller_or_a_log_shows(server, holder, tag):
    server.submit(tag, {"a": script(tag, pay="marker-in-argument", tool="pay_badly")}, "leaky")
    approval = awaited(server, tag)
    shown = [server.http.get(f"/jobs/{tag}").text]
    decide(server, approval, holder("approver", "approver"), note="marker-in-note")
    assert server.settled(tag)["status"] == "failed"
    shown += [
        server.http.get(path).text for path in (f"/jobs/{tag}", f"/jobs/{tag}/events", "/jobs", "/metrics", "/audit")
    ]
    shown.append((server.folder / "sidecar.log").read_text())
    assert [text for text in shown if "marker" in text] == []

    timeline = server.http.get(f"/jobs/{tag}/timeline").text
    assert all(f"marker-in-{place}" in timeline for place in ("argument", "tool", "step"))
    assert is_stored(server, "marker-in-argument") and not is_stored(server, "marker-provider")


def test_the_trail_names_who_steered_a_job(server, holder, tag):
    operator = holder("operator", "operator")
    server.submit(tag, {"a": script(tag, pay="x", tool="pay_badly")}, "leaky")
    decide(server, awaited(server, tag), holder("approver", "approver"))
    [effect] = server.settled(tag)["uncertain_effects"]
    server.http.post(f"/receipts/{effect['receipt_id']}/resolve", json={"outcome": "applied"}, headers=operator)
    server.http.post("/pause", json={"crew_id": "leaky"})
    server.http.post(f"/jobs/{tag}/resume", headers=operator)
    for _ in range(2):
        server.http.post(f"/jobs/{tag}/cancel", json={"crew_id": "leaky", "action_id": tag}, headers=operator)
    server.http.post("/unpause", json={"crew_id": "leaky"})
    server.http.delete(f"/jobs/{tag}", headers=operator | {"X-AIP-Archive-Confirmation": tag})
    steered = [(f"operator-{tag}", action) for action in ("resolved", "resumed", "cancelled", "archived")]
    assert trail(server, tag) == [("bearer-token", "started"), (f"approver-{tag}", "approved"), *steered]


@pytest.mark.slow
def test_a_wait_and_a_pause_hold_no_slot_and_outlive_a_kill_over_tls(world, tmp_path, tag):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.configure_trust(trust := ssl.create_default_context())
    server = Sidecar(tmp_path, world.url, REGISTRY=REGISTRY, MAX_CONCURRENCY=1, TLS_CERT_FILE=tmp_path / "server.pem")
    url = server.url.replace("http", "https")
    server.http = httpx.Client(base_url=url, headers=server.http.headers, verify=trust, timeout=60, trust_env=False)
    approver = {"Authorization": f"Bearer {cli(server, 'token', 'create', 'vera', '--role', 'approver').strip()}"}
    try:
        server.start().submit("waits", {"a": script(tag, pay=tag)})
        approval = awaited(server, "waits")
        assert "one" in cli(server, "pause", "one")
        server.submit("held", {"a": script(f"{tag}-held")})
        server.kill()
        server.start()
        assert decide(server, approval, approver).status_code == 200
        assert server.run("free", {"a": script(f"{tag}-free")}, "two").status_code == 200
        views = [server.http.get(f"/jobs/{action}").json() for action in ("waits", "held")]
        assert [(view["phase"], view["attempt"]) for view in views] == [("queued", 1), ("queued", 0)]
        cli(server, "unpause")
        assert [server.settled(action)["status"] for action in ("waits", "held")] == ["completed"] * 2
        assert (world.count[f"effect:{tag}"], world.count[f"model:{tag}:0"]) == (1, 1)
    finally:
        server.kill()
