"""What a process imports before it is forked, so that its children start in milliseconds."""

import ctypes
import gc
import importlib
from contextlib import suppress

from crewledger.flows import seams
from crewledger.flows.engine.users_code import note_preloaded

# Collect less often: a job makes thousands of objects, and reference counting frees nearly all.
# The older generations are small once the imports are frozen, so they are collected soon, before garbage piles up.
_THRESHOLDS = 10_000, 2, 2


def preload(*modules: str) -> None:
    """`modules` may hold none of the user's code, and no Flow may have run yet, or a forked child would hang."""
    with seams.collector_paused():
        _load(modules)
        note_preloaded()
        # The collector would otherwise touch, and so copy, every page that the children share.
        gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    # The imports leave some 50 MB freed but not returned. Only glibc has this call.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def load_for_command() -> None:
    """For a process that is ours and soon ends. The collector would go through CrewAI's imports again and again."""
    with seams.collector_paused():
        seams.install()
        gc.freeze()
    gc.set_threshold(*_THRESHOLDS)


def _load(modules: tuple[str, ...]) -> None:
    seams.install()
    # These only save time, so another release of their packages need not have them.
    for module in (
        "crewai.llms.providers.openai.completion",
        "crewai.hooks.contexts",
        "openai.resources",
        "genai_prices.data",
        "httpcore",
        "anyio._backends._asyncio",
    ):
        with suppress(ImportError):
            importlib.import_module(module)
    for module in modules:
        importlib.import_module(module)
    from crewai.agents.agent_executor import AgentExecutor
    from crewai.events import AgentExecutionCompletedEvent, AgentExecutionStartedEvent

    from crewledger.flows.action_flow import ActionFlow

    # Build now what each child's first job would otherwise build.
    for flow in (ActionFlow, AgentExecutor):
        flow.model_rebuild()
        flow.flow_definition()
    for event in (AgentExecutionStartedEvent, AgentExecutionCompletedEvent):
        event.model_rebuild(raise_errors=False)
    # A damaged CA bundle is reported later, by the job that needs it.
    if "speed.tls_context" not in seams.turned_off():
        with suppress(OSError):
            importlib.import_module("crewledger.flows.seams.speed.tls_context").shared_context()
