import asyncio
from collections import Counter

import pytest
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, start
from crewai.tools import tool

from crewledger.flows import ChildFailed, Conflict, Entry, Policy, Retry, Runtime, current_job, effect, transient
from crewledger.flows.model.job_filter import JobFilter
from crewledger.flows.model.principal import Principal
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.service import admission
from crewledger.flows.testing import ScriptedModel, call
from crewledger.receipts.support.procedure import drive
from support.flows import flow_of
from support.stepping import Stepper


@transient
class Outside:
    def __init__(self):
        self.done, self.tried, self.broken = Counter(), Counter(), {}


@pytest.fixture
def outside():
    return Outside()


@pytest.fixture(autouse=True)
def leave_memory_at_once(monkeypatch):
    monkeypatch.setattr("crewledger.flows.engine.waiter.GATHER_SECONDS", 0.01)


def numbers(count, **more):
    return [{"n": n, **more} for n in range(count)]


def raws(outputs):
    return [output and output["raw"] for output in outputs]


@pytest.fixture
def submit(store, outside):
    @effect(compensate=lambda n: outside.done.subtract([n]))
    def reserve(n):
        outside.done[n] += 1

    @effect
    def pay(n):
        outside.done[n] += 1

    @effect(approval=True)
    def refund():
        pass

    class Child(Flow):
        @start()
        def work(self):
            n = self.state["n"]
            outside.tried[n] += 1
            (reserve if self.state.get("undoable") else pay)(n)
            ScriptedModel().call("Hello.")
            if trouble := outside.broken.get(n):
                trouble()
            if self.state.get("then") == "wait":
                current_job().wait_for("go")
            if self.state.get("then") == "refund":
                refund()
            return n * n

    class Middle(Flow):
        @start()
        def work(self):
            return raws(current_job().map(self.state["of"], self.state["inputs"], concurrency=1))

    def submit_(step, policy=None, **request):
        child = Entry(Child, policy=Policy(retry=Retry(max_attempts=2, first_delay=0.001)))
        registry = {"parent": Entry(flow_of(step), policy=Policy(**policy or {})), "child": child, "middle": Middle}
        stepper = Stepper(store, registry)
        stepper.submit("parent", "job", **request)
        return stepper

    return submit_


def mapping(inputs, crew_id="child", **options):
    return lambda: raws(current_job().map(crew_id, inputs, **options))


def raising(error):
    def trouble():
        raise error

    return trouble


def children(stepper, parent="job"):
    return stepper.jobs.states.page(JobFilter(parent=parent), limit=1000)[::-1]


def settle(stepper):
    while queued := stepper.queued():
        stepper.attempt(queued[0])


def cancel(stepper, action_id):
    return drive(stepper.service.cancel(stepper.who, action_id, None, seconds=60, wait=lambda: settle(stepper)))


def test_children_run_so_many_at_a_time_and_their_outputs_come_back_in_order(submit, connect, outside):
    options = StartOptions(tags={"team": "a"}, priority=3, concurrency_key="acme", session_id="s")
    stepper = submit(mapping(numbers(5), concurrency=2), options=options)
    job = stepper.attempt("job")
    assert (job.phase, job.owner, job.view().waiting_for[0]["kind"]) == ("waiting", None, "jobs")
    for left in (2, 2, 2, 2, 1):
        queued = stepper.queued()
        assert len(queued) == left
        stepper.attempt(queued[-1])
    job = stepper.finish("job")
    assert (job.output["raw"], job.attempt, outside.done) == ('["0","1","4","9","16"]', 2, Counter(range(5)))
    assert (job.children.total, job.children.completed, job.own_tokens) == (5, 5, 0)
    assert job.usage.total_tokens == job.output["token_usage"]["total_tokens"] == 75
    inherited = options.model_copy(update={"session_id": None})
    assert [(c.view().parent, c.options, c.started_by) for c in children(stepper)] == [
        ("job", inherited, job.started_by)
    ] * 5


