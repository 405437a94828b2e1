"""The first release leaves a job in every phase. Today's code opens that store and finishes each one."""

import re
from collections import Counter
from contextlib import closing

import pytest

from crewledger.flows import Conflict, Runtime
from support.lab import story
from support.released_jobs import CASES, INPUTS, REGISTRY, open_jobs, world

SUPPORT = ["model plan", "look up", "model decide", "refund A-1", "model sum up", "callback", "model tell"]
CHECKOUT = ["fill", "choose", "coupon refused", "charge 123.0", "notify", "notified", "close"]
#: For each crew, the result of an undisturbed run and all that such a run does.
UNDISTURBED = {
    "support": ("Dear customer", SUPPORT),
    "gated": ("Dear customer", SUPPORT),
    "shop": ("total 100, total 120, total 123", ["model 100", "add 100", "model 20", "add 20", "model 3", "add 3"]),
    "checkout": ("charged 123.0 ['expired', 'gift'] 02 Jan", CHECKOUT),
    "nested": ("Dear customer / Cher client", [*SUPPORT, "model translate"]),
    "parallel": ("charged 3 after ['charged 1', 'charged 2']", ["charge 1", "charge 2", "charge 3"]),
    "shipping": ("shipped a", ["fill", "ship 1"]),
    "reviewed": ("short draft", ["model draft", "model draft"]),
    "greeting": ("charged 5 for Ada", ["charge 5"]),
    "publishing": ("published a post", ["draft", "publish"]),
    "payout": ("transfer 4411", ["wire 900"]),
    "report": ("uploaded, charged 7", ["charge 7", "upload"]),
    "deposit": ("deposited 500, charged 4", ["deposit 500", "charge 4"]),
    "dated": ("charged 6, charged 8", ["model amount", "charge 6", "charge 8"]),
    "rows": ("rows [0, 1, 12] xy False", ["load", "edit", "charge 9"]),
    "pipeline": ("sent", ["model judge", "model draft", "model redraft", "model letter"]),
    "billing": ("billed 9", ["bill"]),
}


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.cluster)])
def jobs(request, release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else ""
    release.run("import sys, support.released_jobs as r; r.write_store(*sys.argv[1:])", folder, url, cwd=folder)
    world.folder = folder
    with closing(open_jobs(folder, url)) as opened:
        yield opened


@pytest.fixture
def runtime(jobs, name):
    world.job = name
    runtime = Runtime(REGISTRY, jobs)
    assert runtime.inspect(name).phase == CASES[name].phase
    assert {record.format for record in jobs.records(jobs.states.get(name))} <= {1}
    job = jobs.states.get(name)
    migrated = jobs.database.read("SELECT key, kind, due_at FROM waits WHERE state_id = ?", [job.id])
    assert {(row["key"], row["kind"], row["due_at"]) for row in migrated} == {
        (wait.key, wait.kind, wait.due_at) for wait in job.waiting_for
    }
    yield runtime
    assert stored_module_paths(jobs) == set()


def cases(*names):
    return pytest.mark.parametrize("name", names)


def assert_undisturbed(runtime, name, job, again=()):
    raw, facts = UNDISTURBED[CASES[name].crew]
    assert job.status == "completed", story(runtime.inspect(job.action_id))
    assert job.output["raw"] == raw
    happened = world.facts()
    keys = [happened.pop(fact) for fact in list(happened) if fact.startswith("key ")]
    assert len(keys) <= 1, "every try of an idempotent effect has the same key"
    assert happened == Counter([*facts, *again])
    assert job.uncertain_effects == []


def stored_module_paths(jobs):
    """A traceback is text for people, and nothing is looked up by it."""
    tables = {jobs.database: ("journal", "flow_states", "events"), jobs.ledger.database: ("receipts", "approvals")}
    rows = [row for database in tables for table in tables[database] for row in database.read(f"SELECT * FROM {table}")]
    text = "\n".join(str(value) for row in rows for value in dict(row).values())
    text = re.sub(r'"traceback":"(\\.|[^"\\])*"', "", text)
    return set(re.findall(r"crewledger[./](?:flows|receipts|server)[\w./]*", text))


@cases(
    *("queued", "approved", "in-first-model-call", "in-read", "in-model-call-after-tool", "in-second-task"),
    *("tool-fields", "before-reconciled-effect", "after-reconciled-effect"),
    *("in-nested-crew", "in-nested-agent", "after-parallel-effects"),
    *("unstorable-arguments", "time-in-prompt", "shared-rows", "in-guardrail-retry", "after-guardrail"),
)
def test_a_job_that_can_repeat_nothing_goes_on_by_itself(runtime, jobs, name):
    assert_undisturbed(runtime, name, runtime.recover(name))
    assert 2 in {record.format for record in jobs.records(jobs.states.get(name))}


@cases("in-idempotent-effect")
def test_an_idempotent_effect_is_made_again_with_its_key(runtime, name):
    assert_undisturbed(runtime, name, runtime.recover(name), again=["notify"])


@cases("in-plain-step", "in-callback", "step-under-review")
def test_plain_code_that_was_cut_short_waits_for_a_person_since_its_contact_is_unknown(runtime, name):
    before = world.facts()
    job = runtime.recover(name)
    assert (job.phase, job.error.type, world.facts()) == ("needs_review", "Interrupted", before)
    assert_undisturbed(runtime, name, runtime.resume(name))


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("before-tool", ["not_applied"]),
        ("after-tool", ["applied", "refunded A-1"]),
        ("uncertain", ["applied", "transfer 4411"]),
    ],
)
def test_an_uncertain_effect_is_resolved(runtime, name, finding):
    [uncertain] = runtime.recover(name).uncertain_effects
    with pytest.raises(Conflict):
        runtime.resume(name)
    runtime.resolve(uncertain.receipt_id, *finding)
    assert_undisturbed(runtime, name, runtime.resume(name))


