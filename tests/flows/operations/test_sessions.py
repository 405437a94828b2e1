"""Conversational Flows: each job is a turn."""

import os
from functools import partial
from typing import Any

import pytest
from crewai import Agent
from crewai.flow.conversational import ConversationConfig, ConversationState
from crewai.flow.flow import Flow, listen
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from pydantic import BaseModel, Field

from crewledger.flows import Runtime, current_job
from crewledger.flows.registry.describing import describe
from crewledger.flows.testing import Clock, ScriptedModel, sweep
from crewledger.receipts.codec import encoding
from crewledger.receipts.codec.classes import class_name
from support.lab import Lab


def heard(messages):
    """Answers with all that the user has said, and how many answers it has seen."""
    if os.environ.get("MODEL_IS_BROKEN"):
        return ValueError("broken")
    said = "+".join(message["content"] for message in messages if message["role"] == "user")
    return f"{said}/{sum(message['role'] == 'assistant' for message in messages)}"


class Visit(ConversationState):
    customer: str = ""
    turns: int = 0


def chat():
    @ConversationConfig(llm=ScriptedModel([heard]))
    class Chat(Flow[Visit]):
        def route_turn(self, context):
            self.state.turns += 1
            return (
                self.state.current_user_message if self.state.current_user_message in ("who", "nap", "note") else None
            )

        @listen("who")
        def name_customer(self):
            return f"{self.state.customer} in turn {self.state.turns} of {self.state.id}"

        @listen("nap")
        def take_nap(self):
            current_job().sleep(3600)
            return "rested"

        @listen("note")
        def keep_note(self):
            self.append_agent_result("clerk", note := "a private note")
            return note

    return Chat


def say(runtime, message, session="s", crew="it", **inputs):
    job = runtime.start(crew, {"message": message, **inputs}, session_id=session, action_id=f"{crew}-{message}")
    return job.output["raw"] if job.output else job


def test_the_model_is_shown_the_message_without_a_session(open_runtime):
    runtime = open_runtime(chat())
    assert [say(runtime, message, None) for message in ("a", "b")] == ["a/0", "b/0"]


def test_a_turn_sees_the_history_and_state_of_its_own_crews_session(open_runtime):
    runtime = open_runtime(chat())
    assert say(runtime, "a", customer="Acme") == "a/0"
    assert (say(runtime, "x", "another"), say(runtime, "y", crew="other")) == ("x/0", "y/0")
    assert say(runtime, "who") == "Acme in turn 2 of s"
    assert say(runtime, "b") == "a+who+b/2"
    assert [job.action_id for job in runtime.list(crew_id="it", session_id="s")] == ["it-b", "it-who", "it-a"]


def test_a_turn_behind_one_that_sleeps_is_queued_and_then_sees_it(open_runtime):
    runtime = open_runtime(chat())
    with Clock(runtime) as clock:
        assert (say(runtime, "nap").phase, say(runtime, "b").phase) == ("waiting", "queued")
        clock.skip(3601)
    assert say(runtime, "b") == "nap+b/1"


def test_a_failed_turn_is_left_out_until_it_is_resumed(open_runtime, monkeypatch):
    runtime = open_runtime(chat())
    say(runtime, "a")
    monkeypatch.setenv("MODEL_IS_BROKEN", "yes")
    assert say(runtime, "b").status == "failed"
    monkeypatch.delenv("MODEL_IS_BROKEN")
    assert say(runtime, "c") == "a+c/1"
    assert runtime.resume("it-b").output["raw"] == "a+b/1"
    assert say(runtime, "d") == "a+c+b+d/3"


def test_a_fork_has_the_history_and_does_not_add_to_it(open_runtime):
    runtime = open_runtime(chat())
    say(runtime, "a"), say(runtime, "b")
    assert runtime.fork("it-b", from_step="converse_turn").output["raw"] == "a+b/1"
    assert say(runtime, "c") == "a+b+c/2"


