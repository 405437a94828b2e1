"""A recorded answer goes only to the call that got it, and leaves what that call left."""

import asyncio
import json
import threading
from pathlib import Path
from typing import Literal

import pytest
from crewai import BaseLLM
from crewai.tools import tool
from crewai.types.usage_metrics import UsageMetrics
from pydantic import BaseModel, create_model

from crewledger.flows.testing import ScriptedModel
from support.lab import answer, first_time, stop
from support.providers import model
from support.shapes.parts import clerk, crew_of, one_step, pays, send


class Attached(BaseModel):
    """Like the files of CrewAI's optional package."""

    source: bytes


class Reader(BaseLLM):
    """Its answer shows what it was given beside the words."""

    def call(self, messages, tools=None, callbacks=None, available_functions=None, response_model=None, **_):
        files = [file for message in messages for file in message.get("files", {}).values()]
        contents = [file.source if isinstance(file, Attached) else Path(file).read_bytes() for file in files]
        fields = response_model and response_model.model_fields["choice"].annotation
        return f"{contents} {tools} {fields} {self.model}"


class OwnArguments(BaseLLM):
    def call(self, prompt, temperature=0.0, system="", **_):
        return f"{system} {prompt} {temperature}"


def with_path(name):
    Path("invoice.txt").write_text(name)
    return Reader(model="m").call([{"role": "user", "content": "Total?", "files": {"invoice": "invoice.txt"}}])


WORDS = [{"role": "user", "content": "Total?"}]
ASKS = {
    "attachment": lambda name: Reader(model="m").call([WORDS[0] | {"files": {"it": Attached(source=name.encode())}}]),
    "own name for the prompt": lambda name: OwnArguments(model="m").call(prompt=name),
    "own argument": lambda name: OwnArguments(model="m").call("Total?", 0.5, name),
    "file at one path": with_path,
    "model": lambda name: Reader(model=name).call(WORDS),
    "tools": lambda name: Reader(model="m").call(WORDS, [{"type": "function", "function": {"name": name}}]),
    "schema": lambda name: Reader(model="m").call(WORDS, response_model=create_model("Pick", choice=Literal[name])),
    "agent": lambda name: (
        clerk(Reader(model="m")).kickoff("Total?", input_files={"it": Attached(source=name.encode())}).raw
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("difference", ASKS)
def test_calls_with_the_same_words_keep_their_own_answers_in_any_order(lab, difference):
    def work(_):
        names = ["alice", "bob"] if first_time("order") else ["bob", "alice"]
        answers = {name: ASKS[difference](name) for name in names}
        send("done")
        return json.dumps(answers)

    lab.start(lambda: one_step(work)(), kill="after-receipt:send")
    answers = json.loads(answer(lab.recover()))
    assert [(name in text, lab.asked) for name, text in answers.items()] == [(True, 2), (True, 2)]


@pytest.mark.parametrize("difference", ["attachment", "model"])
def test_a_call_that_has_changed_does_not_get_the_recorded_answer(lab, difference):
    def work(_):
        return ASKS[difference]("alice" if first_time("name") else "bob") + send("done")

    lab.start(lambda: one_step(work)(), kill="after-receipt:send")
    assert stop(lab.recover()).startswith("ReplayDrift: the prompt of a model call")


@pytest.mark.slow
def test_an_agent_may_get_another_model_between_attempts(lab):
    def target():
        return crew_of(clerk(ScriptedModel(pays("a"), model="old" if first_time("model") else "new")))

    lab.start(target, kill="after-receipt:pay")
    assert (answer(lab.recover()), lab.asked) == ("paid a", 2)


def test_a_token_count_that_shaped_a_prompt_is_not_asked_for_again(server, lab):
    def target():
        @tool("refund")
        def refund(order: str) -> str:
            """Refund an order."""
            return "refunded " + "row of data\n" * 20_000

        return crew_of(clerk(model("anthropic", url), refund), "<<tool>>")

    url = server.url()
    lab.start(target, kill="before-settle")
    counted = server.counted(url)
    answer(lab.recover())
    assert server.counted(url) == counted > 0
    assert len(server.asked(url)) == 2


class Router(BaseLLM):
    models: list

    def call(self, *args, **kwargs):
        return self.models[1].call(*args, **kwargs)


@pytest.mark.slow
def test_replay_gives_the_tokens_to_the_model_that_counted_them(lab):
    def work(_):
        router = Router(model="router", models=[ScriptedModel(), ScriptedModel()])
        router.call("Hello")
        send("done")
        return str([each.get_token_usage_summary().total_tokens for each in (router, *router.models)])

    lab.start(lambda: one_step(work)(), kill="after-receipt:send")
    job = lab.recover()
    assert (answer(job), job.usage.total_tokens) == ("[0, 0, 15]", 15)


def test_parallel_calls_of_a_model_that_keeps_only_totals_add_up(run):
    together = threading.Barrier(3, timeout=30)

    class KeepsTotals(BaseLLM):
        calls: list = []  # noqa: RUF012

        def call(self, messages, *_, **__):
            self.calls.append(messages)
            together.wait()
            return "Done."

        def get_token_usage_summary(self):
            return UsageMetrics(total_tokens=100 * len(self.calls))

    async def work(_):
        llm = KeepsTotals(model="m")
        await asyncio.gather(*(asyncio.to_thread(llm.call, str(number)) for number in range(3)))

    assert run(one_step(work)).job.usage.total_tokens == 300
