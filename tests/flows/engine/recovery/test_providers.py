"""CrewAI's own OpenAI and Anthropic classes, over loopback."""

import asyncio
import json

import pytest
from crewai import LLM
from crewai.utilities.converter import Converter
from pydantic import BaseModel

from crewledger.flows.testing import happened
from support.lab import answer
from support.shapes.parts import bank, clerk, crew_of, one_step, send
from support.world import script

PROVIDERS = ["openai", "anthropic"]


class Verdict(BaseModel):
    score: int
    reason: str


def model(provider, url, **options):
    name, path = {"openai": ("gpt-4o-mini", "/v1"), "anthropic": ("claude-3-5-haiku-latest", "")}[provider]
    return LLM(model=f"{provider}/{name}", base_url=url + path, api_key="none", max_retries=0, **options)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_crew_pays_for_no_finished_call_again(lab, world, tag, provider, stream):
    url, first, second = world.url, script(f"{tag}-1", pay="a+b"), script(f"{tag}-2", pay="c")
    target = lambda: crew_of(clerk(model(provider, url, stream=stream), bank()), first, second)  # noqa: E731
    lab.start(target, kill="after-receipt:pay(name='c')")
    job = lab.recover()

    assert [answer(job)] == world.answers[f"{tag}-2"]
    assert [job.output["tasks_output"][0]["raw"]] == world.answers[f"{tag}-1"]
    assert sorted(lab.happened) == ["a", "b", "c"]
    assert [world.count[f"model:{tag}-{task}:{turn}"] for task in (1, 2) for turn in (0, 1)] == [1, 1, 1, 1]
    assert job.usage.total_tokens == 60


@pytest.mark.parametrize("provider", PROVIDERS)
def test_direct_calls_replay_sync_and_async_streamed_and_structured(lab, world, tag, provider):
    url = world.url

    async def work(_):
        whole, streamed = model(provider, url), model(provider, url, stream=True)
        texts = await asyncio.gather(whole.acall(script(f"{tag}-0")), streamed.acall(script(f"{tag}-1")))
        verdicts = [
            whole.call(script(f"{tag}-2"), response_model=Verdict),
            await whole.acall(script(f"{tag}-3"), response_model=Verdict),
        ]
        functions = {"pay": lambda name: happened(name) or f"paid {name}"}
        tools = [{"type": "function", "function": {"name": "pay", "parameters": {"type": "object", "properties": {}}}}]
        paid = whole.call(script(f"{tag}-4", pay="a"), tools=tools, available_functions=functions)
        send("done")
        return [*texts, *(verdict.score for verdict in verdicts), paid]

    lab.start(lambda: one_step(work)(), kill="after-receipt:send")
    job = lab.recover()

    assert json.loads(answer(job)) == [*world.answers[f"{tag}-0"], *world.answers[f"{tag}-1"], 7, 7, "paid a"]
    assert [world.count[f"model:{tag}-{number}:0"] for number in range(5)] == [1] * 5
    assert (lab.happened, job.usage.total_tokens) == (["a"], 75)


@pytest.mark.skipif(
    not hasattr(Converter, "_create_instructor"), reason="this release repairs through the model's `call`"
)
def test_the_repair_of_json_output_is_paid_for_once(lab, world, tag):
    url = world.url

    def target():
        class IgnoresSchemas(type(model("openai", url))):
            def call(self, messages, *args, **kwargs):
                return script(tag)

        llm = IgnoresSchemas(model="gpt-4o-mini", provider="openai", base_url=f"{url}/v1", api_key="none")
        return crew_of(clerk(llm), output_json=Verdict)

    lab.start(target, kill="before-settle")
    job = lab.recover()

    assert job.output["json_dict"] == {"score": 7, "reason": "be brief"}
    assert (world.count[f"model:{tag}:0"], job.usage.total_tokens) == (1, 15)


def test_a_model_still_sends_back_the_thinking_of_a_replayed_call(lab, world, tag):
    url, before = world.url, world.count["thinking sent back"]

    def work(_):
        llm = model("anthropic", url, thinking={"type": "enabled", "budget_tokens": 1024})
        talk = [{"role": "user", "content": script(tag)}]
        talk += [{"role": "assistant", "content": llm.call(talk)}, {"role": "user", "content": "Go on."}]
        return llm.call(talk)

    lab.start(lambda: one_step(work)(), kill="before-model", nth=2)

    assert answer(lab.recover()) == world.answers[tag][1]
    assert world.count["thinking sent back"] == before + 1
