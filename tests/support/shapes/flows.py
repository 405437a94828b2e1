"""Flows."""

from __future__ import annotations

import asyncio
import uuid
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

from crewai import Crew
from crewai.flow.flow import Flow, and_, listen, or_, router, start
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from crewai.tools import tool
from pydantic import BaseModel, Field

from crewledger.flows import effect, resumable
from crewledger.flows.testing import ScriptedModel, call
from support.shapes.crews import INVOICE, Invoice
from support.shapes.parts import FunctionRunner, clerk, crew_of, one_step, pay, pays, send, shape, task, wired_pay


@effect
async def post(name: str) -> str:
    await asyncio.sleep(0)
    return f"posted {name}"


def pay_whoever_is_named(messages: list[dict[str, Any]]) -> Any:
    asked = next(message["content"] for message in messages if message["role"] == "user")
    return call("pay", name=asked.partition("Pay ")[2].partition(".")[0])


def payer(**options: Any) -> Crew:
    return crew_of(clerk([pay_whoever_is_named, "{results}"]), "Pay {name}.", **options)


class Books(BaseModel):
    passes: int = 0
    log: list[str] = []


@shape("sent x sent x sent x", "x x x", 0)
@resumable
class router_loop(Flow[Books]):
    @start("again")
    def work(self):
        self.state.passes += 1
        self.state.log.append(send("x"))

    @router(work)
    def decide(self):
        return "again" if self.state.passes < 3 else "enough"

    @listen("enough")
    def report(self):
        return " ".join(self.state.log)


@shape("2 sent b posted c", "a b c d", 0, parallel=True)
@resumable
class parallel_steps_and_join(Flow):
    @start()
    def begin(self):
        self.state["count"] = 0
        send("a")

    @listen(begin)
    def left(self):
        self.state["left"] = send("b")
        self.state["count"] += 1

    @listen(begin)
    async def right(self):
        self.state["right"] = await post("c")
        self.state["count"] += 1

    @listen(and_(left, right))
    def join(self):
        send("d")
        return "{count} {left} {right}".format(**self.state)


@shape("sent right", "right", 1)
class branches_into_or(Flow):
    @resumable
    @start()
    def begin(self):
        return ScriptedModel("go right").call("Which way?")

    @router(begin)
    @resumable
    def choose(self, answer):
        return answer

    @listen("go left")
    def left(self):
        return "left"

    @listen("go right")
    @resumable
    def right(self):
        return "right"

    @listen(or_(left, right))
    @effect
    def report(self, name):
        return f"sent {name}"


@shape("sent quick", "a quick", 0, parallel=True)
@resumable
class race(Flow):
    @start()
    def begin(self):
        pass

    @listen(begin)
    async def quick(self):
        await post("a")
        return "quick"

    @listen(begin)
    async def slow(self):
        await asyncio.sleep(200)
        return "slow"

    @listen(or_(quick, slow))
    def report(self, winner):
        return send(winner)


@shape("sent b", "a b", 0)
def own_persistence():
    @resumable
    @persist(SQLiteFlowPersistence("own.sqlite3"))
    class Persisted(Flow[Books]):
        @start()
        def first(self):
            self.state.log.append(send("a"))

        @listen(first)
        def second(self):
            self.state.log.append(send("b"))
            assert self.persistence.load_state(self.state.id)["log"] == ["sent a"]
            return " ".join(self.state.log[1:])

    return Persisted()


@shape("paid a paid b", "a b", 4)
@resumable
class nested_crews(Flow[Books]):
    @start()
    def first(self):
        return payer().kickoff({"name": "a"})

    @listen(first)
    async def second(self, earlier):
        assert earlier.token_usage.total_tokens == 30
        later = await payer().akickoff({"name": "b"})
        assert later.token_usage.total_tokens == 30
        return f"{earlier.raw} {later.raw}"


@shape("3 sent x sent x sent x", "x x x after", 0)
def nested_flow():
    def work(_):
        inner = router_loop()
        result = inner.kickoff()
        send("after")
        return f"{inner.state.passes} {result}"

    return one_step(work)()


@shape("paid a paid b paid a", "a b a done done done", 6)
def kickoff_for_each():
    def work(_):
        crew = payer(callback=resumable(lambda _: send("done")))
        return " ".join(output.raw for output in crew.kickoff_for_each([{"name": name} for name in "aba"]))

    return one_step(work)()


@shape("paid a paid b paid c", "a b c", 6, parallel=True)
def kickoff_for_each_async():
    async def work(_):
        outputs = await payer().kickoff_for_each_async([{"name": name} for name in "abc"])
        return " ".join(output.raw for output in outputs)

    return one_step(work)()


