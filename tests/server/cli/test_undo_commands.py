"""Undoing, rejecting, resolving and forking on the command line, with no server."""

from functools import partial

import pytest

from support.commands import crewledger

APP = """
from crewai.flow.flow import Flow, start
from crewledger.flows import Rejected, effect

def release(result):
    with open("released", "a") as log:
        log.write(result)

@effect(compensate=release)
def reserve() -> str:
    return "hold"

@effect(approval=True)
def ship(): ...

@effect
def wire() -> str:
    raise TimeoutError

class Order(Flow):
    @start()
    def work(self):
        reserve()
        try:
            return ship()
        except Rejected as rejection:
            return f"{rejection.note} {wire()!r}"

registry = {"order": Order}
"""
CODE = ("--registry", "app:registry")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    run = partial(crewledger, tmp_path)
    assert run("start", "order", "--action-id", "j", *CODE, "--json").json["phase"] == "awaiting_approval"
    return run


@pytest.mark.slow
@pytest.mark.parametrize("has_code", [True, False])
def test_a_cancel_undoes_the_job_or_says_how_to(run, tmp_path, has_code):
    if has_code:
        assert run("cancel", "j", *CODE, "--json").json["status"] == "cancelled"
    else:
        cancelled = run("cancel", "j")
        assert cancelled.code == 0 and "compensating" in cancelled.out and "crewledger undo j" in cancelled.out
    undone = run("undo", "j", *CODE)
    assert (undone.code, (tmp_path / "released").read_text()) == (0, "hold") and "undone" in undone.out


@pytest.mark.slow
def test_a_rejection_goes_on_and_a_result_is_text_unless_json_is_chosen(run):
    [approval] = run("approvals", "--json").json["approvals"]
    assert run("reject", approval["approval_id"], "--continue", "--note", "no", "--json").json["continued"]
    [effect] = run("resume", "j", *CODE, "--json").json["uncertain_effects"]
    resolve = partial(run, "resolve", effect["receipt_id"], "applied")
    assert "not of type 'string'" in resolve("--result-json", "12.50").err
    assert resolve("--result", "448812", "--json").json["result"] == "448812"
    assert resolve("--result", "12.50", "--correct").code == 0
    assert run("resume", "j", *CODE, "--json").json["output"]["raw"] == "no '12.50'"
    [row, *_] = [row["id"] for row in run("inspect", "j", "--json").json["timeline"] if row["name"] == "wire"]
    preview = run("fork", "j", "--from-row", row, "--preview").out
    assert "effect wire" in preview and "reserve" not in preview