def test_maps_side_by_side_and_equal_maps_each_have_their_own_children(submit, outside):
    async def step():
        job = current_job()
        both = await asyncio.gather(job.map_async("child", numbers(2)), job.map_async("child", [{"n": 3}]))
        return [*map(raws, both), raws(await job.map_async("child", numbers(2))), await job.map_async("child", [])]

    assert submit(step).finish("job").output["raw"] == '[["0","1"],["9"],["0","1"],[]]'
    assert outside.done == {0: 2, 1: 2, 3: 1}


@pytest.mark.parametrize("child_first", [False, True])
def test_a_failed_child_is_named_and_a_resume_runs_only_that_one(submit, outside, child_first):
    outside.broken[1] = raising(ValueError("secret"))
    stepper = submit(mapping(numbers(3), concurrency=1))
    job, failed = stepper.finish("job"), children(stepper)[1]
    assert (job.stage, job.error.type, job.error.resumable, job.children.failed) == ("failed", "ChildFailed", True, 1)
    assert failed.action_id in job.error.message and "secret" not in job.error.message
    outside.broken.clear()
    for action_id in [failed.action_id, "job"][not child_first :]:
        stepper.service.resume(stepper.who, action_id)
        job = stepper.finish(action_id)
    assert (job.output["raw"], job.usage.total_tokens) == ('["0","1","4"]', 45)
    assert (outside.tried, outside.done) == ({0: 1, 1: 2, 2: 1}, Counter(range(3)))


def test_children_retry_and_their_parent_does_not(submit, outside):
    outside.broken[0] = raising(ConnectionError)
    job = submit(mapping(numbers(1))).finish("job")
    assert (job.stage, job.error.failure_class, job.attempt, outside.tried[0]) == ("failed", "transient", 2, 2)


def test_a_parent_may_go_on_without_its_failed_children(submit, outside):
    outside.broken[0] = raising(ValueError)

    def step():
        try:
            current_job().map("child", numbers(2))
        except ChildFailed as error:
            return raws(error.outputs + current_job().map("child", [{"n": 2}])), len(error.failed)

    assert submit(step).finish("job").output["raw"] == '[[null,"1","4"],1]'
    assert outside.tried == Counter(range(3))


def test_resuming_the_parent_waives_no_review_of_a_child(submit, outside):
    outside.broken[0] = effect(raising(ConnectionError))
    stepper = submit(mapping(numbers(1)))
    for _ in range(2):
        assert "needs review" in stepper.finish("job").error.message
        stepper.service.resume(stepper.who, "job")
    [child] = children(stepper)
    stepper.service.resolve(stepper.who, child.stopped_by[0], "applied")
    assert (stepper.finish("job").status, outside.tried[0]) == ("completed", 2)


def test_a_resume_in_bulk_enters_no_step_of_a_child_that_had_contact(submit, outside, tmp_path):
    outside.broken[0] = lambda: (tmp_path / "file").write_text("x") / 0
    stepper = submit(mapping(numbers(1)))
    admission.resume_seen(stepper.jobs, stepper.finish("job"), in_bulk=True)
    assert (stepper.finish("job").stage, outside.tried[0]) == ("failed", 1)
    stepper.service.resume(stepper.who, "job")
    assert (stepper.finish("job").stage, outside.tried[0]) == ("failed", 2)


def family(stepper):
    [middle] = children(stepper)
    return [stepper.get("job"), middle, *children(stepper, middle.action_id)]


NESTED = [{"of": "child", "inputs": numbers(3, then="wait")}] * 2


@pytest.mark.parametrize("crash", [False, True])
def test_a_cancel_reaches_children_and_theirs(submit, crash):
    settle(stepper := submit(mapping(NESTED, "middle", concurrency=1)))
    if crash:
        stepper.jobs.request_stop("job", "cancel")
        for _ in range(3):
            stepper.queued()
    else:
        cancel(stepper, "job")
    assert [job.status for job in family(stepper)] == ["cancelled"] * 3
    assert (stepper.queued(), stepper.queued()) == ([], [])