@shape("paid a 1.50", "a b", 4)
@resumable
class agent_kickoff(Flow):
    @start()
    def first(self):
        return clerk(pays("a")).kickoff("Pay a.")

    @listen(first)
    async def second(self, earlier):
        later = await clerk([call("pay", name="b"), INVOICE]).kickoff_async("Pay b.", response_format=Invoice)
        return f"{earlier.raw} {later.pydantic.total}"


@shape("paid a", "a", 4)
def agent_kickoff_with_a_guardrail():
    @resumable
    def second_try(output):
        return (True, output) if output.usage_metrics["successful_requests"] > 2 else (False, "Once more.")

    return one_step(lambda _: clerk(pays("a"), wired_pay, guardrail=second_try).kickoff("Pay a.").raw)()


@shape("one 1.50 two three", "a", 4, parallel=True)
def direct_model_calls():
    async def work(_):
        first = ScriptedModel("one").call("Count.")
        invoice = ScriptedModel([INVOICE]).call("Bill.", response_model=Invoice)
        rest = await asyncio.gather(*(ScriptedModel(word, model=word).acall("Count.") for word in ("two", "three")))
        send("a")
        return " ".join([first, str(invoice.total), *rest])

    return one_step(work)()


@shape("paid a paid b", "a b", None)
def available_functions():
    def work(_):
        functions = ({"pay": lambda name: f"paid {name}"}, {"pay": pay.run})
        models = (FunctionRunner([call("pay", name=name)]) for name in "ab")
        return " ".join(llm.call("Pay.", available_functions=each) for llm, each in zip(models, functions, strict=True))

    return one_step(work)()


class Typed(BaseModel):
    order: uuid.UUID = Field(default_factory=uuid.uuid4)
    invoices: dict[int, Invoice] = {}
    anything: Any = None


def typed_values() -> list[Any]:
    moment = datetime(2030, 1, 2, tzinfo=timezone.utc)
    return [moment, Decimal("1.50"), uuid.UUID(int=7), {1, "a"}, b"\xff", (1, 2), {3: Invoice(**INVOICE)}]


@effect
def fetch(name: str) -> list[Any]:
    return typed_values()


@shape("intact", "a b", 0)
@resumable
class typed_state_and_results(Flow[Typed]):
    @start()
    def first(self):
        self.state.invoices[1] = Invoice(**INVOICE)
        self.state.anything = self.attribute = self._private = typed_values()
        return self.state.order, typed_values()

    @listen(first)
    def second(self, earlier):
        copies = [self.state.anything, self.attribute, self._private, earlier[1], fetch("a")]
        send("b")
        assert all(copy == typed_values() for copy in copies)
        assert all(list(map(type, copy)) == list(map(type, typed_values())) for copy in copies)
        assert (self.state.order, self.state.invoices) == (earlier[0], {1: Invoice(**INVOICE)})
        return "intact"


@shape("2 changed", "a b", 0)
@resumable
class step_that_returns_the_state(Flow[Books]):
    @start()
    def first(self):
        self.state.passes += 1
        return self.state

    @listen(first)
    def second(self, state):
        send("a")
        state.passes += 1
        return state.log

    @listen(second)
    def third(self, log):
        send("b")
        log.append("changed")
        return f"{self.state.passes} {self.state.log[0]}"


def writer(flow: Flow[Books]) -> Any:
    @tool("pay")
    @effect(idempotent=True)
    def pay(name: str) -> str:
        """Pay someone."""
        flow.state.log.append(name)
        return f"paid {name}"

    return pay


@shape("before a b callback after", "a b c", 3)
@resumable
class state_written_by_tools_and_callbacks(Flow[Books]):
    @start()
    def work(self):
        self.state.log.append("before")
        note = resumable(lambda _: self.state.log.append("callback"))
        crew_of(clerk(pays("a", "b"), writer(self)), callback=note).kickoff()
        send("c")
        return " ".join([*self.state.log, "after"])


@shape("paid a", "a b", 2)
def streamed_crew():
    def work(_):
        one = clerk(Streaming(pays("a")))
        text = "".join(chunk.content for chunk in Crew(agents=[one], tasks=[task(one)], stream=True).kickoff())
        send("b")
        return text

    return one_step(work)()


class Streaming(ScriptedModel):
    def call(self, messages, *args, **kwargs):
        answer = super().call(messages, *args, **kwargs)
        for character in answer if isinstance(answer, str) else "":
            self._emit_stream_chunk_event(character)
        return answer
