"""One loopback server that speaks each provider's protocol, whole and streamed.

The prompt names what the model does, as `<<answer>>`, `<<tool>>`, `<<json>>`, `<<long>>` (stopped by its token limit)
or `<<503>>`. The first part of the URL's path names how the server behaves: see `Providers.url`.
"""

from __future__ import annotations

import json
import re
import struct
import threading
import uuid
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from crewai import LLM

NAMES = ["openai", "responses", "anthropic", "gemini", "bedrock", "azure", "azure-responses", "litellm"]
WORDS = ["Pay the ", "supplier 100", "000 \u2028é", " after approval."]
ANSWER = "".join(WORDS)
KEY = "dummy-key-1234"
#: Every SDK gets a key and an endpoint from `model`. These keep them from looking anywhere else.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "GOOGLE_GENAI_USE_VERTEXAI": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_API_KEY": KEY,
    "NO_PROXY": "127.0.0.1",
}


def model(name, url, **options):
    """Bedrock, and LiteLLM's structured output, read their endpoint from the environment: see `environment`."""
    if name == "litellm":
        import litellm

        litellm.disable_token_counter = litellm.disable_hf_tokenizer_download = True
    direct = {"api_key": KEY, "base_url": url, "max_retries": 0}
    bedrock = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    identifier, settings = {
        "openai": ("openai/gpt-4o", direct),
        "responses": ("openai/gpt-4o", direct | {"api": "responses"}),
        "anthropic": ("anthropic/claude-sonnet-4-5", direct | {"max_tokens": 1000}),
        "gemini": ("gemini/gemini-2.5-flash", {"api_key": KEY, "client_params": {"http_options": {"base_url": url}}}),
        "bedrock": ("bedrock/anthropic.claude-3-5-sonnet-20241022-v2:0", bedrock),
        "azure": ("azure/gpt-4o", {"api_key": KEY, "endpoint": url, "max_retries": 0}),
        "azure-responses": ("azure/gpt-4o", {"api_key": KEY, "endpoint": url, "api": "responses", "max_retries": 0}),
        "litellm": ("openai/gpt-4o", direct | {"is_litellm": True, "api_base": url}),
    }[name]
    llm = LLM(model=identifier, **settings | options)
    if name == "azure-responses":
        # CrewAI keeps only the host of the endpoint, and here the path matters.
        delegate = llm._get_responses_delegate()
        delegate._get_sync_client().base_url = delegate._get_async_client().base_url = url
    return llm


def environment(url):
    return ENVIRONMENT | dict.fromkeys(("AWS_ENDPOINT_URL", "OPENAI_BASE_URL", "OPENAI_API_BASE"), url)


@dataclass
class Turn:
    words: list[str]
    #: The name and arguments of each tool that is asked for.
    calls: list[tuple[str, dict]]
    out_of_tokens: bool = False

    @property
    def text(self):
        return "".join(self.words)