def test_a_cancel_undoes_the_children_however_they_stand(submit, outside):
    outside.broken[1] = raising(PermissionError)
    inputs = [{"n": 0, "undoable": True}, {"n": 1, "undoable": True}, {"n": 2, "undoable": True, "then": "wait"}]
    settle(stepper := submit(mapping(inputs)))
    assert cancel(stepper, "job").status == "cancelled"
    settle(stepper)
    assert outside.done == {0: 0, 1: 0, 2: 0}


def test_a_parent_that_had_contact_waits_in_place_even_where_no_job_is_to_be_held(tmp_path):
    def step():
        with (tmp_path / "log").open("a") as log:
            log.write("x")
        return raws(current_job().map("child", [{}]))

    registry = {"parent": flow_of(step), "child": flow_of(lambda: "done")}
    with Runtime(registry, tmp_path / "state", max_held_jobs=0, background=False, max_concurrency=1) as runtime:
        assert (runtime.start("parent").output["raw"], (tmp_path / "log").read_text()) == ('["done"]', "x")


def test_an_agent_that_calls_a_failed_tool_again_starts_its_children_only_once(submit, outside):
    outside.broken[0] = raising(ValueError)

    @tool
    def fan_out() -> str:
        """Start the work."""
        return str(current_job().map("child", numbers(2)))

    def step():
        llm = ScriptedModel([call("fan_out"), call("fan_out"), "Gave up."])
        agent = Agent(role="r", goal="g", backstory="b", llm=llm, tools=[fan_out])
        return Crew(agents=[agent], tasks=[Task(description="Go.", expected_output="t", agent=agent)]).kickoff().raw

    stepper = submit(step)
    with Runtime(stepper.registry, stepper.jobs, background=False) as runtime:
        assert (runtime.recover("job").output["raw"], outside.done) == ("Gave up.", {0: 1, 1: 1})


def test_a_timeout_stops_children_and_theirs_so_that_a_resume_goes_on(submit, connect, outside):
    inputs = [{"of": "child", "inputs": numbers(1, then="wait")}]
    settle(stepper := submit(mapping(inputs, "middle"), timeout_ms=600_000))
    stepper.jobs.states.change("job", "test", lambda job, _: setattr(job, "deadline", 1) or [])
    stepper.jobs.request_stop("job", "timeout")
    for _ in range(4):
        stepper.queued()
    assert [job.error.type for job in family(stepper)] == ["TimeoutError", "Interrupted", "Interrupted"]
    stepper.service.resume(stepper.who, "job")
    for _ in range(4):
        settle(stepper)
    stepper.service.signal(stepper.who, family(stepper)[-1].action_id, "go", None)
    assert (stepper.finish("job").status, outside.done) == ("completed", {0: 1})


@pytest.mark.parametrize("budget", [{"max_tokens": 30}, {"max_model_calls": 2}])
@pytest.mark.parametrize("nested", [False, True])
def test_no_child_starts_once_the_budget_is_spent(submit, outside, budget, nested):
    step = mapping([{"of": "child", "inputs": numbers(4)}], "middle") if nested else mapping(numbers(4), concurrency=1)
    stepper = submit(step, budget)
    job = stepper.finish("job")
    assert ("BudgetExceeded" in job.error.type + job.error.message, job.usage.total_tokens) == (True, 30)
    assert outside.done == {0: 1, 1: 1}
    stepper.registry.entries["parent"] = Entry(flow_of(step))
    stepper.service.resume(stepper.who, "job")
    assert (stepper.finish("job").usage.total_tokens, outside.done) == (60, Counter(range(4)))


