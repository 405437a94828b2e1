"""Undoing effects, in one process. The kills are in tests/flows/testing/test_sweeping_undos.py."""

import threading
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import pytest
from crewai.flow.flow import Flow, listen, start
from crewai.tools import tool
from pydantic import BaseModel

from crewledger.flows import Conflict, Runtime, current_job, effect, idempotency_key
from crewledger.flows.model.principal import local_principal
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.backup import back_up
from crewledger.flows.testing import happened
from crewledger.receipts import AlreadySettled, NotApplied, OutcomeUncertain
from support.flows import flow_of
from support.waiting import wait_until


class Shop:
    """Effects over a log. A name in `broken` raises what it maps to."""

    def __init__(self):
        log, broken = self.log, self.broken = [], {}

        def release(item, result):
            if error := broken.get(f"release {item}"):
                raise error()
            log.append(f"release {item} {result}")

        def reserve(item: str, count: int = 1) -> str:
            log.append(f"reserve {item}")
            if error := broken.get(f"reserve {item}"):
                raise error()
            return f"hold-{len(log)}"

        self.release, self.bare = release, reserve
        self.reserve = effect(compensate=release)(reserve)


@pytest.fixture
def shop():
    return Shop()


@effect(approval=True, approval_ttl=3600)
def ship() -> str:
    return "shipped"


def lost_reply():
    happened("request")
    return TimeoutError("no reply")


def fail(error=ValueError):
    raise error("no")


def order(shop, then, items="ab"):
    class Order(Flow):
        @start()
        def hold(self):
            return [shop.reserve(item) for item in items]

        @listen(hold)
        def finish(self):
            return then()

    return Order


def statuses(job):
    return job.compensation.status, [undo.status for undo in job.compensation.undos]


UNDONE = ["reserve a", "reserve b", "release b hold-2", "release a hold-1"]


def test_a_job_that_fails_for_good_is_undone_newest_first_and_never_resumed(open_runtime, shop, tmp_path):
    runtime = open_runtime(order(shop, fail))
    job = runtime.start("it", action_id="j")
    assert (job.status, job.phase, job.error.type, shop.log) == ("failed", "done", "ValueError", UNDONE)
    assert statuses(job) == ("done", ["undone", "undone"])
    seen = runtime.inspect("j")
    assert [(row.name, row.arguments["item"]) for row in seen.timeline if row.kind == "undo"] == [
        ("release", "b"),
        ("release", "a"),
    ]
    assert [(each.undone, bool(each.undoes)) for each in seen.receipts] == [(True, False)] * 2 + [(False, True)] * 2
    jobs = Jobs.open(tmp_path / "state")
    names = [event.name for event in jobs.events(jobs.find("j"))]
    jobs.close()
    assert names[-1] == "failed" and names.count("failed") == names.count("compensating") == 1
    with pytest.raises(Conflict, match="was undone"):
        runtime.resume("j")
    assert runtime.start("it", action_id="j") == runtime.cancel("j") == runtime.undo("j") == job
    assert shop.log == UNDONE


@pytest.mark.parametrize("ending", ["cancel", "reject", "sleep"])
def test_a_waiting_job_is_undone_by_a_process_that_never_ran_it(open_runtime, shop, ending):
    flow = order(shop, (lambda: current_job().sleep(3600)) if ending == "sleep" else ship)
    assert open_runtime(flow).start("it", action_id="j").undoable
    runtime = open_runtime(flow)
    if ending == "reject":
        [approval] = runtime.approvals()
        job = runtime.reject(approval.approval_id, approval.payload_hash)
    else:
        job = runtime.cancel("j")
    assert (job.status, job.phase) == (("failed", "rejected") if ending == "reject" else ("cancelled", "done"))
    assert (shop.log, runtime.approvals()) == (UNDONE, [])


def test_an_approval_that_expires_has_its_job_undone(open_runtime, shop):
    runtime = open_runtime(order(shop, effect(lambda: None, approval=True, approval_ttl=0.001)))
    runtime.start("it", action_id="j")
    job = runtime.recover("j")
    assert (job.error.type, shop.log) == ("ApprovalExpired", UNDONE)


