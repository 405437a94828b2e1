"""What a process imports before it is forked, so that its children start in milliseconds."""

import ctypes
import gc
import importlib
from contextlib import suppress

from crewledger.flows import seams

# A job makes several thousand, and nearly all go without the collector's help.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def preload(*modules: str) -> None:
    """Nothing of the user's may be among `modules`, and no Flow may have run: a child would hang."""
    with seams.collector_paused():
        _load(modules)
        # The collector would otherwise touch, and so copy, every page that the children share.
        gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # The imports leave some 50 MB freed but not returned. Only glibc has this call.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _load(modules: tuple[str, ...]) -> None:
    seams.install()
    for module in (
        "crewledger.flows.action_flow",
        "crewai.llms.providers.openai.completion",
        "crewai.hooks.contexts",
        "openai.resources",
        "genai_prices.data",
        "httpcore",
        "anyio._backends._asyncio",
        *modules,
    ):
        importlib.import_module(module)
    from crewai.agents.agent_executor import AgentExecutor
    from crewai.events import AgentExecutionCompletedEvent, AgentExecutionStartedEvent

    from crewledger.flows.action_flow import ActionFlow

    # What each child's first job would otherwise build for itself.
    for flow in (ActionFlow, AgentExecutor):
        flow.model_rebuild()
        flow.flow_definition()
    for event in (AgentExecutionStartedEvent, AgentExecutionCompletedEvent):
        event.model_rebuild(raise_errors=False)
    # A child meets a damaged CA bundle again, in the job that needs it.
    with suppress(OSError):
        importlib.import_module("crewledger.flows.seams.speed.tls_context").shared_context()
