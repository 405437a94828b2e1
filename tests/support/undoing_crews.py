"""A registry whose Flow reserves two things and then asks to ship them."""

from __future__ import annotations

from crewai.flow.flow import Flow, listen, start

from crewledger.flows import Rejected, effect
from support import stock_crews


def release(name: str) -> None:
    stock_crews.effect(f"{name}-released")


@effect(compensate=release)
def reserve(name: str) -> str:
    return stock_crews.effect(name)


@effect(approval=True)
def ship(name: str) -> str:
    return stock_crews.effect(f"{name}-shipped")


@effect
def wire(name: str) -> str:
    stock_crews.effect(f"{name}-wired")
    raise TimeoutError


class Order(Flow):
    @start()
    def hold(self) -> None:
        for item in "ab":
            reserve(f"{self.state['tag']}-{item}")

    @listen(hold)
    def send(self) -> str:
        if self.state.get("wire"):
            return repr(wire(self.state["tag"]))
        try:
            return ship(self.state["tag"])
        except Rejected as rejection:
            return f"kept: {rejection.note}"


crews = {"order": Order}