def test_a_cancel_with_no_code_at_hand_leaves_the_undoing_to_whoever_has_it(open_runtime, shop, tmp_path):
    flow = order(shop, ship)
    with Runtime({"it": flow}, tmp_path / "state") as runtime:
        runtime.start("it", action_id="j")
    with Runtime({}, tmp_path / "state") as runtime:
        job = runtime.cancel("j", timeout=0)
        assert (job.status, job.phase, runtime.approvals()) == ("running", "compensating", [])
        assert [each.action_id for each in runtime.list(phase="compensating")] == ["j"]
        assert runtime.list(phase="queued") == []
    assert (open_runtime(flow).recover("j").status, shop.log) == ("cancelled", UNDONE)


@pytest.mark.parametrize("give_up", ["undo", "cancel"])
def test_a_job_that_a_resume_could_help_stands_until_it_is_given_up(open_runtime, shop, give_up):
    runtime = open_runtime(order(shop, partial(fail, ConnectionError)))
    job = runtime.start("it", action_id="j")
    assert (job.error.resumable, job.undoable, job.compensation, shop.log) == (True, True, None, UNDONE[:2])
    job = getattr(runtime, give_up)("j")
    assert (job.status, job.error.resumable, shop.log) == ("failed", False, UNDONE)


def test_a_job_that_has_timed_out_stands_and_no_timeout_cuts_its_undoing_short(open_runtime, shop):
    runtime = open_runtime(order(shop, ship))
    runtime.start("it", action_id="j", timeout_ms=600_000)
    runtime._jobs.states.change("j", "test", lambda job, _: setattr(job, "deadline", 1.0) or [])
    job = runtime.recover("j")
    assert (job.error.type, job.compensation, shop.log) == ("TimeoutError", None, UNDONE[:2])
    error = runtime.undo("j").error
    assert (error.type, "resume" in error.message, shop.log) == ("TimeoutError", False, UNDONE)


def test_a_job_is_undone_once_its_retries_are_spent(open_runtime, shop):
    tries = []
    flow = order(shop, lambda: (tries.append(list(shop.log)), fail(ConnectionError)))
    runtime = open_runtime(flow, retry={"max_attempts": 2, "first_delay": 0.01})
    runtime.start("it", action_id="j")
    wait_until(lambda: runtime.recover("j").status == "failed")
    assert shop.log == UNDONE
    assert tries[-1] == UNDONE[:2]


def test_only_an_ended_job_with_something_to_undo_can_be_given_up(open_runtime, shop):
    for name, flow in {
        "completed": order(shop, str),
        "is running": order(shop, ship),
        "no effect": flow_of(fail),
    }.items():
        runtime = open_runtime(flow)
        with pytest.raises(Conflict, match=name):
            runtime.undo(runtime.start("it").action_id)


@pytest.mark.parametrize("outcome", ["applied", "not_applied"])
def test_an_uncertain_effect_is_undone_only_once_it_is_resolved_as_applied(open_runtime, shop, outcome):
    shop.broken["reserve b"] = lost_reply
    runtime = open_runtime(order(shop, str))
    job = runtime.start("it", action_id="j")
    assert (job.phase, shop.log) == ("needs_review", UNDONE[:2])
    job = runtime.undo("j")
    assert (statuses(job), shop.log[2:]) == (("incomplete", ["effect_uncertain", "undone"]), ["release a hold-1"])
    runtime.resolve(job.uncertain_effects[0].receipt_id, outcome, "found")
    job = runtime.recover("j")
    assert (job.compensation.status, job.uncertain_outcome) == ("done", False)
    assert shop.log[3:] == ["release b found"] * (outcome == "applied")


