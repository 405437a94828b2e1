"""`Runtime` and `Client` give the same results and raise the same errors."""

import asyncio
import inspect
import json
import subprocess
import sys
from datetime import timedelta
from unittest.mock import patch

import pytest

from crewledger.flows import Client, Conflict, InvalidRequest, Runtime, UnknownId
from crewledger.flows.api.job_api import JobApi
from crewledger.flows.model.errors import TooLarge
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import AlreadySettled, ApprovalConflict, UnknownApproval, UnknownReceipt
from support.sidecar import TOKEN
from support.world import script


@pytest.fixture(scope="module")
def token(operated):
    """Holds every role, as a `Runtime` does."""
    jobs = Jobs.open(operated.folder / "state")
    try:
        return jobs.tokens.create("everything", ["caller", "operator", "approver"])
    finally:
        jobs.close()


@pytest.fixture
def approver(api, request):
    if isinstance(api, Runtime):
        yield api
    else:
        with Client(request.getfixturevalue("operated").url, request.getfixturevalue("token")) as client:
            yield client


def test_every_method_of_both_has_an_async_form():
    for kind in (Runtime, Client):
        names = {name for name in dir(kind) if not name.startswith("_")}
        assert {f"{name}_async" for name in names if not name.endswith("_async")} <= names
    assert {name for name in dir(Runtime) if not name.startswith("_")} <= set(dir(JobApi))


def test_start_runs_a_job_once_under_its_action_id(api, world, tag):
    job = api.start("transfer", {"order": tag}, action_id=f" {tag} ", tags={"run": tag})
    assert (job.action_id, job.status, job.tags) == (tag, "completed", {"run": tag})
    assert api.start("transfer", {"order": tag}, action_id=tag, tags={"run": tag}) == job
    assert api.submit("transfer", {"order": tag}, action_id=tag, tags={"run": tag}) == job
    assert api.get(job.state_id) == api.wait(job.state_id) == api.recover(tag) == api.resume(tag) == job
    assert world.count[f"effect:{tag}"] == 1
    with pytest.raises(Conflict, match="different request"):
        api.start("transfer", {"order": "another"}, action_id=tag)

    assert api.input(tag) == {"order": tag}
    [receipt] = api.inspect(job.state_id).receipts
    assert api.receipt(f"transfer:{tag}") == receipt
    assert api.receipts(action_id=tag).receipts == [receipt]
    assert [found.action_id for found in api.list(tags={"run": tag}, since=timedelta(hours=1))] == [tag]
    assert [entry.action for entry in api.audit(tag).entries] == ["started"]
    assert api.fork(job.state_id).forked_from == tag
    assert api.erase(job.state_id).action_id == tag
    assert list(api.events(tag)) == []


def test_submit_returns_before_the_work_and_events_follow_it(api, world, tag):
    world.hold(f"model:{tag}:0")
    job = api.submit("one", {"a": script(tag, words=3)})
    assert job.status == "running"
    world.reached(f"model:{tag}:0")
    with pytest.raises(TimeoutError, match="still executing"):
        api.wait(job.action_id, timeout=0.01)
    stream = api.events(job.action_id)
    seen = [next(stream)]
    world.release(f"model:{tag}:0")
    seen += stream

    job = api.wait(job.action_id)
    assert [event.sequence for event in seen] == list(range(job.event_count))
    assert (seen[0].event, seen[-1].event, seen[-1].data["raw"]) == ("queued", "completed", job.output["raw"])
    assert "chunk" in {event.event for event in seen}
    assert list(api.events(job.state_id, cursor=2)) == seen[2:]
    assert list(api.events(job.action_id, cursor=job.event_count)) == []
    with pytest.raises(InvalidRequest, match="cursor"):
        next(api.events(job.action_id, cursor=job.event_count + 1))


def test_the_async_forms(api, tag):
    async def main():
        job = await api.submit_async("question", action_id=tag)
        following = asyncio.create_task(collect(api.events_async(tag)))
        abandoned = asyncio.create_task(collect(api.events_async(tag)))
        assert (await api.wait_async(job.action_id)).phase == "awaiting_feedback"
        abandoned.cancel()
        job = await api.feedback_async(tag, "blue")
        await asyncio.gather(abandoned, return_exceptions=True)
        return job, await following

    async def collect(events):
        return [event async for event in events]

    job, events = asyncio.run(main())
    assert job.output["raw"] == "You said blue"
    assert events == list(api.events(tag))


def test_wait_returns_when_only_children_wait_for_a_person(api, tag):
    api.submit("survey", action_id=tag)
    for waiting in (2, 1):
        assert api.wait(tag, timeout=60).children.running == waiting
        children = api.list(parent=tag, phase="awaiting_feedback")
        assert len(children) == waiting
        api.feedback(children[0].action_id, "blue", wait=False)
    assert api.wait(tag, timeout=60).output["raw"] == "You said blue, You said blue"


