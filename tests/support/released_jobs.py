"""A user's program, and the jobs that the first release leaves with it. Both releases import this module,
so each of its imports from crewledger must work in both.
"""

import asyncio
import importlib
import os
import signal
import sys
import traceback
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from uuid import UUID

import numpy
from crewai import Agent, Crew, Task
from crewai.flow import Flow, human_feedback, listen, router, start
from crewai.tools import BaseTool, tool
from pydantic import BaseModel

from crewledger.flows import Runtime, effect, idempotency_key, read_only, resumable
from crewledger.flows.testing import ScriptedModel, call
from crewledger.receipts import NotApplied, PayloadConflict

try:  # The names of release 0.1.0.
    from crewledger.flows.jobs import Jobs
    from crewledger.flows.request import Request

    PRELOAD = "crewledger.flows.preload"
except ImportError:
    from crewledger.flows.model.request import Request
    from crewledger.flows.service.jobs import Jobs

    PRELOAD = "crewledger.flows.runner.preload"


class World:
    """The outside world: a file for each job, with a line for each thing that happened."""

    folder = Path()
    job = ""
    #: The process is killed just before this happens, or with "after " in front just after.
    dies_at = None
    outage = False

    def do(self, fact):
        self._maybe_die(fact)
        with (self.folder / self.job).open("a") as log:
            log.write(f"{fact}\n")
        self._maybe_die(f"after {fact}")

    def facts(self):
        log = self.folder / self.job
        return Counter(log.read_text().splitlines() if log.exists() else [])

    def _maybe_die(self, point):
        if point == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)


world = World()


def turn(name, answer):
    def ask(_messages):
        world.do(f"model {name}")
        return answer

    return ask


def clerk(script, *tools):
    return Agent(role="Clerk", goal="Settle orders", backstory="Careful.", llm=ScriptedModel(script), tools=list(tools))


def task(description, agent, **more):
    return Task(description=description, expected_output="A line", agent=agent, **more)


@tool("refund")
def refund(order: str) -> str:
    """Refund an order."""
    world.do(f"refund {order}")
    return f"refunded {order}"


@tool("refund")
@effect(approval=True)
def gated_refund(order: str) -> str:
    """Refund an order."""
    world.do(f"refund {order}")
    return f"refunded {order}"


@tool("look_up")
@read_only
def look_up(order: str) -> str:
    """Find an order."""
    world.do("look up")
    return f"found {order}"


def support(refund=refund):
    agent = clerk(
        {
            "Tell the customer": [turn("tell", "Dear customer")],
            "Refund order": [
                turn("plan", call("look_up", order="A-1")),
                turn("decide", call("refund", order="A-1")),
                turn("sum up", "{results}"),
            ],
        },
        look_up,
        refund,
    )
    tasks = [task("Refund order {order}", agent, callback=log_task), task("Tell the customer", agent)]
    return Crew(agents=[agent], tasks=tasks)


def log_task(output):
    world.do("callback")


class Basket(BaseTool):
    name: str = "basket"
    description: str = "Add to the basket."
    prices: list[int] = []  # noqa: RUF012

    def _run(self, price: int) -> str:
        self.prices.append(price)
        world.do(f"add {price}")
        return f"total {sum(self.prices)}"


def shop():
    script = [turn(price, call("basket", price=price)) for price in (100, 20, 3)]
    agent = clerk([*script, "{results}"], Basket())
    return Crew(agents=[agent], tasks=[task("Fill the basket", agent)])


def reviewed():
    def draft(messages):
        world.do("model draft")
        return "short draft" if "Shorter" in str(messages) else "a long draft"

    agent = clerk([draft])
    return Crew(agents=[agent], tasks=[task("Draft a post", agent, human_input=True)])


class Tier(Enum):
    GOLD = "gold"


@dataclass
class Line:
    sku: str
    price: Decimal


class Cart(BaseModel):
    """Not a FlowState, so CrewAI derives a class from it, which the release stored under a module of its own."""

    lines: list[Line] = []
    tags: set[str] = set()
    due: date | None = None
    paid: str = ""


def find_charge(total):
    if not world.facts()[f"charge {total}"]:
        raise NotApplied
    return f"charged {total}"


@effect(reconcile=find_charge)
def charge(total):
    world.do(f"charge {total}")
    return f"charged {total}"


@effect(approval=True)
def ship(cart):
    world.do(f"ship {len(cart.lines)}")
    return cart


@effect
def use_coupon():
    world.do("coupon refused")
    raise NotApplied("expired")


@effect(idempotent=True)
def notify(text):
    world.do("notify")
    world.do(f"key {idempotency_key()}")
    world.do("notified")


