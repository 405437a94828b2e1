import time
import uuid
from collections import Counter
from datetime import timedelta
from email.utils import formatdate

import httpx
import pytest
from crewai.flow.flow import Flow, start
from hypothesis import given
from hypothesis import strategies as st

from crewledger.flows import Entry, Policy, RegistryError, Retry, effect, read_only, resumable, transient
from crewledger.flows.engine.failures import retry_after
from crewledger.flows.model.principal import SYSTEM
from crewledger.flows.testing import ScriptedModel
from support.flows import flow_of
from support.stepping import Stepper

QUICK = Retry(max_attempts=3, first_delay=0.001)
SLOW = Retry(first_delay=600)


@transient
class Service:
    """Each call fails as many times as `down` says."""

    def __init__(self):
        self.calls, self.down = Counter(), Counter()

    def use(self, name):
        self.calls[name] += 1
        if self.calls[name] <= self.down[name]:
            raise ConnectionError(name)
        return name


@pytest.fixture
def service():
    return Service()


@pytest.fixture
def submit(store):
    def submit_(step, retry=None, policy=None, declared=False, **request):
        class Declared(Flow):
            @start()
            @resumable
            def work(self):
                return step()

        flow = Declared if declared else flow_of(step)
        stepper = Stepper(store, {"it": Entry(flow, policy=Policy(retry=retry, **policy or {}))})
        stepper.submit("it", "job", **request)
        return stepper

    return submit_


def test_a_retry_repeats_no_effect_and_no_finished_model_call(submit, service):
    service.down["second"] = 2

    @effect
    def pay():
        return service.use("pay")

    def step():
        ScriptedModel([lambda _: service.use("first")]).call("One.")
        pay()
        return ScriptedModel([lambda _: service.use("second")]).call("Two.")

    stepper = submit(step, QUICK)
    job = stepper.finish("job")
    assert (job.status, job.attempt, job.output["raw"], job.waived) == ("completed", 3, "second", [])
    assert service.calls == {"first": 1, "pay": 1, "second": 3}
    notes = [entry for entry in stepper.service.timeline(stepper.who, "job") if entry.kind == "note"]
    assert [entry.name for entry in notes] == ["failure", "retry"] * 2
    assert [entry.arguments["failures"] for entry in notes[1::2]] == [1, 2]
    assert "failed" not in [event.name for event in stepper.jobs.events(job)]


def test_the_view_says_what_failed_and_when_and_a_resume_tries_at_once(submit, connect, service):
    service.down["a"] = 2
    stepper = submit(lambda: service.use("a"), SLOW)
    for _ in range(2):
        job = stepper.attempt("job")
        [wait] = job.view().waiting_for
        assert (job.status, job.phase, job.owner, job.error, stepper.queued()) == ("running", "waiting", None, None, [])
        assert (wait["kind"], wait["failures"], wait["error"]["type"]) == ("retry", 1, "ConnectionError")
        assert 590 < job.retry_wait.due_at - time.time() <= 600
        assert stepper.service.resume(stepper.who, "job").phase == "queued"
    assert stepper.finish("job").status == "completed"
    trail = stepper.service.audit(stepper.who).entries
    assert [entry.actor != SYSTEM for entry in trail if entry.action == "resumed"] == [True, True]


@pytest.mark.parametrize(
    ("attended", "retry", "error", "phase"),
    [
        (False, None, ConnectionError, "waiting"),
        (True, None, ConnectionError, "done"),
        (True, SLOW, ConnectionError, "waiting"),
        (False, Retry(max_attempts=1), ConnectionError, "done"),
        (False, None, ValueError, "done"),
        (False, None, PermissionError, "done"),
    ],
)
def test_which_jobs_retry(submit, attended, retry, error, phase):
    def step():
        raise error

    assert submit(step, retry, attended=attended).attempt("job").phase == phase


def test_retries_run_out_and_a_resume_gives_as_many_again(submit, service):
    service.down["a"] = 100
    stepper = submit(lambda: service.use("a"), QUICK)
    job = stepper.finish("job")
    assert (job.attempt, job.retries_spent, job.error.failure_class) == (3, True, "transient")
    assert "tried 3 times" in job.error.message
    assert not stepper.service.resume(stepper.who, "job").retries_spent
    assert stepper.finish("job").attempt == 6


def test_the_count_starts_again_when_the_job_gets_further(submit, service):
    service.down.update(a=2, b=2, c=2)
    look = read_only(lambda name: service.use(name))
    job = submit(lambda: [look(name) for name in "abc"], QUICK).finish("job")
    assert (job.status, job.attempt) == ("completed", 7)


