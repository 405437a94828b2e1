"""A registry with something of all that an operator meets: gates, questions, business receipts and a slow speaker."""

from __future__ import annotations

import logging
from typing import Any

from crewai import Agent, BaseLLM, Crew, Task
from crewai.events import LLMStreamChunkEvent, crewai_event_bus
from crewai.flow.flow import Flow, listen, start

from crewledger.flows import current_job, effect, resumable
from support import gated_crews, stock_crews


class Speaker(BaseLLM):
    """Says its first words, reaches the point `effect:<model>`, and then says the rest."""

    def call(self, messages: Any, *args: Any, **kwargs: Any) -> str:
        crewai_event_bus.emit(self, LLMStreamChunkEvent(chunk="<b>First</b> words", call_id="c"))
        stock_crews.effect(self.model)
        crewai_event_bus.emit(self, LLMStreamChunkEvent(chunk=", and the rest.", call_id="c"))
        return "<b>First</b> words, and the rest."


class Speech(Flow):
    @start()
    def speak(self) -> str:
        agent = Agent(role="Speaker", goal="Speak", backstory="Slow.", llm=Speaker(model=self.state["tag"]))
        return Crew(agents=[agent], tasks=[Task(description="Go", expected_output="Text", agent=agent)]).kickoff().raw


@effect(operation_id=lambda order: f"transfer:{order}", approval=lambda cents: cents > 5000)
def transfer(order: str, cents: int, memo: str) -> str:
    logging.getLogger("shop").warning("transferring")
    return f"{stock_crews.effect(order)} for {memo}"


@resumable
class Transfer(Flow):
    @start()
    def prepare(self) -> None:
        self.state.setdefault("cents", 100)

    @listen(prepare)
    def send(self) -> str:
        return transfer(self.state["order"], self.state["cents"], self.state.get("memo", ""))


@resumable
class Question(Flow):
    @start()
    def choose(self) -> str:
        return f"You said {self.ask('Which colour?')}"


class Survey(Flow):
    @start()
    def ask_two(self) -> str:
        return ", ".join(output["raw"] for output in current_job().map("question", [{}, {}]))


@effect
def send_unheard(order: str) -> str:
    stock_crews.effect(order)
    raise TimeoutError("no reply")


class LostReply(Flow):
    @start()
    def send(self) -> str:
        return send_unheard(self.state["order"])


crews = {
    **stock_crews.crews(),
    "gated": gated_crews.crew,
    "speech": Speech,
    "transfer": Transfer,
    "question": Question,
    "survey": Survey,
    "lost-reply": LostReply,
}