class Providers(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests = defaultdict(list)
        self.counts = defaultdict(int)
        self.go_on = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def url(self, behaviour="well"):
        """A new endpoint. With a stream, it may:

        `cut` the connection half way, `stop` there as if that were all, send an `overload` error there, or `pause`
        there until `go_on` is set; `refuse` or `ignore` the wish for one; or leave the usage out (`unmetered`).
        To `fail` is to send the error and then `[DONE]`, as vLLM and many proxies do.
        """
        return f"http://127.0.0.1:{self.server_port}/{behaviour}-{uuid.uuid4().hex[:8]}"

    def asked(self, url):
        """The bodies of the model calls so far, each with `stream` as a boolean."""
        return self.requests[url.rpartition("/")[2]]

    def counted(self, url):
        return self.counts[url.rpartition("/")[2]]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body, endpoint = json.loads(raw), self.path.split("/")[1]
        behaviour = endpoint.partition("-")[0]
        if re.search("count.?tokens|input_tokens", self.path, re.IGNORECASE):
            self.server.counts[endpoint] += 1
            return self._json(dict.fromkeys(("input_tokens", "inputTokens", "totalTokens"), len(raw) // 3))
        wire = next(wire for part, wire in _WIRES.items() if part in self.path.lower())
        streams = bool(body.get("stream")) or "stream" in self.path.lower()
        self.server.requests[endpoint].append(body | {"stream": streams})
        wish = re.findall(r"<<(\w+)>>", raw)[-1]
        if wish.isdecimal():
            return self._error(int(wish), "It went wrong.")
        if streams and behaviour == "refuse":
            return self._error(400, "Your organization must be verified for this.")
        whole, events, overload = wire(_turn(wish, raw), body)
        if not streams or behaviour == "ignore":
            return self._json(whole)
        return self._stream(behaviour, events, overload, _frame if wire is _bedrock else _server_sent)

    def _stream(self, behaviour, events, overload, encode):
        if behaviour == "unmetered":
            events = json.loads(json.dumps(events), object_hook=lambda part: {k: part[k] for k in part if k != "usage"})
        half = next((index for index, event in enumerate(events) if WORDS[1] in str(event)), 0) + 1
        first, rest = (b"".join(map(encode, part)) for part in (events[:half], events[half:]))
        error = encode(overload)
        rest = {"cut": b"", "stop": b"", "overload": error, "fail": error + _server_sent("[DONE]")}.get(behaviour, rest)
        kind = "text/event-stream" if encode is _server_sent else "application/vnd.amazon.eventstream"
        self._head(200, kind, len(first + rest) + 500 * (behaviour == "cut"))
        with suppress(ConnectionError):
            self.wfile.write(first)
            if behaviour == "pause":
                self.server.go_on.wait(60)
            self.wfile.write(rest)

    def _error(self, status, message):
        code = {400: "ValidationException", 403: "ExpiredTokenException", 503: "ServiceUnavailableException"}[status]
        self._json({"message": message, "error": {"code": status, "message": message}}, status, code)

    def _json(self, body, status=200, error_type=""):
        content = json.dumps(body).encode()
        self._head(status, "application/json", len(content), error_type)
        self.wfile.write(content)

    def _head(self, status, kind, length, error_type=""):
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": length, "x-amzn-ErrorType": error_type}.items():
            self.send_header(name, value)
        self.end_headers()


def _turn(wish, raw):
    if wish == "tool" and "refunded " not in raw:
        return Turn(["I will refund ", "both now."], [("refund", {"order": "A-1"}), ("refund", {"order": "B-2"})])
    if wish == "json":
        tool = re.search(r'"(?:toolSpec|function)": ?\{[^{]*?"name": ?"(structured_output|Verdict)"', raw)
        return Turn([], [(tool[1], {"ok": True})]) if tool else Turn(['{"ok":', " true}"], [])
    return Turn(WORDS, [], out_of_tokens=wish == "long")


def _halves(arguments):
    text = json.dumps(arguments)
    return text[:5], text[5:]


def _chat(turn, _):
    head = {"id": "chat_1", "created": 1, "model": "gpt-4o"}
    usage = {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": 100}
    usage["prompt_tokens_details"] = {"cached_tokens": 20}
    reason = "tool_calls" if turn.calls else "length" if turn.out_of_tokens else "stop"
    message, deltas = {"role": "assistant", "content": turn.text or None}, [{"content": word} for word in turn.words]
    for index, (name, arguments) in enumerate(turn.calls):
        call = {"id": f"call_{index}", "type": "function"}
        whole = call | {"function": {"name": name, "arguments": json.dumps(arguments)}}
        message.setdefault("tool_calls", []).append(whole)
        pieces = [call | {"function": {"name": name}}, *({"function": {"arguments": a}} for a in _halves(arguments))]
        deltas += [{"tool_calls": [piece | {"index": index}]} for piece in pieces]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}, {"choices": [], "usage": usage}]
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return (
        head | {"object": "chat.completion", "choices": [choice], "usage": usage},
        [*(head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks), "[DONE]"],
        {"error": {"message": "The server had an error.", "type": "server_error", "code": None}},
    )


def _responses(turn, body):
    usage = {"input_tokens": 60, "output_tokens": 40, "total_tokens": 100}
    usage |= {"input_tokens_details": {"cached_tokens": 20}, "output_tokens_details": {"reasoning_tokens": 0}}
    text = {"type": "output_text", "text": turn.text, "annotations": []}
    output = [{"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]}]
    output += [
        {"type": "function_call", "call_id": f"call_{index}", "name": name, "arguments": json.dumps(arguments)}
        for index, (name, arguments) in enumerate(turn.calls)
    ]
    status = "incomplete" if turn.out_of_tokens else "completed"
    head = {"id": f"{body.get('previous_response_id', 'resp')}+", "object": "response", "model": "gpt-4o", "output": []}
    whole = head | {"status": status, "output": output, "usage": usage}
    events = [
        {"type": "response.created", "response": head},
        *({"type": "response.output_text.delta", "delta": word} for word in turn.words),
        *({"type": "response.output_item.done", "item": item} for item in output),
        {"type": f"response.{status}", "response": whole},
    ]
    failed = head | {"status": "failed", "error": {"code": "server_error", "message": "The model failed."}}
    return whole, events, {"type": "response.failed", "response": failed}


def _anthropic(turn, _):
    blocks = [({"type": "text", "text": turn.text}, {"text": ""}, "text_delta", "text", turn.words)]
    for index, (name, arguments) in enumerate(turn.calls):
        block = {"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": arguments}
        blocks.append((block, {"input": {}}, "input_json_delta", "partial_json", _halves(arguments)))
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5"}
    usage = {"input_tokens": 40, "cache_read_input_tokens": 20, "output_tokens": 40}
    ending = {"stop_reason": "tool_use" if turn.calls else "max_tokens" if turn.out_of_tokens else "end_turn"}
    opening = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": head | opening}, {"type": "ping"}]
    for index, (block, empty, kind, field, pieces) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": {"type": kind, field: p}} for p in pieces]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": ending, "usage": {"output_tokens": 40}}, {"type": "message_stop"}]
    whole = head | ending | {"content": [block for block, *_ in blocks], "usage": usage}
    return whole, events, {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def _gemini(turn, _):
    def reply(parts, **ending):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **ending}]}

    calls = [
        {"functionCall": {"name": name, "args": given}, "thoughtSignature": "/3NpZw=="} for name, given in turn.calls
    ]
    usage = {"usageMetadata": {"promptTokenCount": 60, "candidatesTokenCount": 40, "totalTokenCount": 100}}
    reason = "MAX_TOKENS" if turn.out_of_tokens else "STOP"
    return (
        reply([{"text": turn.text}, *calls], finishReason=reason) | usage,
        [*(reply([{"text": word}]) for word in turn.words), reply(calls, finishReason=reason) | usage],
        {"error": {"code": 503, "message": "The model is overloaded.", "status": "UNAVAILABLE"}},
    )