class Checkout(Flow[Cart]):
    @start()
    def fill(self):
        world.do("fill")
        self.state.lines += [Line("a", Decimal("100.5")), Line("b", Decimal("22.5"))]
        self.state.tags.add("gift")
        self.state.due = date(2030, 1, 2)
        return self.state

    @router(fill)
    def choose(self):
        world.do("choose")
        return "large" if len(self.state.lines) > 1 else "small"

    @listen("large")
    @resumable
    def pay(self):
        try:
            use_coupon()
        except NotApplied as refusal:
            self.state.tags.add(str(refusal))
        self.state.paid = charge(sum(line.price for line in self.state.lines))
        notify(self.state.paid)

    @listen(pay)
    def close(self):
        world.do("close")
        return f"{self.state.paid} {sorted(self.state.tags)} {self.state.due:%d %b}"


class Shipping(Flow[Cart]):
    @start()
    def fill(self):
        world.do("fill")
        self.state.lines.append(Line("a", Decimal(1)))

    @listen(fill)
    def send(self):
        return f"shipped {ship(self.state).lines[0].sku}"


@resumable
class Nested(Flow):
    @start()
    def settle(self):
        self.state["letter"] = support().kickoff({"order": "A-1"}).raw

    @listen(settle)
    def translate(self):
        return f"{self.state['letter']} / {clerk([turn('translate', 'Cher client')]).kickoff('Translate').raw}"


@resumable
class Parallel(Flow):
    @start()
    async def both(self):
        self.state["paid"] = await asyncio.gather(*(asyncio.to_thread(charge, total) for total in (1, 2)))
        return charge(3) + f" after {self.state['paid']}"


class Greeting(Flow):
    @start()
    def greet(self):
        paid = charge(5)
        return f"{paid} for {self.ask('Your name?')}"


class Publishing(Flow):
    @start()
    @human_feedback(message="Publish?", emit=["yes", "no"], llm=ScriptedModel("no"), default_outcome="no")
    def draft(self):
        world.do("draft")
        return "a post"

    @listen("yes")
    def publish(self):
        world.do("publish")
        return f"published {self.last_human_feedback.output}"


class Invoice(BaseModel):
    number: UUID
    tier: Tier
    lines: list[Line]
    note: str | None = None


@effect(operation_id=lambda: f"invoice:{world.job}")
def bill(invoice, terms, copies=1):
    world.do("bill")
    return invoice.lines[0]


class Billing(Flow):
    @start()
    def send(self):
        invoice = Invoice(number=UUID(int=7), tier=Tier.GOLD, lines=[Line("a", Decimal(self.state["price"]))])
        try:
            line = bill(invoice, {"due": date(2030, 1, 2), "via": {"post", "mail"}, 3: (b"x", 1.5, Path("/a"))})
        except PayloadConflict:
            return "conflict"
        return f"billed {line.price}"


@effect
def wire(cents):
    world.do(f"wire {cents}")
    raise TimeoutError("no reply from the bank")


class Payout(Flow):
    @start()
    def pay(self):
        return wire(900)


class Report(Flow):
    @start()
    def pay(self):
        self.state["paid"] = charge(7)

    @listen(pay)
    def upload(self):
        if world.outage:
            raise ConnectionError("the archive is down")
        world.do("upload")
        return f"uploaded, {self.state['paid']}"


class Connection:
    """Has no stored form."""


@effect
def deposit(connection, cents):
    world.do(f"deposit {cents}")
    return f"deposited {cents}"


@resumable
class Deposit(Flow):
    @start()
    def pay(self):
        return f"{deposit(Connection(), numpy.int64(500))}, {charge(4)}"


@resumable
class Dated(Flow):
    @start()
    def plan(self):
        amount = ScriptedModel([turn("amount", "6")]).call(f"It is {datetime.now():%Y-%m-%d %H:%M:%S}. How much?")
        return f"{charge(int(amount))}, {charge(8)}"


class Rows(Flow):
    @start()
    def load(self):
        world.do("load")
        self.label = "rows"
        self.state.update(rows=[{"n": 1}, {"n": 2}], text="x" * 300, stale=True)
        self.state["last"] = self.state["rows"][-1]

    @listen(load)
    def edit(self):
        world.do("edit")
        self.state["rows"].insert(0, {"n": 0})
        self.state["text"] += "y"
        del self.state["stale"]

    @listen(edit)
    @resumable
    def total(self):
        charge(9)
        self.state["last"]["n"] += 10
        rows = [row["n"] for row in self.state["rows"]]
        return f"{self.label} {rows} {self.state['text'][-2:]} {'stale' in self.state}"


class Verdict(BaseModel):
    refund: bool


@resumable
def not_the_first(output):
    return (True, output.raw) if output.raw == "second draft" else (False, "Try again")


def pipeline():
    def drafts(messages):
        again = "Try again" in str(messages)
        world.do("model redraft" if again else "model draft")
        return "second draft" if again else "first draft"

    def letter(messages):
        world.do("model letter")
        return "sent" if "second draft" in str(messages) and "refund" in str(messages) else "no context"

    agent = clerk(
        {
            "Send a letter": [letter],
            "Write a draft": [drafts],
            "Judge the claim": [turn("judge", {"refund": True})],
        }
    )
    judge = task("Judge the claim", agent, output_pydantic=Verdict)
    draft = task("Write a draft", agent, guardrail=not_the_first, context=[])
    return Crew(agents=[agent], tasks=[judge, draft, task("Send a letter", agent, context=[judge, draft])])


