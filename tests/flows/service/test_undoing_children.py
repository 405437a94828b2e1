"""Undoing a job reaches its children, whether they have completed, have failed or are running."""

import pytest
from crewai.flow.flow import Flow, listen, start

from crewledger.flows import ChildFailed, Conflict, Runtime, current_job, effect
from crewledger.flows.model.principal import local_principal
from crewledger.flows.service import children
from crewledger.flows.testing import happened, sweep

log, broken = [], {}


def release(item):
    if error := broken.get(f"release {item}"):
        happened("request")
        raise error
    log.append(f"-{item}")
    happened(f"released {item}")


@effect(compensate=release)
def reserve(item):
    log.append(item)
    happened(f"reserved {item}")
    return len(log)


@effect
def mail(item):
    log.append(f"mail {item}")


class Trip(Flow):
    """Reserves `before`, has a child for each of its `legs`, reserves `after`, and then does as `then` says."""

    @start()
    def book(self):
        for item in self.state.get("before", ""):
            reserve(item)
        if self.state.get("mail"):
            mail(self.state["before"])
        current_job().map("trip", self.state.get("legs", []), concurrency=self.state.get("at_once", 1))
        for item in self.state.get("after", ""):
            reserve(item)

    @listen(book)
    def finish(self):
        if error := broken.get(self.state.get("then")):
            raise error
        if self.state.get("then") == "wait":
            current_job().wait_for("go")


@pytest.fixture
def runtime(request, tmp_path):
    log.clear(), broken.clear()
    broken.update(fail=ValueError, denied=PermissionError)
    store = request.getfixturevalue("connect")() if "connect" in request.fixturenames else tmp_path / "state"
    with Runtime({"trip": Trip}, store) as opened:
        yield opened


@pytest.mark.usefixtures("connect")
def test_completed_children_and_theirs_are_undone_in_their_place_and_a_fork_does_them_anew(runtime):
    legs = [{"before": "b", "mail": True}, {"before": "c", "legs": [{"before": "d"}], "after": "e"}]
    job = runtime.start("trip", {"before": "a", "legs": legs, "after": "f", "then": "fail"}, action_id="j")
    assert " ".join(log) == "a b mail b c d e f -f -e -d -c -b -a"
    assert (job.status, job.compensation.status, len(job.compensation.undos)) == ("failed", "done", 6)
    assert [(each.status, each.undoable) for each in runtime.list(parent="j")] == [("completed", False)] * 2
    assert [each.name for each in runtime.preview_fork("j")] == ["reserve", "map trip", "reserve"]
    log.clear(), broken.clear()
    assert (runtime.fork("j").status, " ".join(log)) == ("completed", "a b c d e f")


def test_a_cancel_undoes_the_running_child_first_and_then_the_rest(runtime):
    runtime.start("trip", {"legs": [{"before": "a"}, {"before": "b", "then": "wait"}]}, action_id="j")
    assert runtime._service.prune(local_principal(), 1e-9).pruned == 0
    job = runtime.cancel("j")
    assert (job.status, job.compensation.status, log) == ("cancelled", "done", ["a", "b", "-b", "-a"])
    assert runtime._service.prune(local_principal(), 1e-9).pruned == 3


@pytest.mark.parametrize("then", ["fail", "denied"])
def test_a_failed_child_takes_its_siblings_with_it_once_no_resume_can_help(runtime, then):
    job = runtime.start("trip", {"legs": [{"before": "a"}, {"before": "b", "then": then}]}, action_id="j")
    if then == "denied":
        assert (job.error.type, job.undoable, log) == (ChildFailed.__name__, True, ["a", "b"])
        job = runtime.undo("j")
    assert (job.compensation.status, log) == ("done", ["a", "b", "-b", "-a"])


def test_a_child_that_completes_just_as_its_parent_is_cancelled_is_undone(runtime, monkeypatch):
    runtime.start("trip", {"legs": [{"before": "a", "then": "wait"}]}, action_id="j")
    [child] = runtime.list(parent="j")
    with monkeypatch.context() as patched:
        patched.setattr(children, "advance", lambda *_: [])
        assert runtime.signal(child.action_id, "go", None).status == "completed"
        assert runtime._jobs.request_stop("j", "cancel").status == "cancelled"
    children.advance_all(runtime._jobs)
    assert (runtime.recover("j").compensation.status, log) == ("done", ["a", "-a"])


def test_an_uncertain_undo_of_a_childs_effect_is_resolved_through_the_parent(runtime):
    broken["release a"] = TimeoutError
    job = runtime.start("trip", {"legs": [{"before": "a"}], "then": "fail"}, action_id="j")
    assert [undo.status for undo in job.compensation.undos] == ["uncertain"]
    broken.clear()
    runtime.resolve(job.uncertain_effects[0].receipt_id, "not_applied")
    assert (runtime.recover("j").compensation.status, log) == ("done", ["a", "-a"])


def test_children_are_not_undone_under_a_fork_that_keeps_them(runtime):
    runtime.start("trip", {"legs": [{"before": "a"}], "then": "denied"}, action_id="j")
    assert [each.name for each in runtime.preview_fork("j", from_step="book")] == ["map trip"]
    broken.clear()
    assert runtime.fork("j", action_id="fork").status == "completed"
    with pytest.raises(Conflict, match="its fork 'fork'"):
        runtime.undo("j")


class Doomed(Flow):
    @start()
    def book(self):
        current_job().map("trip", [{"before": "a"}, {"before": "b"}], concurrency=1)
        raise ValueError


@pytest.mark.slow
def test_a_kill_between_the_undos_of_children_repeats_and_loses_nothing():
    report = sweep(Doomed, crews={"trip": Trip}, expect="failed", points="after-receipt:release*", waits=False)
    assert [outcome.verdict for outcome in report.outcomes] == ["recovered"] * 2
