"""A reply of Anthropic's Messages API, whole or as a stream of events."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from typing import Any

from aiohttp import web


def anthropic_reply(request: dict[str, Any], words: list[str], calls: list[tuple[str, Any]]) -> web.Response:
    blocks: list[dict[str, Any]] = []
    if request.get("thinking"):
        blocks.append({"type": "thinking", "thinking": "Let me see.", "signature": "signed"})
    if words:
        blocks.append({"type": "text", "text": "".join(words)})
    blocks += [{"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": n, "input": given} for n, given in calls]
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": request["model"]}
    ending = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    if not request.get("stream"):
        return web.json_response(head | ending | {"content": blocks, "usage": {"input_tokens": 10, "output_tokens": 5}})
    events = [
        {"type": "message_start", "message": head | {"content": [], "usage": {"input_tokens": 10, "output_tokens": 0}}},
        *(event | {"index": index} for index, block in enumerate(blocks) for event in _streamed(block, words)),
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


def _streamed(block: dict[str, Any], words: list[str]) -> Iterator[dict[str, Any]]:
    empty, deltas = {}, []
    if block["type"] == "text":
        empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in words]
    elif block["type"] == "tool_use":
        empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    yield {"type": "content_block_start", "content_block": block | empty}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}
