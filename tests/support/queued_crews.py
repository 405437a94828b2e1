"""A registry with limits on its queue, and a schedule. Each job tells the world when it runs."""

from __future__ import annotations

from crewai.flow.flow import Flow, start

from crewledger.flows import Entry, Policy, Schedule, current_job, effect
from crewledger.flows.testing import ScriptedModel
from support import stock_crews

arrive = effect(idempotent=True)(stock_crews.effect)


class Arrives(Flow):
    @start()
    def work(self) -> None:
        arrive(current_job().action_id)


class Asks(Flow):
    @start()
    def work(self) -> None:
        arrive(current_job().action_id)
        ScriptedModel("Done.", model="scarce").call("Hello")


crews = {
    "throttled": Entry(Asks, policy=Policy(requests_per_minute={"scarce": 1})),
    "plain": Arrives,
    "limited": Entry(Arrives, policy=Policy(max_concurrency=2, max_concurrency_per_key=1)),
}
scheduled = crews | {"ticks": Entry(Arrives, schedules=[Schedule("tick", "* * * * * *")])}
