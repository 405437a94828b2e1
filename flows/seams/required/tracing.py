"""`tracing=True` in a crew would send its prompts to CrewAI's servers. In a job, the operator's setting decides."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from crewai.events.listeners.tracing import utils

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import instead


def install() -> None:
    original = utils.should_enable_tracing
    # It is imported by name all over CrewAI.
    for name, module in list(sys.modules.items()):
        if name.startswith("crewai.") and vars(module).get("should_enable_tracing") is original:
            instead(module, "should_enable_tracing", _decide)


def _decide(_: Scope, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    return os.environ.get("CREWAI_TRACING_ENABLED", "").lower() in ("true", "1") and original(*args, **kwargs)
