"""On every provider, a job does what plain CrewAI does, whether or not the job is streamed."""

import asyncio
import json
import os
import threading
from contextlib import closing
from itertools import islice

import openai
import pytest
from crewai import Agent, BaseLLM, Flow
from crewai.events import crewai_event_bus
from crewai.flow import listen, start
from crewai.tools import tool
from pydantic import BaseModel

from crewledger.flows import resumable
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.testing import happened
from support.lab import answer
from support.providers import ANSWER, KEY, NAMES, WORDS, environment, model
from support.shapes.parts import clerk, crew_of, one_step, send
from support.waiting import wait_until

#: Those whose text reaches a streamed job as it is written. The others' answers come as one chunk.
LIVE = ["openai", "responses", "anthropic", "azure-responses", "litellm"]


def on(names, quick=("openai", "anthropic")):
    """The others are marked slow: most SDKs take a second or more to import."""
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]
    )


class Verdict(BaseModel):
    ok: bool


def refund_tool(note):
    @tool("refund")
    def refund(order: str) -> str:
        """Refund an order."""
        note(order)
        return f"refunded {order}"

    return refund


def asks(name, url, prompt="<<answer>>", **options):
    return one_step(lambda _: model(name, url, **options).call(prompt))


def uses_tools(llm):
    refunded = []
    output = crew_of(clerk(llm, refund_tool(refunded.append), max_retry_limit=0), "<<tool>>").kickoff()
    return output.raw, sorted(refunded), output.token_usage


USES = {
    "text": lambda make: make().call("<<answer>>"),
    "async": lambda make: asyncio.run(make().acall("<<answer>>")),
    "out of tokens": lambda make: make().call("<<long>>"),
    "stop words": lambda make: make(stop=["after"]).call("<<answer>>"),
    "tools": lambda make: uses_tools(make()),
    "response_model": lambda make: make().call("<<json>>", response_model=Verdict),
    "response_format": lambda make: make(response_format=Verdict).call("<<json>>"),
}


@pytest.mark.parametrize("use", USES)
@on(NAMES)
def test_results_requests_and_usage_equal_plain_crewais(server, endpoint, run, name, use):
    def observe(how):
        url, models = endpoint(), []

        def make(**options):
            models.append(model(name, url, **options))
            return models[-1]

        result = how(one_step(lambda _: repr(USES[use](make))))
        requests = [{k: v for k, v in body.items() if not k.startswith("stream")} for body in server.asked(url)]
        return result, requests, models[0].get_token_usage_summary()

    def as_job(flow, stream):
        job = run(flow, stream=stream).job
        assert (job.status, job.usage.total_tokens) == ("completed", 100 * len(plain[1])), job.error
        assert job.cost > 0
        return job.output["raw"]

    plain = observe(lambda flow: flow().kickoff())
    assert use != "tools" or "['A-1', 'B-2']" in plain[0]
    assert observe(lambda flow: as_job(flow, False)) == plain
    assert observe(lambda flow: as_job(flow, True)) == plain


@on(NAMES)
def test_the_chunks_add_up_to_the_answer(server, endpoint, run, name):
    url = endpoint()
    assert run(asks(name, url), stream=True).text == ANSWER
    assert [body["stream"] for body in server.asked(url)] == [name in LIVE]


@on(LIVE)
def test_text_is_sent_while_the_model_is_still_writing(server, endpoint, run, tmp_path, name):
    def watch():
        with closing(Jobs.open(tmp_path)) as jobs:
            events = lambda: [event.to_dict()["data"] for event in jobs.events(jobs.find("job"))]  # noqa: E731
            seen.append(wait_until(lambda: "".join(data.get("content", "") for data in events())))
        server.go_on.set()

    def work(_):
        watcher.start()
        return model(name, url).call("<<answer>>")

    server.go_on.clear()
    url, seen, watcher = endpoint("pause"), [], threading.Thread(target=watch)
    assert run(one_step(work), stream=True, folder=tmp_path).text == ANSWER
    watcher.join()
    assert seen[0] in (WORDS[0], WORDS[0] + WORDS[1])


def test_a_model_that_an_agent_names_is_streamed_too(server, endpoint, run):
    url = endpoint()
    crew = lambda: crew_of(Agent(role="R", goal="G", backstory="B", llm="openai/gpt-4o"), "<<answer>>").copy()  # noqa: E731
    assert run(crew, stream=True).text == ANSWER
    assert [body["stream"] for body in server.asked(url)] == [True]


def test_an_error_that_is_not_about_the_stream_is_not_asked_for_twice(server, endpoint, run):
    url = endpoint()
    flow = one_step(lambda _: [model("openai", url).call(prompt) for prompt in ("<<answer>>", "<<400>>")])
    assert run(flow, stream=True).job.error.failure_class == "invalid_input"
    assert [body["stream"] for body in server.asked(url)] == [True, True]


