"""The sweep's own count of what happened."""

from concurrent.futures import ThreadPoolExecutor

from crewai.flow.flow import Flow, start

from crewledger.flows import Runtime, effect
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.testing.observed_effects import Tally
from support.waiting import wait_until


@effect
def pay() -> str:
    raise AssertionError("the job was stopped first")


class Pays(Flow):
    @start()
    def step(self):
        return pay()


def test_an_effect_that_is_stopped_after_its_intent_counts_as_declined(tmp_path, monkeypatch):
    monkeypatch.setattr(Tally, "current", None)
    tally = Tally(tmp_path / "tally")
    tally.start()

    def observe(boundary):
        tally.note(boundary)
        if boundary.point == "after-intent":
            pool.submit(runtime.cancel, "job")
            wait_until(lambda: current_scope.get().run.control.halt)

    with Runtime({"it": Pays}, tmp_path / "state", observer=observe) as runtime, ThreadPoolExecutor() as pool:
        job = runtime.start("it", action_id="job")

    assert (job.status, job.uncertain_outcome) == ("cancelled", False)
    assert [fact.what for fact in tally.facts()] == ["entered", "declined"]
