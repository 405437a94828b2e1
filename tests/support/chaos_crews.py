"""The chaos run's registry: the stock crews, a Flow with declared effects in parallel steps, and a plain Flow."""

import asyncio

from crewai.flow.flow import Flow, and_, listen, start

from crewledger.flows import effect, resumable
from support import stock_crews


@effect(operation_id=lambda name: name)
def deliver(name: str) -> str:
    return stock_crews.effect(name)


@resumable
class Branches(Flow):
    @start()
    def begin(self):
        return stock_crews.crew_of("{a}").kickoff({"a": self.state["a"]}).raw

    @listen(begin)
    def left(self):
        self.state["left"] = deliver(f"{self.state['tag']}-left")

    @listen(begin)
    async def right(self):
        self.state["right"] = await asyncio.to_thread(deliver, f"{self.state['tag']}-right")

    @listen(and_(left, right))
    def join(self):
        return f"{self.state['left']} {self.state['right']}"


class Plain(Flow):
    """Declares nothing, and its steps make no contact of their own."""

    @start()
    def first(self):
        self.state["first"] = stock_crews.crew_of("{a}").kickoff({"a": self.state["a"]}).raw

    @listen(first)
    def second(self):
        return self.state["first"] + stock_crews.crew_of("{a}").kickoff({"a": self.state["b"]}).raw


def crews():
    return stock_crews.crews() | {"branches": Branches, "plain": Plain}