@on(["openai", "anthropic"])
def test_a_timeout_during_a_stream_is_the_sdks_own(server, endpoint, run, name):
    server.go_on.clear()
    error = run(asks(name, endpoint("pause"), timeout=0.2), stream=True).job.error
    server.go_on.set()
    assert (error.type, error.failure_class) in [("ConnectionError", "transient"), ("APITimeoutError", "transient")]


@on(LIVE)
def test_stream_false_is_honoured(server, endpoint, run, name):
    url = endpoint()
    assert run(asks(name, url, stream=False), stream=True).text == ANSWER
    assert [body["stream"] for body in server.asked(url)] == [False]


@pytest.mark.parametrize("behaviour", ["refuse", "ignore", "unmetered"])
@on(LIVE)
def test_a_server_that_cannot_stream_properly_still_answers(endpoint, run, name, behaviour):
    ran = run(asks(name, endpoint(behaviour)), stream=True)
    assert (ran.job.output["raw"], ran.text, ran.job.usage.total_tokens) == (ANSWER, ANSWER, 100)


def test_a_server_that_streams_no_usage_is_found_out_once(server, endpoint, run):
    url = endpoint("unmetered")
    run(one_step(lambda _: [model("openai", url).call(f"<<answer>> {n}") for n in range(3)]), stream=True)
    assert [body["stream"] for body in server.asked(url)] == [True, False, False, False]


@pytest.mark.parametrize("behaviour", ["cut", "stop", "overload"])
@on(LIVE)
def test_a_broken_stream_is_a_transient_failure_and_its_text_is_retracted(endpoint, run, name, behaviour):
    ran = run(asks(name, endpoint(behaviour)), stream=True)
    assert (ran.job.status, ran.job.error.failure_class, ran.text) == ("failed", "transient", "")


@pytest.mark.parametrize("behaviour", ["cut", "overload"])
@on(["openai", "anthropic"])
def test_the_sdk_retries_a_broken_stream_and_no_text_comes_twice(server, endpoint, run, name, behaviour):
    url = endpoint(behaviour)
    ran = run(asks(name, url, max_retries=1), stream=True)
    assert (ran.job.output["raw"], ran.text, ran.job.usage.total_tokens) == (ANSWER, ANSWER, 100)
    assert [body["stream"] for body in server.asked(url)] == [True, False]
    assert "retracted" not in [event["event"] for event in ran.events]


@pytest.mark.parametrize("prompt", ["<<answer>>", "<<long>>"])
@on(NAMES)
def test_a_stream_that_the_user_asks_for_gives_plain_crewais_answer(endpoint, run, name, prompt):
    flow = asks(name, endpoint(), prompt, stream=True)
    ran = run(flow)
    assert ran.job.output["raw"] == ran.text == flow().kickoff() == ANSWER


@pytest.mark.parametrize("method", ["call", "acall"])
@pytest.mark.parametrize("behaviour", ["cut", "stop", "overload"])
@on(NAMES)
def test_a_broken_stream_that_the_user_asks_for_is_no_answer(endpoint, run, name, behaviour, method):
    def work(_):
        llm = model(name, url, stream=True)
        return llm.call("<<answer>>") if method == "call" else asyncio.run(llm.acall("<<answer>>"))

    url = endpoint(behaviour)
    job = run(one_step(work)).job
    assert (job.status, job.error and job.error.failure_class) == ("failed", "transient"), job.error or job.output


@pytest.mark.parametrize("stream", [True, None], ids=["the user's stream", "ours"])
@on(["openai", "responses", "litellm"], quick=["responses"])
def test_a_failed_stream_that_closes_as_usual_is_no_answer(endpoint, run, name, stream):
    job = run(asks(name, endpoint("fail"), **({"stream": True} if stream else {})), stream=True).job
    assert (job.status, job.error and job.error.failure_class) == ("failed", "transient"), job.output


def custom(ask):
    class Custom(BaseLLM):
        def call(self, messages, *args, **kwargs):
            return ask(messages)

    return one_step(lambda _: Custom(model="custom").call("<<answer>>"))


@on(NAMES)
def test_a_custom_model_can_fall_back_from_a_broken_stream(endpoint, run, name):
    def ask(messages):
        try:
            return model(name, url, stream=True).call(messages)
        except Exception:
            return "the spare model's answer"

    url = endpoint("stop")
    assert answer(run(custom(ask)).job) == "the spare model's answer"


