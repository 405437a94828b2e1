"""Hooks that are registered while a job runs.

CrewAI keeps all hooks in lists of the process, and each instance of a `@CrewBase` class adds its own again. Every
attempt builds an instance, so they would pile up and act on other jobs. Here they act only in the job that made them.

Any other hook is global, as in CrewAI: a module may register it once, when a job first imports that module. If another
job of the same crew registers the same function, it is evidently made for each job, and is treated so from then on.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from crewai.hooks import llm_hooks, tool_hooks
from crewai.hooks.dispatch import InterceptionPoint, _global_hooks
from crewai.project import crew_base

from crewledger.flows.engine.scopes.control import Control
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.seams.patching import instead

#: An attempt, and the item of its batch. Each item builds a crew of its own.
Owner = tuple[Control, int]

#: CrewAI's older names for four of its lists, and the modules that hold those.
_ALIASES = {
    "before_llm_call": (llm_hooks, InterceptionPoint.PRE_MODEL_CALL),
    "after_llm_call": (llm_hooks, InterceptionPoint.POST_MODEL_CALL),
    "before_tool_call": (tool_hooks, InterceptionPoint.PRE_TOOL_CALL),
    "after_tool_call": (tool_hooks, InterceptionPoint.POST_TOOL_CALL),
}

_lock = threading.RLock()
_for_crew_class: ContextVar[bool] = ContextVar("crewledger_crew_class_hooks", default=False)
_built_by: WeakKeyDictionary[Any, Owner] = WeakKeyDictionary()


def install() -> None:
    instead(crew_base, "_register_crew_hooks", _register_for_instance)
    for point, hooks in _global_hooks.items():
        _global_hooks[point] = _HookList(hooks)
    for name, (module, point) in _ALIASES.items():
        getattr(module, f"_{name}_hooks")
        setattr(module, f"_{name}_hooks", _global_hooks[point])


def adopt_hooks(scope: Scope, crew: Any) -> None:
    """Give this job the hooks of a `@CrewBase` instance that an earlier job built and a cache has kept."""
    for callback in map(inspect.unwrap, crew.after_kickoff_callbacks if _built_by else ()):
        if getattr(callback, "__name__", "") != "bound_callback":
            continue
        instance = inspect.getclosurevars(callback).nonlocals.get("instance")
        if instance is not None and _built_by.get(instance, owner_of(scope)) != owner_of(scope):
            for name, hook in instance._registered_hook_functions:
                hooks = _global_hooks[_ALIASES[name][1] if name in _ALIASES else InterceptionPoint(name)]
                with _lock:
                    if isinstance(hooks, _HookList) and hook not in hooks:
                        hooks.add(_JobHook(hook, scope, private=True))


def _register_for_instance(scope: Scope, original: Callable[..., None], instance: Any, kind: type) -> None:
    token = _for_crew_class.set(True)
    try:
        original(instance, kind)
    finally:
        _for_crew_class.reset(token)
    if hasattr(instance, "_registered_hook_functions"):
        _built_by[instance] = owner_of(scope)


def owner_of(scope: Scope) -> Owner:
    return scope.run.control, scope.task.get("item_index", 0)


def hook_name(hook: Callable[..., Any]) -> str:
    return getattr(hook, "__name__", type(hook).__name__)


class _JobHook:
    """A hook that a job registered. Within that job it equals the plain hook, so that CrewAI can unregister it."""

    def __init__(self, hook: Callable[[Any], Any], scope: Scope, *, private: bool) -> None:
        functools.update_wrapper(self, hook, updated=())
        self.hook, self.owner, self.private = hook, owner_of(scope), private
        function = inspect.unwrap(getattr(hook, "func", hook))
        self.source = (scope.run.job.crew_id, getattr(function, "__code__", type(function)))

    def acts_here(self) -> bool:
        return not self.private or bool((scope := current_scope.get()) and owner_of(scope) == self.owner)

    def __call__(self, context: Any) -> Any:
        return self.hook(context) if self.acts_here() else None

    def __eq__(self, other: object) -> bool:
        return self is other or (self.acts_here() and self.hook == other)

    def __hash__(self) -> int:
        return hash(self.hook)


class _HookList(list[Any]):
    def append(self, hook: Any) -> None:
        if scope := current_scope.get():
            self.add(_JobHook(hook, scope, private=_for_crew_class.get()))
            for outer in scope.lineage():
                outer.hooks.append(hook_name(hook))
        else:
            super().append(hook)

    def add(self, new: _JobHook) -> None:
        with _lock:
            others = [hook for hook in self if isinstance(hook, _JobHook) and hook.owner != new.owner]
            for hook in others:
                if hook.source == new.source:
                    hook.private = new.private = True
            ended = {id(hook) for hook in others if hook.private and hook.owner[0].halt}
            self[:] = [*(hook for hook in self if id(hook) not in ended), new]

    def copy(self) -> list[Any]:
        return [hook for hook in self[:] if not _is_another_jobs(hook)]

    def clear(self) -> None:
        with _lock:
            self[:] = filter(_is_another_jobs, self[:])


def _is_another_jobs(hook: Any) -> bool:
    return isinstance(hook, _JobHook) and not hook.acts_here()
