"""The text that a model is shown for a tool's result, where a second process would word it differently."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewai.tools import base_tool, structured_tool
from crewai.utilities import tool_result_artifacts

from crewledger.flows.replay import calls
from crewledger.flows.replay.scope import Scope
from crewledger.flows.seams.patching import around
from crewledger.receipts import codec
from crewledger.receipts.procedure import Procedure


def install() -> None:
    for module in (base_tool, structured_tool):
        around(module, "_format_tool_output_for_agent", _wording)
    around(tool_result_artifacts, "token_urlsafe", _file_name)


def _wording(scope: Scope, original: Callable[..., str], tool: Any, result: Any) -> Procedure[Any]:
    """A set prints in an order that differs between processes."""
    tree = None if isinstance(result, str) else codec.encode(result, stand_in=codec.opaque)
    if tree is None or 'set","v":' not in codec.dumps(tree):
        return (yield partial(original, tool, result))
    return (
        yield from calls.recorded(
            scope, "memo", "wording", partial(original, tool, result), stem=codec.digest(tree)[:20]
        )
    )


def _file_name(scope: Scope, original: Callable[..., str], *args: Any) -> Procedure[Any]:
    """An oversized result goes to a file with a random name, which recorded answers then ask for."""
    return calls.recorded(scope, "memo", "result file", partial(original, *args))
