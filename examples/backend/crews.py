"""What the crewledger server runs for the backend in app.py: a refund that a person confirms."""

from __future__ import annotations

from crewai.flow.flow import Flow, listen, start
from pydantic import BaseModel

from crewledger.flows import effect


@effect(operation_id=lambda order: f"refund:{order}")
def pay_back(order: str, cents: int) -> str:
    # The call to the payment provider goes here.
    return f"Refunded {cents} cents of order {order}."


class Claim(BaseModel):
    order: str = ""
    cents: int = 0


class Refund(Flow[Claim]):
    @start()
    def confirm(self) -> bool:
        return self.ask(f"Refund {self.state.cents} cents of order {self.state.order}?") == "yes"

    @listen(confirm)
    def settle(self, confirmed: bool) -> str:
        return pay_back(self.state.order, self.state.cents) if confirmed else "Declined."


registry = {"refund": Refund}
