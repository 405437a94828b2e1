"""A Flow that lasts: it reserves stock, waits to be paid, ships once a person approves, and can take it all back."""

from __future__ import annotations

from crewai.flow.flow import Flow, listen, start
from pydantic import BaseModel

from crewledger.flows import current_job, effect
from crewledger.flows.demo.outside import happen

_DAY = 24 * 3600


def release_stock(order: str) -> None:
    happen(effect="release", order=order)


@effect(compensate=release_stock)
def reserve_stock(order: str) -> str:
    happen(effect="reserve", order=order)
    return f"Reserved for {order}"


@effect(operation_id=lambda order: f"ship:{order}", approval=True)
def ship_parcel(order: str) -> str:
    happen(effect="ship", order=order)
    return f"Shipped {order}"


class Order(BaseModel):
    order: str = "ORD-20077"


class DemoOrdering(Flow[Order]):
    @start()
    def reserve(self) -> None:
        reserve_stock(self.state.order)

    @listen(reserve)
    def await_payment(self) -> None:
        current_job().wait_for("paid", timeout=_DAY)

    @listen(await_payment)
    def pack(self) -> None:
        current_job().sleep(1)

    @listen(pack)
    def ship(self) -> str:
        return ship_parcel(self.state.order)
