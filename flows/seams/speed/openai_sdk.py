"""The OpenAI SDK walks type hints in Python for each message sent and each chunk read. Well-formed ones skip that."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from openai._base_client import BaseClient
from openai.resources.chat.completions import completions
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import ValidationError

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead

_REPLIES = (ChatCompletion, ChatCompletionChunk)
#: Nothing in these has another name or form on the wire, so plain JSON in them is sent as it is.
_SENT_AS_GIVEN = ("messages", "tools")


def install() -> None:
    instead(BaseClient, "_process_response_data", _parse)
    instead(completions, "maybe_transform", _transform)
    for reply in _REPLIES:
        reply.model_rebuild()


def _parse(_: Scope, original: Callable[..., Any], /, *args: Any, **given: Any) -> Any:
    if (kind := given.get("cast_to")) in _REPLIES and "data" in given:
        # The SDK is lenient, so a reply that strays from the schema is left to it.
        with suppress(ValidationError):
            return kind.model_validate(given["data"], strict=True)
    return original(*args, **given)


def _transform(_: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not args or type(body := args[0]) is not dict:
        return original(*args, **kwargs)
    plain = {name: body[name] for name in _SENT_AS_GIVEN if type(body.get(name)) is list and _is_json(body[name])}
    return original(body | {name: [] for name in plain}, *args[1:], **kwargs) | plain


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_json, value.values()))
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)
