"""The operator's commands with `--url`, and shell completion."""

import json

import pytest
from click.testing import CliRunner

from crewledger.server.cli import crewledger
from support.sidecar import TOKEN, free_port
from support.waiting import wait_until
from support.world import script

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(operated, tmp_path):
    """Runs a command that has no state directory to fall back on."""

    def run(*arguments, code=0):
        answer = operated.cli(*arguments, "--json", "--url", operated.url, "--state-file", tmp_path / "none", code=code)
        return answer if code == 2 else json.loads(answer)

    return run


def waiting(server, action):
    return wait_until(lambda: server.http.get(f"/jobs/{action}").json()["waiting_for"])[0]


def test_a_server_answers_as_the_directory_does(operated, remote, tag):
    operated.run(tag, {"order": f"{tag}/a.b"}, "transfer").raise_for_status()
    for arguments in (
        ["inspect", operated.settled(tag)["state_id"]],
        ["list", "--status", "completed", "--limit", "1"],
        ["receipts", f"transfer:{tag}/a.b"],
    ):
        assert remote(*arguments) == json.loads(operated.cli(*arguments, "--json"))


def test_resolve_resume_and_fork(operated, remote, world, tag):
    operated.run(tag, {"a": script(tag, pay=tag, tool="pay_then_time_out", fail=1)})
    [effect] = operated.settled(tag)["uncertain_effects"]
    assert remote("resolve", effect["receipt_id"], "applied", "--result", "paid")["result"] == "paid"
    assert remote("resume", tag)["status"] == "completed"
    fork = remote("fork", tag, "--action-id", f"{tag}-fork")
    assert (fork["status"], fork["forked_from"], world.count[f"effect:{tag}"]) == ("completed", tag, 1)


def test_decisions_are_made_as_the_token(operated, remote, world, tag):
    token = operated.cli("token", "create", tag, "--role", "approver").strip()
    operated.submit(tag, {"order": tag, "cents": 9000}, "transfer")
    approval_id = waiting(operated, tag)["approval_id"]
    assert "approver role" in remote("approve", approval_id, code=2)
    assert remote("approve", approval_id, "--token", token)["approver"] == tag
    assert operated.settled(tag)["status"] == "completed" and world.count[f"effect:{tag}"] == 1


def test_feedback_pause_and_cancel(operated, remote, tag):
    operated.submit(tag, {}, "question")
    waiting(operated, tag)
    assert [pause["crew_id"] for pause in remote("pause", "question")["pauses"]] == ["question"]
    assert remote("feedback", tag, "blue")["phase"] == "queued"
    assert remote("cancel", tag, "--reason", "enough")["cancel_reason"] == "enough"
    assert remote("unpause")["pauses"] == []


def test_cancel_on_the_directory_stops_a_servers_job(operated, world, tag):
    world.hold(f"model:{tag}:0")
    operated.submit(tag, {"a": script(tag, pay=tag)})
    world.reached(f"model:{tag}:0")
    assert json.loads(operated.cli("cancel", tag, "--json"))["status"] == "cancelled"
    world.release(f"model:{tag}:0")


def test_prune_goes_by_the_servers_period_unless_one_is_typed(operated, remote, tag, monkeypatch):
    operated.run(tag, {"order": tag}, "transfer").raise_for_status()
    monkeypatch.setattr(operated, "env", operated.env | {"AIP_CREWAI_RETENTION_DAYS": "1e-9"})
    assert remote("prune") == {"pruned": 0}
    assert remote("prune", "--retention-days", "1e-9")["pruned"] > 0
    assert operated.settled(tag)["content_removed"] == "pruned"
    entries = operated.http.get("/audit").json()["entries"]
    assert [entry["actor"] for entry in entries if entry["action"] == "pruned"] == ["bearer-token"]


def test_refusals_are_one_line(operated, remote):
    assert remote("inspect", "nobody", code=2) == "crewledger: no job has the id 'nobody'\n"
    assert "bearer token" in remote("list", "--token", "wrong", code=2)
    assert "no answer from" in operated.cli("list", "--url", f"http://127.0.0.1:{free_port()}", code=2)
    assert "only with --url" in operated.cli("list", "--token", "any", code=2)


def test_plain_http_to_another_machine_must_be_allowed(operated, monkeypatch):
    monkeypatch.setattr("crewledger.flows.api.connection.is_loopback", lambda _: False)
    listing = ["list", "--url", operated.url, "--token", TOKEN]
    assert "--allow-http or AIP_CREWAI_ALLOW_HTTP=1" in str(CliRunner().invoke(crewledger, listing).exception)
    assert CliRunner().invoke(crewledger, ["--allow-http", *listing]).exit_code == 0
    assert CliRunner().invoke(crewledger, listing, env={"AIP_CREWAI_ALLOW_HTTP": "1"}).exit_code == 0


def test_wait_says_what_the_children_wait_for(operated, tag):
    assert operated.cli("submit", "survey", "--action-id", tag, "--wait").count("crewledger feedback ") == 2
    operated.cli("cancel", tag)


def test_submit_wait_and_events(operated, remote, tag):
    job = remote("submit", "transfer", "--order", tag, "--action-id", tag, "--tag", f"run={tag}", "--priority", "2")
    assert (job["status"], job["tags"], job["priority"]) == ("running", {"run": tag}, 2)
    assert remote("wait", tag)["status"] == "completed"
    lines = operated.cli("events", tag, "--json", "--url", operated.url).splitlines()
    assert [json.loads(line)["data"] for line in lines] == [event["data"] for event in operated.events(tag)]
    assert [found["action_id"] for found in remote("list", "--tag", f"run={tag}", "--since", "1h")["jobs"]] == [tag]
    assert [found["action_id"] for found in remote("receipts", "--tag", f"run={tag}")["receipts"]] == [tag]
    assert remote("input", tag) == {"order": tag}


def test_a_job_submitted_to_the_directory_is_run_by_its_server(operated, tag):
    flags = ("--order", tag, "--action-id", tag)
    operated.cli("submit", "not-served", *flags)
    assert "is still" in operated.cli("wait", tag, "--timeout", "0", code=5)
    operated.cli("cancel", tag)
    assert f"{tag}-now" in operated.cli("submit", "transfer", "--order", tag, "--action-id", f"{tag}-now", "--wait")
    assert operated.settled(f"{tag}-now")["status"] == "completed"


def test_the_shell_completes_job_ids_that_need_no_quoting(operated, tag, monkeypatch):
    for action in (tag, f"{tag} $(x)"):
        operated.run(action, {"order": tag}, "transfer").raise_for_status()
    assert "_CREWLEDGER_COMPLETE=zsh_complete" in operated.cli("completion", "zsh")
    asking = {"_CREWLEDGER_COMPLETE": "bash_complete", "COMP_WORDS": f"crewledger resume {tag[:-1]}", "COMP_CWORD": "2"}
    monkeypatch.setattr(operated, "env", operated.env | asking)
    assert operated.cli() == f"plain,{tag}\n"


def test_resume_and_fork_return_while_a_pause_holds_the_job(operated, remote, tag):
    operated.run(tag, {"order": tag}, "transfer").raise_for_status()
    remote("pause", "transfer")
    try:
        assert remote("fork", tag, "--action-id", f"{tag}-fork")["phase"] == "queued"
        assert remote("resume", f"{tag}-fork")["phase"] == "queued"
    finally:
        remote("unpause")
    assert operated.settled(f"{tag}-fork")["status"] == "completed"
