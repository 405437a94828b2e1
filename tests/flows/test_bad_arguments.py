"""A wrong argument to `Runtime` is refused by name and changes nothing, and one bad row spoils no page."""

import inspect
import math
import time

import pytest
from crewai.flow.flow import Flow, start

from crewledger.flows import InvalidRequest, Runtime, effect
from crewledger.flows.model.errors import Refusal
from crewledger.flows.model.job_filter import ReceiptFilter
from crewledger.flows.model.request import Request
from crewledger.flows.service.access.audit_trail import trail
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.backup import back_up
from crewledger.flows.service.reports.listings import receipts_page
from crewledger.receipts import AlreadySettled, StoreError, UnknownReceipt, UnstorableValue
from crewledger.receipts.support.errors import ApprovalError

ODD = [
    404,
    -1,
    10**30,
    True,
    math.nan,
    b"x",
    ["x"],
    ("x",),
    {"x": object()},
    object(),
    "\ud800",
    "a\0b",
    "x" * 3000,
    "",
]


@effect(approval=True)
def pay():
    return "paid"


@effect(compensate=lambda: None)
def wire():
    raise TimeoutError


class Desk(Flow):
    @start()
    def act(self):
        return {"pay": pay, "wire": wire, "ask": lambda: self.ask("Well?"), None: str}[self.state.get("do")]()


@pytest.fixture
def jobs(connect):
    return connect()


@pytest.fixture
def runtime(jobs):
    with Runtime({"desk": Desk}, jobs, max_held_jobs=0) as opened:
        yield opened


def approval_of(runtime):
    [approval] = runtime.approvals(runtime.start("desk", {"do": "pay"}).action_id)
    return {"approval_id": approval.approval_id, "payload_hash": approval.payload_hash, "approver": "reviewer"}


def job_that(do):
    return lambda runtime: {"job_id": runtime.start("desk", {"do": do}).action_id}


#: For each method, arguments with which it would succeed.
GOOD = {
    "start": lambda _: {"crew_id": "desk"},
    "submit": lambda runtime: runtime.pause("desk") and {"crew_id": "desk"},
    **dict.fromkeys(("resume", "recover", "fork", "preview_fork", "inspect", "approvals"), job_that(None)),
    **dict.fromkeys(("get", "wait", "input", "erase"), job_that(None)),
    "cancel": job_that("pay"),
    "undo": job_that("wire"),
    **dict.fromkeys(("resume_many", "cancel_many"), lambda runtime: {"job_ids": [job_that(None)(runtime)["job_id"]]}),
    "feedback": lambda runtime: job_that("ask")(runtime) | {"feedback": "yes"},
    "signal": lambda runtime: job_that("ask")(runtime) | {"name": "paid"},
    "resolve": lambda runtime: {
        "receipt_id": runtime.start("desk", {"do": "wire"}).uncertain_effects[0].receipt_id,
        "outcome": "applied",
    },
    **dict.fromkeys(("approve", "reject"), approval_of),
    **dict.fromkeys(("list", "list_page", "approvals_page", "receipts", "audit"), lambda _: {}),
    **dict.fromkeys(("pause", "unpause", "pauses", "schedules"), lambda _: {}),
    **dict.fromkeys(("feed", "deliveries", "resend"), lambda _: {}),
    "prune": lambda _: {"days": 1},
    "approval": lambda runtime: {"approval_id": approval_of(runtime)["approval_id"]},
    "receipt": lambda runtime: {"receipt_id": GOOD["resolve"](runtime)["receipt_id"]},
}


def test_every_method_is_tried():
    methods = {name.removesuffix("_async") for name in dir(Runtime) if name.endswith("_async")}
    assert methods - {"close", "events", "back_up"} == GOOD.keys()


@pytest.mark.parametrize("method", GOOD)
def test_an_odd_argument_is_refused_or_stored_so_that_it_can_be_read(runtime, jobs, method):
    call, good = getattr(runtime, method), GOOD[method](runtime)
    for name in inspect.signature(call).parameters:
        for value in ODD:
            before = runtime.list(limit=1000)
            try:
                call(**good | {name: value})
            except (Refusal, UnknownReceipt, AlreadySettled, UnstorableValue, ApprovalError):
                assert runtime.list(limit=1000) == before, (name, value)
            else:
                runtime.unpause()
                good = GOOD[method](runtime)
    for job in runtime.list(limit=1000):
        runtime.inspect(job.action_id).model_dump_json()
    for page in (jobs.decisions.page(status="all"), receipts_page(jobs, ReceiptFilter()), trail(jobs)):
        page.model_dump_json()


def test_the_store_refuses_a_state_that_it_could_not_read_again(jobs):
    stored = jobs.admit(Request("desk", "job"))
    with pytest.raises(InvalidRequest, match="cancel_reason"):
        jobs.states.change("job", "step", lambda job, _: setattr(job, "cancel_reason", 404) or [])
    assert jobs.states.get("job") == stored


def edit(database, sql, *values):
    database.write(lambda transaction: transaction.execute(sql, values).rowcount)


@pytest.mark.parametrize("state", ["{", "[]", '{"schema_version": 2, "phase": 7}', '{"schema_version": 99}'])
def test_an_unreadable_job_is_listed_as_such_among_the_others(runtime, jobs, state):
    first, bad, last = (runtime.start("desk", {"do": "pay"}) for _ in range(3))
    edit(jobs.database, "UPDATE flow_states SET state_json = ? WHERE flow_uuid = ?", state, bad.state_id)
    edit(jobs.ledger.database, "UPDATE approvals SET payload_json = '{' WHERE state_id = ?", bad.state_id)

    [_, shown, _] = listed = runtime.list()
    assert [job.action_id for job in listed] == [last.action_id, bad.action_id, first.action_id]
    assert (shown.phase, shown.error.type) == ("awaiting_approval", "UnreadableState")
    assert abs(shown.created_at - bad.created_at).total_seconds() < 60
    assert runtime.list(before=bad.action_id) == listed[2:]
    assert [approval.payload for approval in runtime.approvals()] == [{}, "<damaged>", {}]
    with pytest.raises(StoreError):
        runtime.inspect(bad.action_id)


def test_a_damaged_job_does_not_prevent_a_backup(tmp_path):
    jobs = Jobs.open(tmp_path / "state")
    bad, _ = (jobs.admit(Request("desk", name)) for name in ("bad", "good"))
    edit(jobs.database, "UPDATE flow_states SET state_json = '{' WHERE flow_uuid = ?", bad.id)
    backup = back_up(jobs, tmp_path / "backup")
    assert (backup.jobs, backup.unfinished) == (2, ["good"])


@pytest.mark.parametrize("first", ["timeout", "interrupt"])
def test_a_cancel_overrules_a_stop_that_would_leave_the_job_resumable(jobs, monkeypatch, first):
    owner = jobs.database.owners.take()
    jobs.admit(Request("desk", "job", timeout_ms=3_600_000))
    deadline = jobs.claim("job", owner.token).deadline
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda: deadline)
        assert jobs.request_stop("job", first).stopping == first
    for reason in ("not wanted", "again"):
        assert jobs.request_stop("job", "cancel", reason).phase == "cancelling"

    job = jobs.finish_stop("job", cut_off=False, owner=owner.token)

    assert (job.status, job.cancel_reason) == ("cancelled", "not wanted")
    assert [entry.action for entry in trail(jobs).entries] == ["cancelled", "started"]
