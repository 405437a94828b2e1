"""Event listeners that are registered while a job runs.

A factory that makes a listener makes another in every attempt, and CrewAI would call them all. So, as with hooks, one
is global until the same crew registers the same code again. From then on each hears only the attempt that made it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from functools import wraps
from typing import Any

from crewai.events import crewai_event_bus as bus

from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.engine.users_code import code_of, is_users_module
from crewledger.flows.seams.patching import instead, replace, require_parameters
from crewledger.flows.seams.required.crew_hooks import Owner, hook_name, owner_of

Handler = Callable[..., Any]


@dataclass
class _Listener:
    owner: Owner
    #: The crew's id and the handler's code.
    source: tuple[str, object]
    private: bool = False


_lock = threading.Lock()
_listeners: dict[tuple[type, Handler], _Listener] = {}


def install() -> None:
    instead(type(bus), "_register_handler", _register)
    instead(type(bus), "off", _unregister)
    call, call_async = type(bus)._call_handlers, type(bus)._acall_handlers
    for function in (call, call_async):
        require_parameters(function, "self", "source", "event", "handlers", "state")

    @wraps(call)
    def call_own(self: Any, source: Any, event: Any, handlers: Any, state: Any) -> None:
        call(self, source, event, _listening_here(event, handlers), state)

    @wraps(call_async)
    async def call_own_async(self: Any, source: Any, event: Any, handlers: Any, state: Any) -> None:
        await call_async(self, source, event, _listening_here(event, handlers), state)

    replace(type(bus), "_call_handlers", call_own)
    replace(type(bus), "_acall_handlers", call_own_async)


def _register(
    scope: Scope,
    original: Callable[..., None],
    _: object,
    event_type: type,
    handler: Handler,
    *args: Any,
    **kwargs: Any,
) -> None:
    module = str(getattr(handler, "__module__", None))
    if not module.startswith("crewai."):
        for ended in _note(scope, event_type, handler):
            # Outside the job, since that listener is not one of its own.
            Context().run(bus.off, event_type, ended)
        for outer in scope.lineage() if is_users_module(module) else ():
            outer.hooks.append(hook_name(handler))
    original(bus, event_type, handler, *args, **kwargs)


def _unregister(scope: Scope, original: Callable[..., None], _: object, event_type: type, handler: Handler) -> None:
    original(bus, event_type, handler)
    if _listeners.pop((event_type, handler), None):
        for outer in scope.lineage():
            if hook_name(handler) in outer.hooks:
                outer.hooks.remove(hook_name(handler))


def _note(scope: Scope, event_type: type, handler: Handler) -> list[Handler]:
    """Returns the handlers that this one replaces."""
    new = _Listener(owner_of(scope), (scope.run.job.crew_id, code_of(handler) or type(handler)))
    with _lock:
        twins = {
            other: listener
            for (kind, other), listener in list(_listeners.items())
            if kind is event_type and listener.source == new.source and listener.owner != new.owner
        }
        # CrewAI keeps a set, so one function that every attempt registers is called once.
        twins.pop(handler, None)
        for listener in twins.values():
            listener.private = new.private = True
        ended = [other for other, listener in twins.items() if listener.owner[0].halt]
        for other in ended:
            _listeners.pop((event_type, other), None)
        _listeners[event_type, handler] = new
    return ended


def _listening_here(event: Any, handlers: Any) -> Any:
    if not _listeners:
        return handlers
    owner = (scope := current_scope.get()) and owner_of(scope)
    noted = ((handler, _listeners.get((type(event), handler))) for handler in handlers)
    return frozenset(handler for handler, each in noted if not (each and each.private and each.owner != owner))