def test_an_effect_that_a_correction_shows_to_have_happened_is_undone_after_all(open_runtime, shop):
    shop.broken["reserve a"] = lost_reply
    runtime = open_runtime(order(shop, str, "a"))
    [uncertain] = runtime.start("it", action_id="j").uncertain_effects
    runtime.resolve(uncertain.receipt_id, "not_applied")
    runtime.pause()
    runtime.resume("j", wait=False)
    runtime.cancel("j", timeout=0)
    runtime.unpause()
    assert (runtime.recover("j").status, runtime.get("j").compensation) == ("cancelled", None)
    runtime.resolve(uncertain.receipt_id, "applied", "found", correct=True)
    assert (runtime.recover("j").status, shop.log) == ("cancelled", ["reserve a", "release a found"])
    with pytest.raises(AlreadySettled, match="an undo has acted on it"):
        runtime.resolve(uncertain.receipt_id, "not_applied", correct=True)


def test_a_cancel_undoes_a_running_child_and_its_parent(open_runtime, shop):
    class Family(Flow):
        @start()
        def work(self):
            shop.reserve(self.state.get("item", "a"))
            return ship() if "item" in self.state else current_job().map("other", [{"item": "b"}])

    runtime = open_runtime(Family)
    runtime.submit("it", action_id="j")
    wait_until(runtime.approvals)
    runtime.cancel("j")
    wait_until(lambda: [job.status for job in runtime.list()] == ["cancelled"] * 2)
    assert sorted(shop.log) == sorted(UNDONE)


@pytest.mark.parametrize("again", ["undo", "resume"])
def test_a_failed_undo_is_shown_holds_up_no_other_and_can_be_tried_again(open_runtime, shop, again, tmp_path):
    shop.broken["release b"] = KeyError
    runtime = open_runtime(order(shop, ship))
    runtime.start("it", action_id="j")
    job = runtime.cancel("j")
    assert (job.status, statuses(job)) == ("cancelled", ("incomplete", ["failed", "undone"]))
    assert job.compensation.undos[0].error == "KeyError"
    jobs = Jobs.open(tmp_path / "state")
    assert JobService(jobs).prune(local_principal(), 1e-9).pruned == 0
    shop.broken.clear()
    job = getattr(runtime, again)("j")
    assert (job.status, job.compensation.status, sorted(shop.log)) == ("cancelled", "done", sorted(UNDONE))
    assert [event.terminal for event in jobs.events(jobs.find("j"))].count(True) == 1
    jobs.close()


@pytest.mark.parametrize("outcome", ["applied", "not_applied"])
def test_an_uncertain_undo_is_not_repeated_until_a_person_has_looked(open_runtime, shop, outcome):
    shop.broken["release a"] = lost_reply
    runtime = open_runtime(order(shop, fail, "a"))
    runtime.start("it", action_id="j")
    shop.broken.clear()
    job = runtime.undo("j")
    assert (statuses(job), shop.log) == (("incomplete", ["uncertain"]), ["reserve a"])
    with pytest.raises(Conflict, match="may or may not"):
        runtime.fork("j")
    runtime.resolve(job.uncertain_effects[0].receipt_id, outcome)
    assert runtime.recover("j").compensation.status == "done"
    assert shop.log[1:] == ["release a hold-1"] * (outcome == "not_applied")


def test_an_undo_that_is_declared_idempotent_is_tried_again_with_the_same_key(open_runtime):
    keys = []

    @effect(idempotent=True)
    async def release():
        keys.append(idempotency_key())
        if len(keys) == 1:
            raise TimeoutError

    reserve = effect(lambda: "held", compensate=release)
    runtime = open_runtime(flow_of(lambda: (reserve(), fail())))
    assert statuses(runtime.start("it", action_id="j")) == ("incomplete", ["uncertain"])
    assert runtime.undo("j").compensation.status == "done"
    assert keys == [keys[0]] * 2 and len(runtime.inspect("j").receipts) == 2


def test_an_effect_inside_an_undo_is_not_repeated_when_the_undo_is(open_runtime):
    log = []
    refund = effect(lambda: log.append("refund"))

    def release():
        refund()
        log.append("release")
        if log.count("release") == 1:
            raise NotApplied

    reserve = effect(lambda: "held", compensate=release)
    runtime = open_runtime(flow_of(lambda: (reserve(), fail())))
    runtime.start("it", action_id="j")
    assert (runtime.undo("j").compensation.status, log) == ("done", ["refund", "release", "release"])


