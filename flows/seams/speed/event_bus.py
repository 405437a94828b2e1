"""CrewAI hands each event to a thread pool, mostly for its own console. In a job, handlers with no output are skipped.

Every event is still made and numbered, and the user's listeners and stream sinks get it as they always did.
"""

from __future__ import annotations

import contextvars
import os
import random
import uuid
from collections.abc import Callable
from functools import wraps
from types import SimpleNamespace
from typing import Any

from crewai.events import base_events
from crewai.events import crewai_event_bus as bus
from crewai.events.event_listener import event_listener
from crewai.events.listeners.tracing import trace_listener
from crewai.events.stream_context import _stream_sinks
from crewai.events.utils.console_formatter import should_suppress_console_output
from crewai.execution import get_execution_uuid
from crewai.flow.runtime import Flow

from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.seams.patching import instead, replace, require_parameters

Handler = Callable[..., Any]

_CONSOLE, _TRACE = type(event_listener).__module__, trace_listener.__name__
#: Adds a model call's tokens to a Flow's totals.
_TALLY = f"{Flow._attach_usage_aggregation_listener.__qualname__}.<locals>._accumulate"

#: The kinds of event that have ever had a listener other than CrewAI's console, tracer and token counter.
_wanted: set[type] = set()
#: Apart from the user's generator, which may be seeded.
_ids = random.Random()


def install() -> None:
    bus._prepare_event, bus._sync_handlers, bus._async_handlers, event_listener._telemetry.ready  # noqa: B018
    require_parameters(bus.emit, "source", "event")
    require_parameters(bus._call_handlers, "source", "event", "handlers", "state")
    register = type(bus)._register_handler

    @wraps(register)
    def register_and_note(self: Any, event_type: type, handler: Handler, *args: Any, **kwargs: Any) -> None:
        _note(event_type, handler)
        register(self, event_type, handler, *args, **kwargs)

    replace(type(bus), "_register_handler", register_and_note)
    for kind, handlers in [*bus._sync_handlers.items(), *bus._async_handlers.items()]:
        for handler in handlers:
            _note(kind, handler)
    instead(type(bus), "emit", _emit)
    instead(type(bus), "_call_handlers", _call_handlers)
    instead(type(bus), "_record_event", _record)
    instead(Flow, "_copy_and_serialize_state", _copy_state)
    replace(base_events, "uuid", SimpleNamespace(**vars(base_events.uuid) | {"uuid4": _event_id}))  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=_ids.seed)


def _event_id() -> object:
    """The text of a random UUID. An event's id is no secret, so it need not cost a call of the kernel."""
    if current_scope.get() is None:
        return uuid.uuid4()
    digits = _ids.randbytes(15).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[12:15]}-a{digits[15:18]}-{digits[18:]}"


def _note(kind: type, handler: Handler) -> None:
    if getattr(handler, "__module__", None) not in (_CONSOLE, _TRACE) and not _is_tally(handler):
        _wanted.add(kind)


def _is_tally(handler: Handler) -> bool:
    return getattr(handler, "__qualname__", None) == _TALLY


def _at_work(handlers: Any) -> list[Handler]:
    muted = event_listener.formatter.console.quiet or should_suppress_console_output()
    idle = (
        _CONSOLE if muted and not event_listener._telemetry.ready else "",
        # These return at once inside any kickoff.
        _TRACE if get_execution_uuid() else "",
    )
    return [handler for handler in handlers if getattr(handler, "__module__", None) not in idle]


def _emit(_: Scope, original: Callable[..., Any], __: object, source: Any, event: Any) -> Any:
    handlers = _at_work(bus._sync_handlers.get(type(event), ()))
    if type(event) in bus._async_handlers or not all(map(_is_tally, handlers)):
        return original(bus, source, event)
    bus._prepare_event(source, event)
    if handlers:
        contextvars.copy_context().run(bus._call_handlers, source, event, frozenset(handlers), None)
    return None


def _call_handlers(
    _: Scope, original: Callable[..., None], __: object, source: Any, event: Any, handlers: Any, state: Any
) -> None:
    """The console's handlers come in pairs, so one must not run merely because a user listens to its event too."""
    original(bus, source, event, _at_work(handlers), state)


def _copy_state(scope: Scope, original: Callable[[Any], Any], flow: Any) -> Any:
    """CrewAI copies the state twice per step for its events. Skip those copies when nothing listens."""
    for_event = scope.subject is flow or flow.is_crewai_internal
    # The console reads no state, and the tracer is idle inside a kickoff.
    unread = not _wanted and not _stream_sinks.get() and get_execution_uuid()
    return {} if for_event and unread else original(flow)


def _record(_: Scope, original: Callable[..., None], __: object, event: Any) -> None:
    """CrewAI keeps every event of a kickoff for listeners and checkpoints. Without any, none is kept."""
    if _wanted:
        original(bus, event)
