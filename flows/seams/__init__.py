"""Everything that patches CrewAI or uses a private name of it: one seam to a file.

Outside a run they change no result. A few still look on there: at listeners, new subclasses, threads and queues.
"""

from __future__ import annotations

import gc
import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from crewledger.flows.model.errors import UnsupportedCrewAI

SEAMS = (
    # Before "contact", whose wrappers of the same functions look at their callers.
    "required.timeouts",
    "required.internal_flow",
    "required.contact",
    "required.credentials",
    "required.generated_values",
    "required.model_calls",
    "required.model_usage",
    "required.token_counts",
    "features.streaming",
    "features.structured_repair",
    "features.mcp_calls",
    "required.tool_calls",
    "required.tool_results",
    "required.crews",
    "required.tasks",
    "required.answers",
    "features.time_limits",
    "features.a2a_calls",
    "features.artifacts",
    "required.crew_hooks",
    "required.callbacks",
    "required.flow_steps",
    "required.live_objects",
    "features.task_feedback",
    "features.flow_feedback",
    "features.start_from_task",
    "features.training",
    "features.knowledge",
    "features.recall",
    "features.memory",
    "required.tracing",
    "required.console",
    "speed.tls_context",
    "speed.state_classes",
    "features.crew_replay",
    "speed.flow_loop",
    "speed.flow_wiring",
    "required.flow_definitions",
    "speed.file_store",
    "speed.event_bus",
    "speed.openai_sdk",
)

_NO_EGRESS = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
_lock = threading.Lock()
_installed: set[str] = set()


def keep_crewai_offline() -> None:
    """Turn off what CrewAI would send of its own accord, unless the operator has turned it on."""
    for name, value in _NO_EGRESS.items():
        os.environ.setdefault(name, value)


def egress_turned_on() -> list[str]:
    """The variables by which the operator has done so."""
    spellings = {"true": ("true", "1"), "false": ("false", "0", "")}
    return [
        f"{name}={os.environ[name]}"
        for name, off in _NO_EGRESS.items()
        if os.environ.get(name, off).lower() not in spellings[off.lower()]
    ]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing CrewAI makes little garbage, and a tenth of its time would go on looking for it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def install() -> None:
    """Put every seam in place, once. A CrewAI that lacks one is refused by name and never run unprotected."""
    with _lock:
        keep_crewai_offline()
        for name in SEAMS:
            if name not in _installed:
                try:
                    with collector_paused():
                        importlib.import_module(f"{__name__}.{name}").install()
                except (ImportError, AttributeError, KeyError) as error:
                    raise UnsupportedCrewAI(
                        f"the installed CrewAI does not fit the seam {name!r} ({error}); "
                        "install the version that crewledger requires"
                    ) from error
                _installed.add(name)