@pytest.mark.parametrize("wait", [ship, lambda: current_job().sleep(60), lambda: current_job().map("other", [{}])])
def test_an_undo_that_would_wait_fails_and_holds_up_no_other(open_runtime, shop, wait):
    book = effect(lambda: "held", compensate=lambda: wait())
    runtime = open_runtime(flow_of(lambda: (shop.reserve("a"), book(), fail())))
    job = runtime.start("it")
    assert (job.status, job.compensation.status, runtime.approvals()) == ("failed", "incomplete", [])
    assert (shop.log, len(runtime.list())) == (["reserve a", "release a hold-1"], 1)


def test_a_job_that_is_cancelled_while_it_waits_to_retry_is_undone(open_runtime, shop):
    runtime = open_runtime(order(shop, partial(fail, ConnectionError)), retry={"first_delay": 60})
    runtime.submit("it", action_id="j")
    wait_until(lambda: runtime.get("j").waiting_for)
    assert shop.log == UNDONE[:2]
    assert (runtime.cancel("j").status, shop.log) == ("cancelled", UNDONE)


@pytest.mark.parametrize("go_on", ["resume", "fork"])
def test_a_job_stops_once_a_business_key_that_it_found_has_been_undone(open_runtime, shop, go_on):
    reserve = effect(shop.bare, operation_id="stock:a", compensate=shop.release)
    runtime = open_runtime(flow_of(lambda: (reserve("a"), current_job().wait_for("paid"))[0]))
    runtime.start("it", action_id="owner")
    runtime.start("it", action_id="finder")
    runtime.cancel("owner")
    job = runtime.signal("finder", "paid", None)
    assert (job.phase, job.error.type) == ("needs_review", "EffectUndone")
    assert getattr(runtime, go_on)("finder").output["raw"] == {"resume": "hold-1", "fork": "hold-3"}[go_on]


def test_a_business_key_belongs_to_the_job_that_performed_it_and_is_free_once_undone(open_runtime, shop):
    keys = []

    @effect(operation_id="stock:a", compensate=shop.release)
    def reserve(item: str) -> str:
        keys.append(idempotency_key())
        return shop.bare(item)

    runtime = open_runtime(flow_of(lambda: (reserve("a"), ship())[0]))
    runtime.start("it", action_id="owner")
    runtime.start("it", action_id="finder")
    assert (runtime.cancel("finder").compensation, shop.log) == (None, ["reserve a"])
    runtime.cancel("owner")
    runtime.start("it", action_id="second")
    runtime.cancel("second")
    runtime.start("it", action_id="third")
    [approval] = runtime.approvals()
    assert runtime.approve(approval.approval_id, approval.payload_hash).output["raw"] == "hold-5"
    assert shop.log == ["reserve a", "release a hold-1", "reserve a", "release a hold-3", "reserve a"]
    assert len(set(keys)) == 3


def test_a_business_key_whose_undo_is_uncertain_answers_nobody(open_runtime, shop, tmp_path):
    shop.broken["release a"] = lost_reply
    reserve = effect(shop.bare, operation_id="stock:a", compensate=shop.release)
    runtime = open_runtime(flow_of(lambda: (reserve("a"), fail())))
    runtime.start("it")
    assert (runtime.start("it").phase, shop.log) == ("needs_review", ["reserve a"])
    jobs = Jobs.open(tmp_path / "state")
    with pytest.raises(OutcomeUncertain):
        jobs.ledger.apply_once("stock:a", {"item": "a", "count": 1}, str)
    jobs.close()