def _bedrock(turn, _):
    content = [{"text": turn.text}] if turn.words else []
    events = [("messageStart", {"role": "assistant"})]
    events += [("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": word}}) for word in turn.words]
    events.append(("contentBlockStop", {"contentBlockIndex": 0}))
    for index, (name, arguments) in enumerate(turn.calls, 1):
        use, place = {"toolUseId": f"use_{index}", "name": name}, {"contentBlockIndex": index}
        content.append({"toolUse": use | {"input": arguments}})
        events.append(("contentBlockStart", place | {"start": {"toolUse": use}}))
        events += [("contentBlockDelta", place | {"delta": {"toolUse": {"input": a}}}) for a in _halves(arguments)]
        events.append(("contentBlockStop", place))
    ending = {"stopReason": "tool_use" if turn.calls else "max_tokens" if turn.out_of_tokens else "end_turn"}
    usage = {"usage": {"inputTokens": 60, "outputTokens": 40, "totalTokens": 100}, "metrics": {"latencyMs": 1}}
    return (
        {"output": {"message": {"role": "assistant", "content": content}}} | ending | usage,
        [*events, ("messageStop", ending), ("metadata", usage)],
        ("serviceUnavailableException", {"message": "Try later."}),
    )


def _server_sent(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def _frame(event):
    """A message of Amazon's binary event stream."""
    name, payload = event[0], json.dumps(event[1]).encode()
    kind = "exception" if name.endswith("Exception") else "event"
    fields = {f":{kind}-type": name, ":message-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH{len(value)}s", len(key), key.encode(), 7, len(value), value.encode())
        for key, value in fields.items()
    )
    message = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


_WIRES = {
    "/chat/completions": _chat,
    "/responses": _responses,
    "/messages": _anthropic,
    "generatecontent": _gemini,
    "/converse": _bedrock,
}
