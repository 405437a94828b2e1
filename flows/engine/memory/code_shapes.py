"""What code can reach: the variables that a function names, the attributes of a class, what a wrapper wraps."""

from __future__ import annotations

import gc
import linecache
import os
import random
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from importlib.util import resolve_name
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from crewledger.flows.engine.memory import syntax
from crewledger.flows.engine.memory.shapes import Members, Shape, Variable, own_dict
from crewledger.flows.engine.memory.transient import transient_fields, transient_variables
from crewledger.flows.engine.users_code import Names, is_users_function, is_users_module, names_in

_CHANGE_THE_PROCESS = frozenset({"environ", "putenv", "unsetenv", "load_dotenv", "chdir"})
#: Code that seeds a library's generator expects the numbers that follow from that.
_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand"}
_DRAWS = frozenset(random.__all__)
_OF_FRAMEWORKS = ("model_config", "model_post_init", "_abc_impl", "_flow_definition")
WORKING_DIRECTORY = "the working directory"


class Process:
    """Stands for the environment variables and the working directory."""


PROCESS = Process()


class ProcessShape(Shape):
    kind = "attribute"

    def members(self, value: Any) -> Members:
        return {**os.environ, WORKING_DIRECTORY: os.getcwd()}

    def is_unchanged(self, value: Any, members: Members) -> bool:
        return bool(self.members(value) == members)

    def is_read_unseen(self, key: Any) -> bool:
        return True

    def own_keys(self, value: Any, members: Members) -> list[Any]:
        return []

    def put(self, value: Any, key: Any, member: Any) -> None:
        if key == WORKING_DIRECTORY:
            os.chdir(member)
        else:
            os.environ[key] = member

    def remove(self, value: Any, key: Any) -> None:
        os.environ.pop(key, None)


class Function(Shape):
    def links(self, value: FunctionType) -> dict[str, Any]:
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        if not is_users_function(value):
            held = {name: each for name, cell in cells.items() for each in _contents(cell) if _may_be_the_users(each)}
            return held | {"__wrapped__": vars(value).get("__wrapped__")}
        if value.__code__.co_filename == "<dynamic-code>":
            syntax.locate(value.__code__, str(value.__globals__.get("__file__")))
        names = names_in(value.__code__)
        links = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__, "__dict__": vars(value)}
        found: dict[str, Any] = dict(_variables(value.__globals__, names, "", set()))
        for module in _imported_modules(value):
            found |= _of_module(sys.modules.get(module), names, f"{module}.", set())
        for name, cell in cells.items():
            held_now = next(_contents(cell), None)
            found |= _of_module(held_now, names, f"{name}.", set())
            found[name] = held_now if _is_code(held_now) and name not in names.assigned else Variable(cell, name)
        if not _CHANGE_THE_PROCESS.isdisjoint(names.mentioned):
            found["os.environ"] = PROCESS
        for module, name in _GENERATORS.items() if _draws_seeded_numbers(value, names) else ():
            if module in sys.modules:
                found[module] = Variable(vars(sys.modules[module]), name)
        if {"sys", "path"} <= names.mentioned:
            found["sys.path"] = Variable(vars(sys), "path")
        return links | found


class Wrapper(Shape):
    """A method, a partial, a property or a decorator's object."""

    def __init__(self, *attributes: str) -> None:
        self._attributes = attributes

    def links(self, value: Any) -> dict[str, Any]:
        links = {}
        for name in self._attributes:
            with suppress(AttributeError):
                links[name] = object.__getattribute__(value, name)
        return links


class Cache(Wrapper):
    """A function under `functools.cache`. It makes its results again, but not what was done to them afterwards."""

    kind, sealed = "whole", True

    def members(self, value: Any) -> Members:
        held = [each for each in gc.get_referents(value) if each is not value.__dict__ and not callable(each)]
        tables = [each for each in held if type(each) is dict]
        if value.cache_info().maxsize is None:
            return [result for table in tables for result in table.copy().values()]
        # A bounded cache refers to its results itself. Its own table comes last.
        return [each for each in held if each is not tables[-1]]


class PerThread(Shape):
    """A context variable or a `threading.local`. What it holds depends on who asks."""

    def current(self, value: Any) -> Any:
        return value.get(None) if type(value) is ContextVar else own_dict(value)


class Class(Shape):
    kind = "attribute"

    def members(self, value: type) -> Members:
        return vars(value).copy()

    def containers(self, value: type) -> list[Any]:
        # The dict behind the read-only view.
        return gc.get_referents(vars(value))

    def watches(self, value: type, key: str) -> bool:
        if key.startswith("__"):
            return type(vars(value).get(key)) is FunctionType
        return key not in _OF_FRAMEWORKS and key not in transient_fields(value)

    def links(self, value: type) -> dict[str, Any]:
        return {"__bases__": value.__bases__}

    def put(self, value: type, key: str, member: Any) -> None:
        type.__setattr__(value, key, member)

    def remove(self, value: type, key: str) -> None:
        with suppress(AttributeError):
            type.__delattr__(value, key)


def _imported_modules(function: FunctionType) -> Iterator[str]:
    """The modules that a function imports when it runs."""
    for name, level in names_in(function.__code__).imports:
        with suppress(ImportError, TypeError):
            yield resolve_name("." * level + name, function.__globals__.get("__package__"))


def _draws_seeded_numbers(function: FunctionType, names: Names) -> bool:
    """Numbers that nobody seeded may as well be others after a crash."""
    drawn = (getattr(function.__globals__.get(name), "__self__", None) for name in names.mentioned if name in _DRAWS)
    if "random" not in names.mentioned and not any(isinstance(each, random.Random) for each in drawn):
        return False
    return "seed" in names.mentioned or _seeds(str(function.__globals__.get("__file__")))


@lru_cache(maxsize=256)
def _seeds(file: str) -> bool:
    return any(re.match(r"\s*([\w.]*random\.)?seed\(", line) for line in linecache.getlines(file))


def _variables(namespace: dict[str, Any], names: Names, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    present = names.mentioned & namespace.keys()
    for name in sorted((present | names.assigned) - transient_variables(namespace)):
        value = namespace.get(name)
        yield from _of_module(value, names, f"{prefix}{name}.", seen).items()
        if name in names.assigned and (name in present or prefix or name in names.assigned_globals):
            yield prefix + name, Variable(namespace, name)
        elif name in present and not name.startswith("__"):
            yield prefix + name, value if _is_code(value) else Variable(namespace, name)


def _of_module(module: Any, names: Names, prefix: str, seen: set[int]) -> dict[str, Any]:
    """Of a library's module, only the settings that the code assigns."""
    if not issubclass(type(module), ModuleType) or id(module) in seen or (namespace := own_dict(module)) is None:
        return {}
    seen.add(id(module))
    if is_users_module(str(namespace.get("__name__"))):
        return dict(_variables(namespace, names, prefix, seen))
    settings = (name for name in names.assigned & namespace.keys() if not _is_code(namespace[name]))
    return {prefix + name: Variable(namespace, name) for name in settings}


def _contents(cell: Any) -> Iterator[Any]:
    with suppress(ValueError):
        yield cell.cell_contents


def _is_code(value: Any) -> bool:
    return issubclass(type(value), FunctionType | BuiltinFunctionType | type | ModuleType)


def _may_be_the_users(value: Any) -> bool:
    return type(value) in (FunctionType, MethodType) or is_users_module(str(type(value).__module__))
