"""The text that a model is shown for a tool's result, where a second process would word it differently."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewai.tools import base_tool, structured_tool
from crewai.utilities import tool_result_artifacts

from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.support.procedure import Procedure


def install() -> None:
    for module in (base_tool, structured_tool):
        around(module, "_format_tool_output_for_agent", _wording)
    around(tool_result_artifacts, "token_urlsafe", _file_name)


def _wording(scope: Scope, original: Callable[..., str], tool: Any, result: Any) -> Procedure[Any]:
    """A value that is equal may print differently, as a set does under another hash seed."""
    word = partial(original, tool, result)
    try:
        stem = None if isinstance(result, str) else codec.digest(codec.encode(result))[:20]
    except UnstorableValue:
        stem = None
    return (yield from recorded.call(scope, "memo", "wording", word, stem=stem)) if stem else (yield word)


def _file_name(scope: Scope, original: Callable[..., str], *args: Any) -> Procedure[Any]:
    """An oversized result goes to a file with a random name, which recorded answers then ask for."""
    return recorded.call(scope, "memo", "result file", partial(original, *args))
