"""The habits of servers that speak a provider's protocol, but not quite as the provider does."""

import pytest

from crewledger.flows.seams.features.streamed_replies import ChatReply, MessagesReply


def piece(arguments="", name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def assembled(*deltas):
    reply = ChatReply()
    for delta in deltas:
        reply.add({"choices": [{"delta": delta}], "usage": None})
    reply.add({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"total_tokens": 1}})
    return reply.whole()["choices"][0]["message"]


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("{", "pay", index=0, id="a"), piece("", "look", index=1, id="b"), piece('"n": 1}', index=0)],
        [piece('{"n": 1}', "pay", index=0, id="a"), piece("{}", "look", index=0, id="b")],
        [piece('{"n": 1}', "pay", id="a"), piece("{}", "look", id="b")],
        [piece("{", "pay", index=0, id="a"), piece('"n": 1}', "pay", index=0, id="a"), piece("", "look", id="b")],
        [piece("{", "pay", index=0, id="a"), piece('"n": 1}', index=0, id="z"), piece("", "look", index=1, id="b")],
    ],
    ids=["interleaved", "one index", "no index", "name repeated", "an id for each piece"],
)
def test_tool_calls_are_told_apart(pieces):
    calls = assembled(*({"tool_calls": [each]} for each in pieces))["tool_calls"]
    assert [(call["id"], *call["function"].values()) for call in calls] == [
        ("a", "pay", '{"n": 1}'),
        ("b", "look", "{}"),
    ]


def test_what_a_server_adds_to_a_tool_call_is_kept():
    (call,) = assembled({"tool_calls": [piece("{}", "pay", id="a", extra_content={"signature": "s"})]})["tool_calls"]
    assert call["extra_content"] == {"signature": "s"}


@pytest.mark.parametrize(
    "deltas",
    [
        [{"content": [{"type": "text", "text": "Hello"}]}],
        [{"tool_calls": [piece("{}", "pay", index=0)]}, {"tool_calls": [piece("{}", "pay", index=0)]}],
    ],
    ids=["content in parts", "calls that nothing tells apart"],
)
def test_what_cannot_be_put_together_is_refused(deltas):
    with pytest.raises((TypeError, ValueError)):
        assembled(*deltas)


def test_thinking_keeps_its_signature():
    reply = MessagesReply()
    reply.add({"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}})
    deltas = [{"thinking": "Let me "}, {"thinking": "see."}, {"signature": "signed"}]
    shown = [reply.add({"type": "content_block_delta", "index": 0, "delta": delta}) for delta in deltas]
    assert reply.whole()["content"] == [{"type": "thinking", "thinking": "Let me see.", "signature": "signed"}]
    assert not any(shown)
