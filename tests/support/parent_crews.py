"""A registry whose jobs start child jobs, under limits that would let only one job at a time execute."""

from __future__ import annotations

from crewai.flow.flow import Flow, start

from crewledger.flows import Entry, Policy, current_job
from support import stock_crews


class Parent(Flow):
    """With `announce` it makes contact first, and so waits in place."""

    @start()
    def fan_out(self) -> list[str]:
        if name := self.state.get("announce"):
            stock_crews.effect(name)
        outputs = current_job().map(self.state["of"], self.state["inputs"], concurrency=2)
        return [output["raw"] for output in outputs]


crews = {
    "one": stock_crews.crews()["one"],
    "parent": Entry(Parent, policy=Policy(max_concurrency=1, max_concurrency_per_key=1)),
}
