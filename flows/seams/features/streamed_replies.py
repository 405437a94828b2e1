"""Put a streamed reply together again, as the JSON that the provider would have sent without streaming."""

from __future__ import annotations

import json
from typing import Any, ClassVar

from crewledger.flows.engine.failures import STATUS_OF_ERROR

Json = dict[str, Any]


class Reply:
    """A method raises LookupError, TypeError, AttributeError or ValueError for what it cannot put together."""

    #: What a request needs in order to be streamed.
    asks: ClassVar[Json] = {"stream": True}

    def __init__(self) -> None:
        #: Whether the provider has said that the reply is over.
        self.ended = False
        self.status = 200
        self.body: Json = {}

    def add(self, event: Json) -> str:
        """Take in an event, and return the text of the answer that it holds."""
        raise NotImplementedError

    def whole(self) -> Json:
        return self.body

    def fail(self, body: Json) -> None:
        error = body["error"] if isinstance(body["error"], dict) else {}
        names = [str(error.get(field)) for field in ("code", "type")]
        numbers = [int(name) for name in names if name.isdecimal() and 400 <= int(name) < 600]
        self.status = next(filter(None, [*numbers, *map(STATUS_OF_ERROR.get, names)]), 500)
        self.ended, self.body = True, body


class ChatReply(Reply):
    """OpenAI's Chat Completions, which most other providers and proxies speak too."""

    asks: ClassVar[Json] = {"stream": True, "stream_options": {"include_usage": True}}

    def __init__(self) -> None:
        super().__init__()
        self._texts: dict[str, list[str]] = {"content": [], "refusal": [], "reasoning_content": []}
        self._calls: list[Json] = []
        self._calls_by_index: dict[Any, Json] = {}
        self._finish_reason: str | None = None

    def add(self, event: Json) -> str:
        if event.get("error"):
            self.fail({"error": event["error"]})
            return ""
        choices = event.pop("choices", None)
        self.body |= {name: value for name, value in event.items() if value or name not in self.body}
        if not choices:
            return ""
        (choice,) = choices
        if reason := choice.get("finish_reason"):
            self.ended, self._finish_reason = True, reason
        delta = choice.get("delta") or {}
        for name, pieces in self._texts.items():
            if delta.get(name):
                pieces.append("" + delta[name])
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        return delta.get("content") or ""

    def whole(self) -> Json:
        if not self.body["usage"] or not self._finish_reason:
            raise ValueError("the stream lacks the usage or the finish reason")
        message: Json = {"role": "assistant", "content": None}
        message |= {name: "".join(pieces) for name, pieces in self._texts.items() if pieces}
        for call in self._calls:
            call["function"]["arguments"] = call["function"]["arguments"] or "{}"
            # Arguments that are not JSON may be those of two calls, run together.
            json.loads(call["function"]["arguments"])
            message.setdefault("tool_calls", []).append(call)
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        return self.body | {"object": "chat.completion", "choices": [choice]}

    def _add_to_call(self, piece: Json) -> None:
        index, function = piece.pop("index", None), piece.pop("function", None) or {}
        call = self._calls_by_index.get(index)
        # Some servers give every call the same index, or none, and tell them apart by their ids.
        if call is None or (function.get("name") and piece.get("id") and piece["id"] != call.get("id")):
            call = self._calls_by_index[index] = {"type": "function", "function": {"name": "", "arguments": ""}}
            self._calls.append(call)
        call |= {name: value for name, value in piece.items() if value and name not in call}
        if function.get("name") != call["function"]["name"]:
            call["function"]["name"] += function.get("name") or ""
        call["function"]["arguments"] += function.get("arguments") or ""
        if call["type"] != (piece.get("type") or "function"):
            raise ValueError("the stream holds a call that is not of a function")


class ResponsesReply(Reply):
    """OpenAI's Responses, whose last event holds the whole reply."""

    def add(self, event: Json) -> str:
        kind = event.get("type")
        if kind in ("response.completed", "response.incomplete"):
            self.ended, self.body = True, event["response"]
        elif kind == "response.failed":
            self.fail({"error": event["response"]["error"]})
        elif kind == "error" or event.get("error"):
            self.fail({"error": event.get("error") or event})
        return "" + event["delta"] if kind == "response.output_text.delta" else ""

    def whole(self) -> Json:
        if not self.body["usage"] or not self.body["output"]:
            raise ValueError("the stream lacks the usage or the output")
        return self.body


class MessagesReply(Reply):
    """Anthropic's Messages."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def add(self, event: Json) -> str:
        kind = event["type"]
        if kind == "error":
            self.fail(event)
        elif kind == "message_start":
            self.body = event["message"]
        elif kind == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
        elif kind == "content_block_delta":
            ((name, piece),) = (item for item in event["delta"].items() if item[0] != "type")
            if name == "citation":
                block = self._blocks[event["index"]]
                block["citations"] = [*(block.get("citations") or ()), piece]
            else:
                self._pieces.setdefault((event["index"], name), []).append("" + piece)
            return piece if name == "text" else ""
        elif kind == "message_delta":
            self.body |= event["delta"]
            self.body["usage"] |= {name: count for name, count in event["usage"].items() if count is not None}
            self.ended = bool(self.body.get("stop_reason"))
        return ""

    def whole(self) -> Json:
        for (index, name), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if name != "partial_json":
                block[name] = (block.get(name) or "") + text
            elif text:
                block["input"] = json.loads(text)
        return self.body | {"content": list(self._blocks.values())}


def ends_well(data: bytes) -> bool | None:
    """For an event of any of these protocols: True if it ends the answer, False if it is a failure, or else None."""
    if data == b"[DONE]":
        return True
    try:
        event = json.loads(data)
        kind = event.get("type")
        reasons = [choice.get("finish_reason") for choice in event.get("choices") or ()]
        reasons += [event["delta"].get("stop_reason")] if kind == "message_delta" else []
    except (LookupError, TypeError, AttributeError, ValueError):
        return None
    if event.get("error") or kind in ("error", "response.failed") or "error" in reasons:
        return False
    return any(reasons) or kind in ("response.completed", "response.incomplete") or None


def reply_for(path: str) -> type[Reply] | None:
    kinds = {"/chat/completions": ChatReply, "/responses": ResponsesReply, "/v1/messages": MessagesReply}
    return next((kind for ending, kind in kinds.items() if path.endswith(ending)), None)
