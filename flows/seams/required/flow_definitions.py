"""A Flow class works out its definition on first use, and fails if another thread finishes doing so meanwhile."""

from __future__ import annotations

import threading
from functools import wraps
from typing import Any

from crewai.flow.runtime import Flow

_building = threading.RLock()


def install() -> None:
    define = vars(Flow)["flow_definition"].__func__

    # The lock is also taken outside a job, since the action Flow is built before its job has a scope.
    @wraps(define)
    def flow_definition(kind: type) -> Any:
        if vars(kind).get("_flow_definition") is not None:
            return define(kind)
        with _building:
            return define(kind)

    Flow.flow_definition = classmethod(flow_definition)  # type: ignore[method-assign, assignment]
