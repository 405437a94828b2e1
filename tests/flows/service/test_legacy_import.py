"""Importing the journal of the reference sidecar."""

import json
from contextlib import closing

import portalocker
import pytest

from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.legacy_import import import_journal
from crewledger.receipts import StoreError

# The gateway contract's test vector: act_1, crew one, key k, input {"q": "hi"}.
HASH = "003b580100f62f004a3eaad3d13ac75a82098a3c5f5353bd7ab40e9f72e71cf9"
OUTPUT = {"raw": "as before", "token_usage": {}}
STARTED = {"event": "started", "sequence": 0, "data": {"status": "running", "operation": "run"}}
COMPLETED = {"event": "completed", "sequence": 1, "data": OUTPUT}
DONE = {"action_id": "act_1", "crew_id": "one", "input_hash": HASH, "status": "completed"}
RECORDS = [
    DONE | {"operation": "run", "events": [STARTED, COMPLETED], "output": OUTPUT},
    {
        "action_id": "cut",
        "crew_id": "one",
        "input_hash": "qualification-seed",
        "status": "running",
        "events": [STARTED],
    },
]


@pytest.fixture
def jobs(tmp_path):
    with closing(Jobs.open(tmp_path / "state")) as opened:
        yield opened


@pytest.fixture
def journal(tmp_path):
    (tmp_path / "state").mkdir(mode=0o700, exist_ok=True)
    path = tmp_path / "state" / "runs.json"
    path.write_text(json.dumps(RECORDS))
    return path


def test_old_ids_answer_as_before(journal, launch):
    before = journal.read_bytes()
    server = launch()
    assert server.run("act_1", {"q": "hi"}).json() == OUTPUT
    assert server.run("act_1", {"q": "other"}).status_code == 409
    streamed = [{name: event[name] for name in STARTED} for event in server.stream("act_1", {"q": "hi"})]
    assert streamed == [STARTED, COMPLETED]

    ending = server.events("cut")[-1]
    assert (ending["event"], ending["sequence"], ending["data"]["uncertain_outcome"]) == ("failed", 1, True)
    paths = [f"/jobs/{action}/{verb}" for action in ("cut", "act_1") for verb in ("resume", "fork")]
    assert [server.http.post(path).status_code for path in paths] == [409] * 4
    assert journal.read_bytes() == before


def test_a_changed_journal_adds_only_ids_that_were_never_seen(jobs, journal):
    import_journal(jobs, journal)
    jobs.states.archive("act_1")
    journal.write_text(json.dumps([*RECORDS, DONE | {"action_id": "later"}]))
    import_journal(jobs, journal)
    assert [job.action_id for job in jobs.states.page()] == ["later", "cut"]
    with pytest.raises(UnknownId):
        jobs.states.get("act_1")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_odd_records_are_read_leniently(jobs, journal, encoding):
    odd = [7, {"status": "completed"}, DONE | {"output": {"score": float("nan")}}, DONE, {"action_id": "a/b"}]
    journal.write_text(json.dumps(odd), encoding=encoding)
    import_journal(jobs, journal)
    job = jobs.states.get("act_1")
    assert (job.output, [event.name for event in jobs.events(job)]) == ({"score": None}, ["completed"])
    assert jobs.states.get("a/b").phase == "needs_review"


def test_prompts_are_dropped_and_all_else_is_kept(jobs, journal):
    def output(**prompts):
        task = {"raw": "answer", "json_dict": {"messages": ["the crew's own"]}}
        return {"raw": "answer", "json_dict": task["json_dict"], "tasks_output": [task | prompts]}

    def batch(**prompts):
        return {"results": [output(**prompts)], "count": 1}

    outputs = {shape: shape(messages=[{"role": "user", "content": "a prompt"}]) for shape in (output, batch)}
    records = [
        DONE | {"action_id": shape.__name__, "output": stored, "events": [COMPLETED | {"data": stored}]}
        for shape, stored in outputs.items()
    ]
    journal.write_text(json.dumps(records))
    import_journal(jobs, journal)
    for shape in outputs:
        job = jobs.states.get(shape.__name__)
        assert (job.output, [json.loads(event.data_json) for event in jobs.events(job)]) == (shape(), [shape()])


def test_a_journal_that_is_in_use_or_damaged_stops_start_up(jobs, journal):
    with portalocker.Lock(f"{journal}.lock"), pytest.raises(Conflict, match="still using"):
        import_journal(jobs, journal)
    journal.write_text(json.dumps(RECORDS)[:-9])
    with pytest.raises(StoreError, match="could run again"):
        import_journal(jobs, journal)
    assert jobs.states.page() == []


def test_a_database_of_our_own_is_not_taken_for_a_journal(jobs, tmp_path):
    import_journal(jobs, tmp_path / "state" / "flow-state.sqlite3")
    assert jobs.states.page() == []
