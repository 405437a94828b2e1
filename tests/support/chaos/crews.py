"""The chaos run's registry: the stock crews, and Flows with parallel steps, with no declarations, and with waits."""

import asyncio

from crewai.flow.flow import Flow, and_, listen, router, start

from crewledger.flows import Entry, Policy, Retry, current_job, effect, read_only, resumable
from support import stock_crews
from support.chaos.orders import CHILD_PLANS, SLEEP_SECONDS
from support.undoing_crews import reserve, ship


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


@read_only
def look_up(name: str) -> str:
    return stock_crews.effect(f"{name}-flaky")


class Waits(Flow):
    """For each entry of its plan: reserves something, waits in that way, and tells the world what it was given."""

    @start("again")
    def one_round(self):
        job, done = current_job(), self.state.get("done", 0)
        name, given = f"{self.state['tag']}-{done}", ""
        reserve(name)
        match self.state["plan"][done]:
            case "approval" | "rejection":
                ship(name)
            case "feedback":
                given = self.ask(name)
            case "timer":
                job.sleep(SLEEP_SECONDS)
            case "signal":
                given = job.wait_for(name) + job.wait_for(name)
            case "jobs":
                job.map("waits", [{"tag": f"{name}-{n}", "plan": plan} for n, plan in enumerate(CHILD_PLANS)])
            case "retry":
                look_up(name)
            case "cancel":
                job.wait_for("nothing")
            case "failure":
                raise ValueError(name)
        deliver(f"{name}-after{given}")
        self.state["done"] = done + 1

    @router(one_round)
    def decide(self):
        return "again" if self.state["done"] < len(self.state["plan"]) else "enough"


def crews():
    waits = Entry(Waits, policy=Policy(retry=Retry(first_delay=0.1)))
    return stock_crews.crews() | {"branches": Branches, "plain": Plain, "waits": waits}