@cases("crew-approval", "flow-approval")
def test_an_approval_is_given_for_the_hash_that_the_release_showed(runtime, name):
    [approval] = runtime.approvals(name)
    assert runtime.inspect(name).waiting_for[0]["approval_id"] == approval.approval_id
    assert_undisturbed(runtime, name, runtime.approve(approval.approval_id, approval.payload_hash, approver="reviewer"))


@pytest.mark.parametrize(
    ("name", "answers"), [("task-feedback", ["Shorter", ""]), ("ask", ["Ada"]), ("step-feedback", ["yes"])]
)
def test_a_question_is_answered(runtime, name, answers):
    for answer in answers:
        job = runtime.feedback(name, answer)
    assert_undisturbed(runtime, name, job)


@cases("failed")
def test_a_failed_job_is_resumed(runtime, name):
    assert runtime.inspect(name).error.type == "ConnectionError"
    assert_undisturbed(runtime, name, runtime.resume(name))


@pytest.mark.parametrize(
    ("name", "ending"), [("cancelling", ("cancelled", "done")), ("rejected", ("failed", "rejected"))]
)
def test_a_job_that_was_stopped_stays_stopped(runtime, name, ending):
    before = world.facts()
    job = runtime.recover(name)
    with pytest.raises(Conflict):
        runtime.resume(name)
    assert ((job.status, job.phase), world.facts()) == (ending, before)


@cases("done", "flow-done")
def test_a_finished_job_answers_its_request_again_and_can_be_forked(runtime, name):
    crew = CASES[name].crew
    assert_undisturbed(runtime, name, job := runtime.start(crew, INPUTS.get(crew), action_id=name))
    assert_undisturbed(runtime, name, fork := runtime.fork(name))
    assert fork.usage == job.usage
    if crew == "checkout":
        assert_undisturbed(runtime, name, runtime.fork(name, from_step="close"), again=["close"])


@cases("batch")
def test_a_batch_goes_on(runtime, name):
    job = runtime.recover(name)
    assert job.status == "completed", story(runtime.inspect(name))
    assert ([item["raw"] for item in job.output["results"]], world.facts()) == (["Dear customer"], Counter(SUPPORT))


@cases("replayed")
def test_a_task_of_a_finished_job_can_be_replayed(runtime, jobs, name):
    last = [record for record in jobs.records(jobs.states.get(name)) if record.kind == "task"][-1]
    job = runtime.start("support", {"task_id": last.ref}, operation="replay")
    assert_undisturbed(runtime, name, job, again=["model tell"])


@cases("business-key")
def test_a_business_key_still_matches_its_payload_and_no_other(runtime, name):
    assert_undisturbed(runtime, name, runtime.start("billing", {"price": 9}))
    assert runtime.start("billing", {"price": 10}).output["raw"] == "conflict"
    assert world.facts() == {"bill": 1}


@pytest.mark.parametrize("crew", ["checkout", "shipping"])
def test_a_new_store_holds_no_path_of_our_modules(connect, tmp_path, monkeypatch, crew):
    monkeypatch.setattr(world, "folder", tmp_path)
    world.job, jobs = crew, connect()
    assert Runtime(REGISTRY, jobs).start(crew).status != "failed"
    assert "crewledger:StateWithId of " in str([record.body for record in jobs.records(jobs.states.page()[0])])
    assert stored_module_paths(jobs) == set()