def test_new_work_in_each_attempt_is_not_getting_further(submit):
    def step():
        ScriptedModel().call(f"Think of {uuid.uuid4().int}.")
        raise ConnectionError

    assert submit(step, QUICK).finish("job").attempt == 3


def test_an_error_that_later_work_was_built_on_is_not_retried_for_an_hour(submit, service):
    service.down["a"] = 1
    look, apologise = read_only(lambda: service.use("a")), effect(lambda: service.use("sorry"))

    def step():
        try:
            look()
        except ConnectionError:
            apologise()
            raise

    job = submit(step, Retry(first_delay=0.001)).finish("job")
    assert (job.status, job.attempt, service.calls) == ("failed", 2, {"a": 1, "sorry": 1})


@pytest.mark.parametrize("declared", [False, True])
def test_a_step_that_had_contact_is_entered_again_only_if_it_is_resumable(submit, tmp_path, declared):
    def step():
        with (tmp_path / "log").open("a") as log:
            log.write("x")
        raise ConnectionError

    job = submit(step, QUICK, declared=declared).finish("job")
    assert (job.stage, (tmp_path / "log").read_text()) == ("failed", "xxx" if declared else "x")
    assert declared or ("not retried" in job.error.message and "append to" in job.error.message)


@pytest.mark.parametrize(("idempotent", "stage", "calls"), [(False, "needs_review", 1), (True, "completed", 2)])
def test_an_uncertain_effect_is_tried_again_only_if_it_is_idempotent(submit, service, idempotent, stage, calls):
    service.down["pay"] = 1
    pay = effect(idempotent=idempotent)(lambda: service.use("pay"))
    assert (submit(lambda: pay(), QUICK).finish("job").stage, service.calls["pay"]) == (stage, calls)


def test_a_job_fails_with_its_own_error_if_its_timeout_would_come_first(submit, service):
    service.down["a"] = 1
    job = submit(lambda: service.use("a"), SLOW, timeout_ms=300_000).attempt("job")
    assert (job.stage, job.error.type) == ("failed", "ConnectionError")


def test_retries_count_towards_a_pause_and_wait_for_its_end(submit, service):
    service.down["a"] = 2
    stepper = submit(lambda: service.use("a"), QUICK, {"pause_after": 2, "pause_seconds": 600})
    for _ in range(3):
        stepper.service.resume(stepper.who, "job")
        job = stepper.attempt("job")
    assert (job.phase, job.attempt) == ("queued", 2)
    stepper.jobs.pauses.unpause()
    assert stepper.finish("job").status == "completed"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "120"}, 120),
        ({"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"Retry-After": lambda: formatdate(time.time() + 1000, usegmt=True)}, pytest.approx(1000, abs=60)),
        ({"Retry-After": "-5"}, 0),
        *[({"Retry-After": text}, None) for text in ("soon", "nan", "inf", "")],
        ({}, None),
    ],
)
def test_retry_after_is_read_from_a_response_anywhere_in_the_chain(headers, seconds):
    response = httpx.Response(429, headers={name: each() if callable(each) else each for name, each in headers.items()})
    error = RuntimeError()
    error.__cause__ = httpx.HTTPStatusError("", request=None, response=response)
    assert retry_after(error) == seconds


@given(st.integers(1, 10**6), st.floats(0.001, 100), st.floats(1, 100), st.none() | st.floats(0, 10**9))
def test_a_delay_keeps_to_its_bounds_and_to_what_the_provider_asks(failures, first, backoff, asked):
    delay = Retry(first_delay=first, backoff=backoff).delay(failures, asked)
    least = min(asked or 0, 3600)
    assert max(first, least) <= delay <= max(300, least * 1.2)


def test_the_default_delays_differ_and_last_about_an_hour():
    totals = {sum(map(Retry().delay, range(1, Retry().max_attempts))) for _ in range(20)}
    assert len(totals) == 20
    assert all(2800 < total < 4400 for total in totals)


def test_a_retry_policy_takes_timedeltas_and_names_what_is_wrong():
    assert Retry(first_delay=timedelta(minutes=10)).delay(1) == 600
    for bad in ({"max_attempts": 0}, {"first_delay": float("nan")}, {"max_delay": "5"}, {"backoff": 0.5}, {"x": 1}):
        with pytest.raises(RegistryError, match=next(iter(bad))):
            Retry(**bad)
    with pytest.raises(RegistryError, match="retry"):
        Policy(retry=3)