@pytest.mark.parametrize(("behaviour", "words", "expected"), [("pause", 1, WORDS[0]), ("stop", 4, "transient")])
def test_a_custom_model_may_leave_a_stream_early_and_is_told_of_a_cut(
    server, endpoint, run, behaviour, words, expected
):
    def ask(text):
        client = openai.OpenAI(api_key=KEY, base_url=endpoint(behaviour))
        with client.chat.completions.create(model="m", messages=[{"content": text}], stream=True) as chunks:
            return "".join(chunk.choices[0].delta.content for chunk in islice(chunks, words))

    server.go_on.clear()
    job = run(custom(ask)).job
    server.go_on.set()
    assert (job.error.failure_class if job.error else job.output["raw"]) == expected


@on(NAMES)
def test_a_stream_with_functions_is_judged_like_any_other(endpoint, run, name):
    def with_functions(prompt, url):
        functions = {"refund": lambda order: f"refunded {order}"}
        return one_step(lambda _: str(model(name, url, stream=True).call(prompt, available_functions=functions)))

    assert run(with_functions("<<answer>>", endpoint("stop"))).job.error.failure_class == "transient"
    for prompt in ("<<answer>>", "<<tool>>"):
        flow = with_functions(prompt, endpoint())
        assert answer(run(flow).job) == flow().kickoff()


@pytest.mark.parametrize(
    ("status", "failure"), [(400, "invalid_input"), (403, "permission_denied"), (503, "transient")]
)
@on(NAMES)
def test_errors_are_plain_crewais_and_have_their_class(endpoint, run, monkeypatch, name, status, failure):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr("azure.core.pipeline.policies.RetryPolicy.sleep", lambda *_, **__: None)
    flow = asks(name, endpoint(), f"<<{status}>>")
    with pytest.raises(Exception) as plain:
        flow().kickoff()
    for stream in (False, True):
        error = run(flow, stream=stream).job.error
        assert (error.type, error.failure_class) == (plain.type.__name__, failure)


@on(NAMES)
def test_parallel_calls_of_one_model_count_their_own_tokens(endpoint, run, name):
    async def work(_):
        llm = model(name, url)
        return await asyncio.gather(*(asyncio.to_thread(llm.call, f"<<answer>> {n}") for n in range(5)))

    url = endpoint()
    assert run(one_step(work)).job.usage.total_tokens == 500


def billed(name, url, note=happened, send=send):
    @resumable
    class Billed(Flow):
        @start()
        def skipped(self):
            model(name, url).call("<<answer>>")

        @listen(skipped)
        def entered_again(self):
            llm = model(name, url)
            crew = crew_of(clerk(llm, refund_tool(note)), "<<tool>>")
            output = crew.kickoff()
            send("done")
            crewai_event_bus.flush()
            own = [llm.get_token_usage_summary(), crew.agents[0]._token_process.get_summary()]
            return repr([output.raw, output.token_usage, crew.calculate_usage_metrics(), self.usage_metrics, *own])

    return Billed


@on(NAMES, quick=["openai"])
def test_after_a_kill_no_call_is_repeated_and_all_usage_is_plain_crewais(server, endpoint, lab, name):
    plain = billed(name, endpoint(), note=str, send=str)().kickoff()
    url = server.url()
    lab.start(at(url, lambda: billed(name, url)()), kill="after-receipt:send")
    counted = server.counted(url)
    job = lab.recover()

    assert answer(job) == plain
    assert (len(server.asked(url)), server.counted(url), job.usage.total_tokens) == (3, counted, 300)
    assert sorted(lab.happened) == ["A-1", "B-2"]


def at(url, build):
    def target():
        os.environ.update(environment(url))
        return build()

    return target


@on(["responses", "azure-responses"])
def test_a_chained_conversation_goes_on_after_a_kill(server, lab, name):
    def work(_):
        llm = model(name, url, auto_chain=True)
        return json.dumps([llm.call("<<answer>> My name is Ada."), llm.call("<<answer>> Who am I?")])

    url = server.url()
    lab.start(at(url, lambda: one_step(work)()), kill="before-model", nth=2)
    answer(lab.recover())
    assert [body.get("previous_response_id") for body in server.asked(url)] == [None, "resp+"]


@on(["responses", "azure-responses"])
def test_a_chained_conversation_outlives_a_skipped_step(server, lab, name):
    @resumable
    class Talk(Flow):
        def __init__(self):
            super().__init__()
            self.llm = model(name, url, auto_chain=True)

        @start()
        def introduce(self):
            self.llm.call("<<answer>> My name is Ada.")

        @listen(introduce)
        def ask(self):
            send("introduced")
            return self.llm.call("<<answer>> Who am I?")

    url = server.url()
    lab.start(at(url, Talk), kill="after-receipt:send")
    answer(lab.recover())
    assert [body.get("previous_response_id") for body in server.asked(url)] == [None, "resp+"]