REGISTRY = {
    "pipeline": pipeline,
    "support": support,
    "gated": lambda: support(gated_refund),
    "shop": shop,
    "reviewed": reviewed,
    **{flow.__name__.lower(): flow for flow in (Checkout, Shipping, Nested, Parallel, Greeting, Publishing)},
    **{flow.__name__.lower(): flow for flow in (Billing, Payout, Report, Deposit, Dated, Rows)},
}
INPUTS = {"support": {"order": "A-1"}, "gated": {"order": "A-1"}, "billing": {"price": 9}}


def _decide(verdict):
    def decide(runtime, jobs, name):
        [approval] = runtime.approvals(name)
        jobs.decisions.decide(approval.approval_id, verdict, approval.payload_hash, None, "reviewer")

    return decide


@dataclass
class Case:
    crew: str
    #: The phase in which the release leaves the job.
    phase: str
    dies_at: str | None = None
    #: What a second process of the release then does to it.
    then: object = None


CASES = {
    "queued": Case("support", "queued"),
    "done": Case("support", "done"),
    "in-first-model-call": Case("support", "executing", "model plan"),
    "in-read": Case("support", "executing", "look up"),
    "before-tool": Case("support", "executing", "refund A-1"),
    "after-tool": Case("support", "executing", "after refund A-1"),
    "in-model-call-after-tool": Case("support", "executing", "model sum up"),
    "in-callback": Case("support", "executing", "callback"),
    "in-second-task": Case("support", "executing", "model tell"),
    "tool-fields": Case("shop", "executing", "model 3"),
    "in-plain-step": Case("checkout", "executing", "close"),
    "before-reconciled-effect": Case("checkout", "executing", "charge 123.0"),
    "after-reconciled-effect": Case("checkout", "executing", "after charge 123.0"),
    "in-idempotent-effect": Case("checkout", "executing", "notified"),
    "flow-done": Case("checkout", "done"),
    "in-nested-crew": Case("nested", "executing", "model tell"),
    "in-nested-agent": Case("nested", "executing", "model translate"),
    "after-parallel-effects": Case("parallel", "executing", "charge 3"),
    "unstorable-arguments": Case("deposit", "executing", "charge 4"),
    "time-in-prompt": Case("dated", "executing", "charge 8"),
    "shared-rows": Case("rows", "executing", "charge 9"),
    "in-guardrail-retry": Case("pipeline", "executing", "model redraft"),
    "after-guardrail": Case("pipeline", "executing", "model letter"),
    "batch": Case("support", "executing", "model tell"),
    "replayed": Case("support", "done"),
    "crew-approval": Case("gated", "awaiting_approval"),
    "flow-approval": Case("shipping", "awaiting_approval"),
    "approved": Case("shipping", "queued", then=_decide("approved")),
    "rejected": Case("gated", "rejected", then=_decide("rejected")),
    "task-feedback": Case("reviewed", "awaiting_feedback"),
    "ask": Case("greeting", "awaiting_feedback"),
    "step-feedback": Case("publishing", "awaiting_feedback"),
    "cancelling": Case(
        "support", "cancelling", "model sum up", lambda _, jobs, name: jobs.request_stop(name, "cancel")
    ),
    "uncertain": Case("payout", "needs_review"),
    "step-under-review": Case("checkout", "needs_review", "close", lambda runtime, _, name: runtime.recover(name)),
    "failed": Case("report", "done"),
    "business-key": Case("billing", "done"),
}


def open_jobs(folder, url):
    """On PostgreSQL every process is of one node, so that a killed one is known to be dead."""
    return Jobs.connect(url, folder / "state") if url else Jobs.open(folder / "state")


def write_store(folder, url=""):
    """Run by the release. Each case has a process of its own, since most end with SIGKILL."""
    importlib.import_module(PRELOAD).preload()
    world.folder, world.outage = Path(folder), True
    for name, case in CASES.items():
        world.job, world.dies_at = name, case.dies_at
        _in_child(_begin, name, url, exit_code=-signal.SIGKILL if case.dies_at else 0)
        if case.then:
            _in_child(case.then, name, url, exit_code=0)


def _begin(runtime, jobs, name):
    crew = CASES[name].crew
    if name == "queued":
        jobs.admit(Request(crew, name, INPUTS[crew]))
    elif name == "batch":
        runtime.start(crew, {"inputs": [INPUTS[crew]]}, action_id=name, operation="batch_run")
    else:
        runtime.start(crew, INPUTS.get(crew), action_id=name)


def _in_child(act, name, url, exit_code):
    if not (child := os.fork()):
        try:
            with closing(open_jobs(world.folder, url)) as jobs:
                act(Runtime(REGISTRY, jobs), jobs, name)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == exit_code, name
