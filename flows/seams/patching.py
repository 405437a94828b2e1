"""How a seam takes hold of a function of CrewAI. Each of these raises AttributeError if that is not there."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from pydantic import BaseModel
from wrapt import register_post_import_hook

from crewledger.flows.engine.contact.threads import scope_in_force
from crewledger.flows.engine.scopes.unwinding import skip_handlers
from crewledger.receipts.codec import subclasses
from crewledger.receipts.support.procedure import Procedure, drive, drive_async

#: Takes the scope, the original function and the call's arguments.
Seam = Callable[..., Procedure[Any]]

_wrappers: WeakSet[Callable[..., Any]] = WeakSet()


def around(owner: Any, names: str | tuple[str, ...], seam: Seam, *, always: bool = False) -> None:
    """Send calls made in a run through a procedure, which serves sync and async functions alike.

    With `always`, the seam also gets the calls made with no scope, or off the record.
    """
    for name in [names] if isinstance(names, str) else names:
        setattr(owner, name, wrapped(getattr(owner, name), seam, always=always))


def wrapped(original: Callable[..., Any], seam: Seam, *, always: bool = False) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        scope = scope_in_force()
        if always or (scope and not scope.unrecorded):
            try:
                return drive(seam(scope, original, *args, **kwargs), finish_coroutines=bool(scope))
            except Exception:
                skip_handlers(scope)
                raise
        return original(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        scope = scope_in_force()
        if always or (scope and not scope.unrecorded):
            try:
                return await drive_async(seam(scope, original, *args, **kwargs))
            except Exception:
                skip_handlers(scope)
                raise
        return await original(*args, **kwargs)

    wrapper = functools.wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)
    _wrappers.add(wrapper)
    return wrapper


def instead(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """In a run, call `replacement(scope, original, *arguments)`, a plain function, in the original's place."""
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        scope = scope_in_force()
        return replacement(scope, original, *args, **kwargs) if scope else original(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    setattr(owner, name, functools.wraps(original)(call_async if inspect.iscoroutinefunction(original) else call))


def around_overrides(base: type[Any], names: tuple[str, ...], seam: Seam, *, spare: tuple[Any, ...] = ()) -> None:
    """Wrap these methods on every subclass of `base`, now and in future, unless they are among `spare`."""
    for name in names:
        getattr(base, name)

    def wrap(kind: type) -> None:
        for name in names:
            method = inspect.getattr_static(kind, name)
            if inspect.isfunction(method) and method not in _wrappers and method not in (*spare, vars(base).get(name)):
                setattr(kind, name, wrapped(method, seam, always=True))

    earlier = inspect.getattr_static(base, "__init_subclass__")

    @functools.wraps(getattr(earlier, "__func__", earlier))
    def on_subclass(kind: type, /, **kwargs: Any) -> None:
        earlier.__get__(None, kind)(**kwargs)
        wrap(kind)

    base.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment]
    for kind in subclasses(base):
        wrap(kind)


def when_imported(module: str, patch: Callable[[Any], None]) -> None:
    """Patch a module that is optional or slow to import: now if it is loaded, and otherwise as it loads."""
    register_post_import_hook(patch, module)


def require_private(model: type[BaseModel], *names: str) -> None:
    for name in names:
        if name not in model.__private_attributes__:
            raise AttributeError(f"{model.__name__} has no private attribute {name}")
