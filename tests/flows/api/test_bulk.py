import json

import pytest

from crewledger.flows import Client, Entry, InvalidRequest, Runtime
from crewledger.flows.model.job_filter import JobFilter
from crewledger.flows.model.principal import Principal
from crewledger.flows.service.commands.bulk import Selection
from support.flows import flow_of
from support.sidecar import TOKEN
from support.stepping import Stepper


def ids(jobs):
    return sorted(job.action_id for job in jobs)


def test_jobs_are_resumed_by_a_filter_once_nothing_is_left_to_review(api, world, tag):
    first, second = (api.start("lost-reply", {"order": f"{tag}{n}"}, tags={"run": tag}) for n in range(2))
    api.start("transfer", {"order": tag}, tags={"run": tag})
    api.resolve(first.uncertain_effects[0].receipt_id, "applied", "sent")
    for dry_run in (True, False):
        assert api.get(first.action_id).status == "failed"
        report = api.resume_many(tags={"run": tag}, ended_since="2h", dry_run=dry_run)
        assert (ids(report.done), ids(report.refused)) == ([first.action_id], [second.action_id])
        assert "may or may not have happened" in report.refused[0].reason
    assert api.wait(first.action_id).status == "completed"
    assert (world.count[f"effect:{tag}0"], world.count[f"effect:{tag}1"]) == (1, 1)


def test_jobs_are_cancelled_by_a_list_or_a_filter(api, tag):
    jobs = [api.start("question", tags={"run": tag}) for _ in range(3)]
    assert len(api.cancel_many(tags={"run": tag}, dry_run=True).done) == 3
    report = api.cancel_many([jobs[0].action_id, jobs[0].state_id, "nobody"], reason="Enough.")
    assert ([job.cancel_reason for job in report.done], ids(report.refused)) == (["Enough."], ["nobody"])
    assert ids(api.cancel_many(tags={"run": tag}).done) == ids(jobs[1:])
    assert {api.wait(job.action_id).status for job in jobs} == {"cancelled"}
    assert "ended already" in api.cancel_many([jobs[0].action_id]).refused[0].reason
    assert api.cancel_many([]).done == []


@pytest.mark.parametrize("arguments", [{}, {"tags": {}}, {"crew_id": None}, {"job_ids": ["a"], "crew_id": "one"}])
def test_an_empty_filter_is_refused(api, arguments):
    for method in (api.resume_many, api.cancel_many):
        with pytest.raises(InvalidRequest, match="empty filter"):
            method(**arguments)


def test_more_jobs_than_one_command_takes_are_each_acted_on_once(tmp_path, monkeypatch):
    for module in ("api", "service.commands"):
        monkeypatch.setattr(f"crewledger.flows.{module}.bulk.JOBS_AT_A_TIME", 2)
    with Runtime({}, tmp_path / "state") as runtime:
        jobs = [runtime.submit(crew_id) for crew_id in "aaaaabbb"]
        assert ids(runtime.cancel_many(crew_id="a").done) == ids(jobs[:5])
        assert ids(runtime.cancel_many(ids(jobs[5:])).done) == ids(jobs[5:])


def test_a_resume_in_bulk_enters_no_step_that_had_contact_and_keeps_to_the_crews_of_its_principal(connect, tmp_path):
    def fail():
        raise ConnectionError

    def write_and_fail():
        (tmp_path / "file").write_text("x")
        fail()

    registry = {"clean": flow_of(fail), "contact": flow_of(write_and_fail), "other": Entry(flow_of(fail))}
    stepper = Stepper(connect(), registry)
    for name in registry:
        stepper.attempt(stepper.submit(name, name, attended=True).action_id)
    who = Principal(name="ann", roles=("caller",), crews=("clean", "contact"))
    report = stepper.service.resume_many(who, Selection(filter=JobFilter(failure_class="transient")))
    assert (ids(report.done), ids(report.refused)) == (["clean"], ["contact"])
    assert "that would repeat step 'work'" in report.refused[0].reason
    assert "has the id" in stepper.service.resume_many(who, Selection(job_ids=["other"])).refused[0].reason
    # Nobody blocks on it now, so it retries by itself, and a resume in bulk hurries that.
    assert stepper.attempt("clean").retry_wait
    assert stepper.service.resume_many(who, Selection(job_ids=["clean"])).done[0].phase == "queued"


@pytest.mark.slow
def test_the_command_line_wants_a_filter_and_a_yes(operated, tag):
    with Client(operated.url, TOKEN) as client:
        asking = client.start("question", tags={"run": tag})
        lost = client.start("lost-reply", {"order": tag}, tags={"run": tag})
        client.resolve(lost.uncertain_effects[0].receipt_id, "applied", "sent")
        chosen = ("--tag", f"run={tag}", "--url", operated.url)
        assert "give a JOB_ID, or a filter" in operated.cli("cancel", "--yes", code=2)
        assert "would cancel 1 jobs; add --yes" in operated.cli("cancel", *chosen, code=2)
        assert json.loads(operated.cli("resume", *chosen, "--yes", "--json"))["done"][0]["state_id"] == lost.state_id
        assert "refused" in operated.cli("cancel", asking.action_id, "nobody", code=2)
        assert [client.wait(job.action_id).status for job in (asking, lost)] == ["cancelled", "completed"]
