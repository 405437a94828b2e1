"""How a seam replaces a function of CrewAI. Each of these raises if what it is to replace is not there."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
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


@dataclass
class _Batch:
    """The patches of one seam."""

    on_misfit: Callable[[Exception], None]
    undo: ExitStack = field(default_factory=ExitStack)
    failed: bool = False


_batch: ContextVar[_Batch] = ContextVar("crewledger_patches")


@contextmanager
def all_or_nothing(on_misfit: Callable[[Exception], None]) -> Iterator[None]:
    """If the block raises, undo its patches and call `on_misfit`. That is also called if a `when_imported` fails."""
    token = _batch.set(batch := _Batch(on_misfit))
    try:
        yield
    except Exception as error:
        batch.failed = True
        batch.undo.close()
        on_misfit(error)
    finally:
        _batch.reset(token)


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a class or a module, so that `all_or_nothing` can undo it."""
    undo = partial(setattr, owner, name, vars(owner)[name]) if name in vars(owner) else partial(delattr, owner, name)
    setattr(owner, name, value)
    _batch.get().undo.callback(undo)


def around(owner: Any, names: str | tuple[str, ...], seam: Seam, *, always: bool = False) -> None:
    """Send calls made in a job through a procedure, which serves sync and async functions alike.

    With `always`, the seam also gets the calls made outside any job, or inside work that is recorded as a whole.
    """
    for name in [names] if isinstance(names, str) else names:
        replace(owner, name, wrapped(getattr(owner, name), seam, always=always))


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


def is_wrapped(function: Callable[..., Any]) -> bool:
    """Whether calling it goes through a seam, perhaps below another library's decorator."""
    return _is_wrapper(inspect.unwrap(getattr(function, "__func__", function), stop=_is_wrapper))


def _is_wrapper(function: Any) -> bool:
    return inspect.isfunction(function) and function in _wrappers


def instead(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """In a job, call `replacement(scope, original, *arguments)`, a plain function, in the original's place."""
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        scope = scope_in_force()
        return replacement(scope, original, *args, **kwargs) if scope else original(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    replace(owner, name, functools.wraps(original)(call_async if inspect.iscoroutinefunction(original) else call))


def around_overrides(base: type[Any], names: tuple[str, ...], seam: Seam, *, spare: tuple[Any, ...] = ()) -> None:
    """Wrap these methods on every subclass of `base`, now and in future, unless they are among `spare`."""
    for name in names:
        getattr(base, name)

    def wrap(kind: type, put: Callable[[type, str, Any], None]) -> None:
        for name in names:
            method = inspect.getattr_static(kind, name)
            if inspect.isfunction(method) and method not in _wrappers and method not in (*spare, vars(base).get(name)):
                put(kind, name, wrapped(method, seam, always=True))

    earlier = inspect.getattr_static(base, "__init_subclass__")

    @functools.wraps(getattr(earlier, "__func__", earlier))
    def on_subclass(kind: type, /, **kwargs: Any) -> None:
        earlier.__get__(None, kind)(**kwargs)
        wrap(kind, setattr)

    replace(base, "__init_subclass__", classmethod(on_subclass))
    for kind in subclasses(base):
        wrap(kind, replace)


def when_imported(module: str, patch: Callable[[Any], None]) -> None:
    """Patch a module that is optional or slow to import: now if it is loaded, and otherwise as it loads."""
    if module.startswith("crewai.") and not module_exists(module):
        raise ModuleNotFoundError(f"No module named {module!r}")
    if module in sys.modules:
        patch(importlib.import_module(module))
        return
    batch = _batch.get()

    def on_import(loaded: Any) -> None:
        if not batch.failed:
            with all_or_nothing(batch.on_misfit):
                patch(loaded)

    register_post_import_hook(on_import, module)


def module_exists(module: str) -> bool:
    """Imports nothing, unlike `find_spec`, which imports the packages above the module."""
    package, *parts = module.split(".")
    spec = find_spec(package)
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None


def require_parameters(function: Callable[..., Any], *names: str) -> None:
    if (found := tuple(inspect.signature(function).parameters)) != names:
        raise TypeError(f"{function.__qualname__} takes ({', '.join(found)}), not ({', '.join(names)})")


def require_private(model: type[BaseModel], *names: str) -> None:
    for name in names:
        if name not in model.__private_attributes__:
            raise AttributeError(f"{model.__name__} has no private attribute {name}")
