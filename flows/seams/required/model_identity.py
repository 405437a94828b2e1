"""What makes one model call the same as another, so that a record answers only its own."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel, PydanticUserError

from crewledger.flows.engine.calls.models import Prompt
from crewledger.flows.engine.matching.prompts import fingerprint
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.store.records import PLAIN_CODE

_SETTINGS = ("model", "temperature", "top_p", "seed", "max_tokens", "reasoning_effort", "previous_response_id")
#: The scopes in which a model call is made by the user's own code.
_USER_CODE = (*PLAIN_CODE, "effect", "read")
#: Where a message of the Responses API keeps what other messages have as `content`.
_OTHER_CONTENT = ("name", "arguments", "output")

_schemas: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def prompt_of(llm: Any, given: Mapping[str, Any], own: Mapping[str, Any]) -> Prompt:
    """`given` holds the arguments of `call` by name, and `own` those of them that only a custom model knows."""
    messages, shape, fields = given.get("messages"), given.get("response_model"), vars(llm)
    texts, model = _texts(messages), str(llm.model)
    listed = [each for each in messages if isinstance(each, dict)] if isinstance(messages, list) else []
    tools = sorted(map(_tool_name, given.get("tools") or ()))
    rest = [
        schema_text(shape or fields.get("response_format")),
        str(fields.get("instructions") or ""),
        *(attachments_digest(message["files"]) for message in listed if message.get("files")),
        *(str(message[name]) for message in listed for name in _OTHER_CONTENT if name in message),
        *(f"{name}: {_plain_text(own[name])}" for name in sorted(own)),
    ]
    options = _digest(repr([*(fields.get(name) for name in _SETTINGS), *tools]))
    # User code may put one question to several models. An agent's call is known by its task, so the agent may get
    # another model or tool while its job waits.
    if (scope := current_scope.get()) and scope.kind in _USER_CODE and not given.get("from_agent"):
        rest.append(options)
    conversation = _digest(f"{options} {getattr(llm, 'last_response_id', '')}")
    return Prompt(
        fingerprint([*texts, *rest], hint=f"{model} {conversation[:8]}"),
        lambda: fingerprint([*texts, getattr(shape, "__name__", "")], hint=model),
    )


def input_files_digest(position: int, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """For the arguments of a kickoff, which takes `input_files` at this position. Empty if it has none."""
    files = args[position] if len(args) > position else kwargs.get("input_files")
    return attachments_digest(files)[:20] if files and isinstance(files, Mapping) else ""


def attachments_digest(files: Mapping[str, Any]) -> str:
    """Files count by their content, and not by where they are: a temporary folder differs in each attempt."""
    return _digest(json.dumps({str(name): _digest(_content(file)) for name, file in files.items()}, sort_keys=True))


def schema_text(shape: Any) -> str:
    if not (isinstance(shape, type) and issubclass(shape, BaseModel)):
        return json.dumps(shape, sort_keys=True, default=lambda _: "") if shape else ""
    if shape not in _schemas:
        schema: Any = list(shape.model_fields)
        with suppress(PydanticUserError):
            schema = shape.model_json_schema()
        _schemas[shape] = f"{shape.__name__} {_stable(schema)}"
    return _schemas[shape]


def _stable(schema: Any) -> str:
    """Leaves out what differs between processes: defaults, and the order of choices that came from a set."""
    if isinstance(schema, dict):
        return str(sorted(f"{name}: {_stable(value)}" for name, value in schema.items() if name != "default"))
    return str(sorted(map(_stable, schema))) if isinstance(schema, list) else str(schema)


def _content(file: Any) -> str | bytes:
    source = getattr(file, "source", file)
    # Reading would download what the provider may be meant to fetch for itself.
    if url := getattr(source, "url", None):
        return str(url)
    if isinstance(source, bytes):
        return source
    with suppress(OSError, ValueError):
        # A path's source keeps what it first reads, and CrewAI may be going to read it only later.
        if isinstance(path := getattr(source, "path", source), str | Path):
            return getattr(source, "_content", None) or Path(path).read_bytes()
        # CrewAI's other sources keep what they have read. Reading any other stream would use it up.
        if isinstance(source, BaseModel) and (read := getattr(source, "read", None)):
            return bytes(read())
    return str(source if isinstance(source, str | Path) else getattr(source, "filename", ""))


def _texts(messages: Any) -> list[str]:
    """The text of the messages, without the ids of tool calls, which some providers generate anew each time."""
    if not isinstance(messages, list):
        return [str(messages)]
    texts = []
    for message in messages:
        fields = message if isinstance(message, dict) else {"content": message}
        content = fields.get("content")
        texts += [str(fields.get("role")), content if isinstance(content, str) else json.dumps(content, default=str)]
        texts += [str(call.get("function")) for call in fields.get("tool_calls") or () if isinstance(call, dict)]
    return texts


def _plain_text(value: Any) -> str:
    """An object such as a client counts by its class alone, since its text may hold its address."""
    try:
        return json.dumps(value, default=lambda other: type(other).__name__)
    except (TypeError, ValueError):
        return type(value).__name__


def _tool_name(tool: Any) -> str:
    if not isinstance(tool, dict):
        return str(getattr(tool, "name", type(tool).__name__))
    inner = tool.get("function") or tool.get("toolSpec")
    return _tool_name(inner) if inner else str(tool.get("name") or tool.get("type"))


def _digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode(errors="replace") if isinstance(content, str) else content).hexdigest()