def test_a_fork_performs_undone_effects_anew_and_keeps_those_that_stand(open_runtime, shop):
    mail = effect(lambda to: shop.log.append(f"mail {to}"))
    works = []

    class Order(Flow):
        @start()
        def hold(self):
            self.state["hold"] = shop.reserve("a")

        @listen(hold)
        def tell(self):
            mail("ann")

        @listen(tell)
        def finish(self):
            return self.state["hold"] if works else fail()

    runtime = open_runtime(Order)
    runtime.start("it", action_id="j")
    works.append(True)
    assert [(each.name, each.undone) for each in runtime.preview_fork("j")] == [("reserve", True)]
    assert runtime.fork("j").output["raw"] == "hold-4"
    assert runtime.fork("j", from_step="finish").output["raw"] == "hold-5"
    assert shop.log == ["reserve a", "mail ann", "release a hold-1", "reserve a", "reserve a"]


def test_a_job_is_not_undone_under_a_fork_that_rests_on_it(open_runtime, shop):
    works = []
    runtime = open_runtime(order(shop, lambda: works or fail(ConnectionError)))
    runtime.start("it", action_id="j")
    works.append(True)
    assert runtime.fork("j", action_id="fork").status == "completed"
    with pytest.raises(Conflict, match="its fork 'fork'"):
        runtime.undo("j")
    assert (runtime.cancel("j").compensation, shop.log) == (None, UNDONE[:2])


def test_a_restored_copy_undoes_nothing_until_it_is_asked(shop, tmp_path):
    flow = order(shop, ship)
    with Runtime({"it": flow}, tmp_path / "state") as runtime:
        runtime.start("it", action_id="j")
    jobs = Jobs.open(tmp_path / "state")
    jobs.request_stop("j", "cancel")
    back_up(jobs, tmp_path / "copy")
    jobs.close()
    with Runtime({"it": flow}, tmp_path / "copy") as runtime:
        assert statuses(runtime.recover("j")) == ("incomplete", ["pending", "pending"])
        assert (runtime.undo("j").status, shop.log) == ("cancelled", UNDONE)


class Hold(BaseModel):
    price: Decimal


@dataclass
class Item:
    sku: str


def test_an_undo_gets_values_with_their_types_even_from_a_resolution(open_runtime):
    given = []

    @effect(compensate=lambda **all_of_them: given.append(all_of_them))
    def reserve(item: Item, count: int = 2) -> Hold:
        raise lost_reply()

    runtime = open_runtime(flow_of(lambda: reserve(Item("a"))))
    job = runtime.start("it", action_id="j")
    runtime.resolve(job.uncertain_effects[0].receipt_id, "applied", {"price": "12.50"})
    runtime.undo("j")
    assert given == [{"item": Item("a"), "count": 2, "result": Hold(price=Decimal("12.50"))}]


def test_an_effect_that_could_not_be_undone_is_not_performed(open_runtime):
    log = []
    reserve = effect(lambda lock: log.append("reserve"), compensate=lambda lock: None)
    job = open_runtime(flow_of(lambda: reserve(threading.Lock()))).start("it")
    assert (job.phase, log) == ("needs_review", []) and "could not be undone" in job.error.message


@pytest.mark.parametrize(
    ("undo", "message"),
    [
        (lambda sku: None, "takes 'sku', but can take only item, result"),
        (lambda self, item: None, "takes 'self'"),
        (lambda item, /: None, "by name"),
        (lambda *items: None, "by name"),
        (lambda: (yield), "generator"),
        (ship, "needs approval"),
        ("release", "not a str"),
    ],
)
def test_an_undo_that_could_not_be_called_is_refused_at_declaration(undo, message):
    def reserve(item: str) -> str:
        """Reserve."""

    for target in (reserve, tool("reserve")(reserve))[: 1 if "self" in message else 2]:
        with pytest.raises(TypeError, match=message):
            effect(compensate=undo)(target)


def test_an_undo_that_is_made_inside_a_step_is_refused(open_runtime):
    runtime = open_runtime(flow_of(lambda: effect(lambda: None, compensate=lambda: None)))
    assert runtime.start("it", action_id="j").error.type == "TypeError"
    assert "no later process could find it" in runtime.inspect("j").timeline[-1].error.text