def test_approving_and_rejecting(api, approver, world, tag):
    for name in (tag, f"{tag}-no"):
        assert api.start("transfer", {"order": name, "cents": 9000}, action_id=name).phase == "awaiting_approval"
    [yes], [no] = api.approvals(tag), api.approvals(f"{tag}-no")
    assert api.approval(yes.approval_id).payload["cents"] == 9000
    with pytest.raises(ApprovalConflict):
        approver.approve(yes.approval_id, no.payload_hash)
    assert approver.approve(yes.approval_id, yes.payload_hash).status == "completed"
    assert approver.reject(no.approval_id, no.payload_hash, note="no").phase == "rejected"
    assert (world.count[f"effect:{tag}"], world.count[f"effect:{tag}-no"]) == (1, 0)


def test_resolving_and_resuming(api, world, tag):
    job = api.start("lost-reply", {"order": tag}, action_id=tag)
    [effect] = job.uncertain_effects
    assert api.resolve(effect.receipt_id, "applied", "paid").result == "paid"
    with pytest.raises(AlreadySettled, match="is applied") as refusal:
        api.resolve(effect.receipt_id, "not_applied")
    assert refusal.value.receipt_id == effect.receipt_id
    assert api.resume(tag, wait=False).status == "running"
    assert (api.wait(tag).status, world.count[f"effect:{tag}"]) == ("completed", 1)


def test_a_pause_holds_jobs_which_can_be_paged_and_cancelled(api, tag):
    assert [pause.crew_id for pause in api.pause("question")] == ["question"]
    try:
        jobs = [api.start("question", tags={"run": tag}) for _ in range(3)][::-1]
        assert {job.phase for job in jobs} == {"queued"}
        assert api.list(tags={"run": tag}, before=jobs[0].action_id, limit=5000) == jobs[1:]
        with patch("crewledger.flows.client._LARGEST_PAGE", 1):
            page = api.list_page(tags={"run": tag}, limit=2)
        assert (page.jobs, api.list_page(tags={"run": tag}, cursor=page.next_cursor).jobs) == (jobs[:2], jobs[2:])
        assert {api.cancel(job.state_id, "enough").cancel_reason for job in jobs} == {"enough"}
    finally:
        assert api.unpause() == api.pauses() == []
    with pytest.raises(Conflict, match="cancelled"):
        api.resume(jobs[0].action_id)


@pytest.mark.parametrize(
    ("error", "method", "arguments"),
    [
        *((UnknownId, name, ["no/such..job"]) for name in ("get", "wait", "inspect", "resume", "fork", "cancel")),
        (UnknownId, "get", [".."]),
        (UnknownId, "submit", ["no such crew"]),
        (UnknownId, "pause", ["no such crew"]),
        (UnknownReceipt, "resolve", ["nothing", "applied"]),
        (UnknownApproval, "approval", ["nothing"]),
        (UnknownId, "get", [" "]),
        (InvalidRequest, "get", [7]),
        (InvalidRequest, "get", ["\ud800"]),
        (InvalidRequest, "wait", ["job", -1]),
        (InvalidRequest, "resolve", ["nothing", "maybe"]),
        (InvalidRequest, "submit", ["one", {"when": object()}]),
        (TooLarge, "submit", ["one", {"text": "x" * 2**20}]),
    ],
)
def test_refusals(api, error, method, arguments):
    with pytest.raises(error):
        getattr(api, method)(*arguments)


def test_either_class_names_the_same_job_and_neither_imports_crewai(operated, world, tag):
    def program(url, token, state, tag):
        import json
        import sys

        from crewledger.flows import Client, Runtime

        with Client(url, token) as client, Runtime({}, state) as runtime:
            for first, second, name in ((client, runtime, f"{tag}-a"), (runtime, client, f"{tag}-b")):
                jobs = [each.submit("transfer", {"order": name}, action_id=name) for each in (first, second)]
                assert jobs[0].state_id == jobs[1].state_id
                assert list(first.events(name)) == list(second.events(name))
                assert first.wait(name) == second.wait(name)
                assert first.inspect(name) == second.inspect(name)
        print(json.dumps("crewai" in sys.modules))

    arguments = (operated.url, TOKEN, str(operated.folder / "state"), tag)
    source = f"if True:\n{inspect.getsource(program)}\nprogram(*{arguments!r})"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (done.stderr, json.loads(done.stdout)) == ("", False)
    assert (world.count[f"effect:{tag}-a"], world.count[f"effect:{tag}-b"]) == (1, 1)