def test_erasing_a_turn_erases_those_that_copied_it_and_pruning_ends_a_session(open_runtime, tmp_path):
    runtime = open_runtime(chat())
    for message in ("a", "secret", "c"):
        runtime.start("it", {"message": message.upper()}, session_id="s", action_id=message[0])
    assert runtime.erase("s").forks == ["c"]
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert say(runtime, "d") == "A+d/1"
    with Clock(runtime, skipped=3 * 86_400):
        runtime.prune(1)
        assert say(runtime, "e") == "e/0"


@pytest.mark.parametrize("inputs", [{}, {"message": " "}, {"message": 7}])
def test_a_turn_without_a_message_fails_and_says_so(open_runtime, inputs):
    assert 'needs the input "message"' in open_runtime(chat()).start("it", inputs, session_id="s").error.message


def test_the_input_id_loads_a_persisted_conversation_as_in_crewai(tmp_path):
    flow = persist(SQLiteFlowPersistence(str(tmp_path / "own.db")))(chat())
    with Runtime({"it": flow}, tmp_path / "state") as runtime:
        assert [say(runtime, message, None, id="7") for message in ("a", "b")] == ["a/0", "a+b/1"]


def test_crews_that_share_a_persisted_file_can_use_one_session_id(tmp_path):
    flow = persist(SQLiteFlowPersistence(str(tmp_path / "own.db")))(chat())
    with Runtime({"it": flow, "other": flow}, tmp_path / "state") as runtime:
        assert [say(runtime, "a"), say(runtime, "x", crew="other")] == ["a/0", "x/0"]
        assert say(runtime, "who", crew="other") == " in turn 2 of other/s"
        assert say(runtime, "b", None, id="s") == "a+b/1"


class Item(BaseModel):
    number: int = 0


class Gift(Item):
    note: str = ""


class Basket(ConversationState):
    items: list[Item] = Field(default_factory=list)
    last: Any = None
    user_name: str = Field("", alias="userName")


class Shop(Flow[Basket]):
    conversational = True

    def route_turn(self, context):
        return "add"

    @listen("add")
    def add_gift(self):
        seen = repr((self.state.items, self.state.last, self.state.user_name))
        self.state.items.append(Gift(note=self.state.current_user_message))
        self.state.last, self.state.user_name = Item(number=1), "Ada"
        return seen


def talking_agent():
    model = ScriptedModel([lambda messages: f"Final Answer: {len(messages)}"])
    return Agent(role="r", goal="g", backstory="b", llm=model, conversational=True).as_flow()


@pytest.mark.parametrize("build", [Shop, *([talking_agent] if hasattr(Agent, "as_flow") else [])])
def test_a_session_says_what_one_flow_object_says_in_plain_crewai(open_runtime, build):
    runtime, plain = open_runtime(build), build()
    assert [say(runtime, message) for message in "abc"] == [str(plain.handle_turn(message)) for message in "abc"]


def test_a_session_outlives_the_renaming_of_a_class(open_runtime, monkeypatch):
    runtime = open_runtime(Shop)
    with monkeypatch.context() as earlier:
        earlier.setattr(encoding, "class_name", lambda kind: class_name(kind).replace("Gift", "Present"))
        say(runtime, "a")
    assert say(runtime, "b") == "([Item(number=0)], {'number': 1}, 'Ada')"


def test_the_inputs_of_a_conversation_are_its_message_and_its_own_fields():
    assert describe(chat()()).inputs == ["message", "customer", "turns"]


def persisted():
    return persist(SQLiteFlowPersistence("own.db"))(chat())()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("message", "kill", "expected"),
    [
        ("b", "before-model", "a+b+c/2"),
        ("who", "before-settle", "a+who+c/2"),
        ("note", "before-settle", "a+note+c/1"),
    ],
)
def test_the_next_turn_finishes_one_that_was_killed_and_no_message_is_doubled(tmp_path, message, kill, expected):
    lab = Lab(tmp_path)
    lab.target = persisted
    lab.then(partial(say, message="a", crew="target"))
    lab.then(partial(say, message=message, crew="target"), kill=kill)
    assert lab.then(partial(say, message="c", crew="target")) == expected


@pytest.mark.slow
def test_a_turn_survives_a_kill_at_every_point():
    report = sweep(persisted, {"message": "a", "id": "7"})
    assert (report.clean.job.output["raw"], report.stopped) == ("a/0", [])
