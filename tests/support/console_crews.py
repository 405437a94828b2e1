"""The registry of the console's tests: all that an operator meets, and the demo."""

from __future__ import annotations

from pathlib import Path

from crewai.flow import Flow, human_feedback, listen, start

from crewledger.flows import Entry, Policy, Retry, current_job, demo, effect, read_only
from crewledger.flows.testing import ScriptedModel
from crewledger.receipts import NotApplied
from support import operated_crews, stock_crews


class Review(Flow):
    @start()
    @human_feedback("Publish this?", emit=["publish", "discard"], llm=ScriptedModel("discard"))
    def draft(self) -> str:
        return "Otters hold hands while they sleep."

    @listen("publish")
    def put_out(self) -> str:
        return f"published with {self.last_human_feedback.feedback}"

    @listen("discard")
    def drop(self) -> str:
        return "discarded"


@effect
def pay(name: str) -> str:
    return stock_crews.effect(name)


class Instalments(Flow):
    """One step's name comes up twice, each time with a payment."""

    @start()
    def both(self) -> list[str]:
        return [Instalment().kickoff({"name": f"{self.state['name']}-{number}"}) for number in (1, 2)]


class Instalment(Flow):
    @start()
    def charge(self) -> str:
        return pay(self.state["name"])


@read_only
def look_up(row: int) -> int:
    return row


class Long(Flow):
    @start()
    def scan(self) -> int:
        return sum(look_up(row) for row in range(2000))

    @listen(scan)
    def confirm(self) -> str:
        return f"2000 rows, and you said {self.ask('Done?')}"


class Failing(Flow):
    @start()
    def fail(self) -> None:
        raise (ConnectionError if self.state.get("transient") else KeyError)("<b>no such shelf</b>")


class Drifting(Flow):
    """Pays and fails. Once the test has made a file of this name, it would pay something else."""

    @start()
    def charge(self) -> None:
        is_fixed = Path(self.state["name"]).exists()
        pay(f"{self.state['name']}-{'new' if is_fixed else 'old'}")
        if not is_fixed:
            raise KeyError("no such price")


class Sleeper(Flow):
    @start()
    def nap(self) -> None:
        current_job().sleep(3 * 24 * 3600)


class Held(Flow):
    @start()
    def post_and_ask(self) -> str | None:
        stock_crews.effect(self.state["name"])
        return self.ask("Was that right?")


def unbook(name: str) -> None:
    """Fails until the test makes a file of this name."""
    if not Path(name).exists():
        raise NotApplied


@effect(compensate=unbook)
def book(name: str) -> str:
    return name


class Booking(Flow):
    @start()
    def book_and_fail(self) -> None:
        book(self.state["name"])
        raise KeyError("no such hotel")


crews = {
    **operated_crews.crews,
    **demo.registry,
    "review": Review,
    "instalments": Instalments,
    "held": Held,
    "booking": Booking,
    "long": Long,
    "failing": Failing,
    "retrying": Entry(Failing, version="7", policy=Policy(retry=Retry(first_delay=600))),
    "drifting": Drifting,
    "sleeper": Sleeper,
}