def test_a_fork_keeps_finished_children_and_forks_the_others(submit, connect, outside):
    settle(stepper := submit(mapping([{"n": 1}, {"n": 2, "then": "wait"}, {"n": 3}], concurrency=1)))
    cancel(stepper, "job")
    stepper.service.fork(stepper.who, "job", "fork")
    for _ in range(2):
        settle(stepper)
    stepper.service.signal(stepper.who, children(stepper, "fork")[0].action_id, "go", None)
    for action_id in ("fork", stepper.finish("fork") and stepper.service.fork(stepper.who, "fork").action_id):
        job = stepper.finish(action_id)
        assert (job.output["raw"], job.usage.total_tokens) == ('["1","4","9"]', 45)
    assert outside.done == {1: 1, 2: 1, 3: 1}


def test_a_parent_needs_nothing_of_a_completed_child_and_erasing_it_erases_them(submit, connect):
    settle(stepper := submit(mapping([{"n": 1}, {"n": 2}, {"n": 3, "then": "wait"}])))
    first, second, third = (child.action_id for child in children(stepper))
    stepper.service.archive(stepper.who, first)
    assert stepper.service.erase(stepper.who, second).parent == "job"
    with pytest.raises(Conflict, match="running"):
        stepper.service.archive(stepper.who, "job")
    stepper.service.signal(stepper.who, third, "go", None)
    assert stepper.finish("job").output["raw"] == '["1","4","9"]'
    assert stepper.service.erase(stepper.who, "job").children == [first, second, third]
    assert stepper.get(third).content_removed == "erased"
    assert not stepper.jobs.database.read("SELECT 1 FROM map_items")


def test_children_have_the_limits_of_the_caller(submit):
    ann = Principal(name="ann", roles=("caller", "approver"), crews=("parent", "child"))
    settle(stepper := submit(mapping(numbers(1, then="refund")), who=ann))
    [approval] = stepper.service.approvals(ann).approvals
    with pytest.raises(Exception, match="started"):
        stepper.service.decide(ann, approval.approval_id, "approved", approval.payload_hash)
    stepper.submit(
        "middle", "other", {"of": "child", "inputs": [{}]}, who=ann.model_copy(update={"crews": ("middle",)})
    )
    assert stepper.attempt("other").error.message.endswith("no crew with the id 'child'; this job can start middle")


def test_a_replay_with_other_inputs_starts_no_second_set_of_children(submit, outside):
    job = submit(lambda: current_job().map("child", [{"n": outside.tried.total()}])).finish("job")
    assert (job.stage, job.error.type, len(outside.done)) == ("needs_review", "ReplayDrift", 1)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (mapping([{}], "nobody"), "no crew with the id 'nobody'"),
        (mapping([{}], 5), "crew_id"),
        (mapping([{}] * 10_001), "at most 10000 inputs"),
        (mapping(iter(dict, None)), "at most 10000 inputs"),
        (mapping({"n": 1}), "not a dict"),
        (mapping([{}, "text"]), "inputs[1]"),
        (mapping([{"n": float("nan")}]), "inputs[0]"),
        (mapping([{"n": "x" * 2**20}]), "inputs[0]"),
        (mapping([{}], concurrency=0), "concurrency"),
    ],
)
def test_bad_arguments_are_named_and_start_nothing(submit, step, words):
    stepper = submit(step)
    assert words in stepper.attempt("job").error.message
    assert children(stepper) == []


def test_nesting_has_a_limit(submit, monkeypatch):
    monkeypatch.setattr("crewledger.flows.model.children.MAX_DEPTH", 2)
    stepper = submit(mapping([{}], "parent"))
    assert stepper.finish("job").error.type == "ChildFailed"
    assert "nest at most 2 deep" in family(stepper)[-1].error.message


def test_a_child_whose_id_another_job_has_taken_fails_and_leaves_that_job_alone(submit, outside):
    stepper = submit(mapping(numbers(2), concurrency=1))
    stepper.attempt("job")
    stepper.submit("child", children(stepper)[0].action_id[:-1] + "1", {"n": 7})
    assert "another job has taken its id" in stepper.finish("job").error.message
    assert outside.done == {0: 1, 7: 1}
