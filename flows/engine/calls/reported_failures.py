"""A tool may return its failure instead of raising it. Either way, nobody knows whether it took effect."""

from __future__ import annotations

from typing import Any

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.receipts import NotApplied

#: The reasons for which CrewAI's `ToolFailure` says that the call was never begun.
_NEVER_BEGUN = ("usage_limit", "unknown_tool", "invalid_input")


class ReportedFailure(Exception):
    """Takes such a result through the ledger as an error. The tool's caller is given `result`, as in CrewAI."""

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message)
        self.result = result


class ReportedRefusal(ReportedFailure, NotApplied):
    pass


def raise_if_failed(scope: Scope, result: Any) -> None:
    """Judge what the effect with this scope has returned."""
    from crewai.tools.tool_failure import ToolFailure

    if isinstance(result, ToolFailure):
        raise (ReportedRefusal if result.reason in _NEVER_BEGUN else ReportedFailure)(result.message, result)
    if scope.remote_error is not None:
        raise ReportedFailure(scope.remote_error, result)
