"""Which code is the user's, and which names it mentions."""

from __future__ import annotations

import ast
import dis
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

_LIBRARY_FOLDERS = (*(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")), "<frozen")
_FRAMEWORK = frozenset({"crewai", "crewai_core", "crewai_tools", "crewledger", "builtins", "functools"})
#: The packages that jobs come from. They are the user's even where they are installed like a library.
_projects = {"__main__"}
#: The last module that was loaded before any of the user's, if that is known.
_last_preloaded: list[str] = []


class Names(NamedTuple):
    """What a function mentions, including the functions defined inside it."""

    mentioned: frozenset[str]
    #: The variables outside the function, and the attributes, that it assigns.
    assigned: frozenset[str]
    assigned_globals: frozenset[str]
    #: Each import as its module, and how many packages up it starts.
    imports: tuple[tuple[str, int], ...]


def add_project(target: Any) -> bool:
    """Count the package that a registry entry comes from as the user's. Returns whether that is news."""
    defined = target if isinstance(target, type | FunctionType) else type(target)
    package = str(defined.__module__).partition(".")[0]
    if package in _projects or package in _FRAMEWORK:
        return False
    _projects.add(package)
    return True


def is_users_module(module: str, file: str | None = None) -> bool:
    package = module.partition(".")[0]
    if package in _projects or package in _FRAMEWORK:
        return package in _projects
    if package in sys.builtin_module_names:
        return False
    file = file or _location(module) or _location(package)
    if file is None:
        return package not in sys.stdlib_module_names
    return not ("-packages" in file or file.startswith(_LIBRARY_FOLDERS))


def note_preloaded() -> None:
    """Say that no module which is loaded now, other than the main one, is the user's."""
    _last_preloaded[:] = [newest_module()]


def newest_module() -> str:
    return next(_newest_first())


def users_files() -> set[str]:
    """Those of the loaded modules. The preloaded are skipped, as a forked worker copies each page that it touches."""
    names = ["__main__", *iter(_newest_first().__next__, next(iter(_last_preloaded), None))]
    files = {name: str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__")) for name in names}
    return {file for name, file in files.items() if file.endswith(".py") and is_users_module(name, file)}


def _newest_first() -> Iterator[str]:
    # `map` puts off `reversed` until the names are read, so that no other thread can import between the two.
    return chain.from_iterable(map(reversed, [sys.modules]))


def _location(module: str) -> str | None:
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    return cast("str | None", namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None))


def is_users_function(function: FunctionType) -> bool:
    # `functools.wraps` copies `__module__`, so that would pass a library's wrapper off as the user's.
    return is_users_module(str(function.__globals__.get("__name__")), function.__code__.co_filename)


def module_name(namespace: dict[str, Any]) -> str:
    """The same for a script that is run and for one that is imported."""
    name = str(namespace.get("__name__"))
    if name not in ("__main__", "__mp_main__"):
        return name
    return str(getattr(namespace.get("__spec__"), "name", None) or Path(namespace.get("__file__") or name).stem)


def code_of(function: Any) -> CodeType | None:
    """The code of the function behind any decorators, methods and partials."""
    for _ in range(20):
        function = function.__func__ if type(function) is MethodType else function
        inner = function.func if type(function) is partial else _wrapped_by(function)
        if inner is None:
            break
        function = inner
    if type(function) is not FunctionType and not inspect.isroutine(function):
        function = inspect.getattr_static(type(function), "__call__", None)
    return code if isinstance(code := getattr(function, "__code__", None), CodeType) else None


def _wrapped_by(wrapper: Any) -> Any:
    """Runs none of the wrapper's code. `getattr_static` is slow, so the usual place is tried first."""
    if type(wrapper) is FunctionType:
        return vars(wrapper).get("__wrapped__")
    with suppress(AttributeError, KeyError, TypeError):
        if type(attributes := object.__getattribute__(wrapper, "__dict__")) is dict:
            return attributes["__wrapped__"]
    return inspect.getattr_static(wrapper, "__wrapped__", None)


def nested(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


@lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    mentioned, assigned, assigned_globals, imports = {*code.co_names, *code.co_freevars}, set(), set(), []
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        verb, _, place = instruction.opname.partition("_")
        if verb in ("STORE", "DELETE") and place in ("GLOBAL", "DEREF", "ATTR"):
            assigned.add(instruction.argval)
            assigned_globals.update([instruction.argval] if place == "GLOBAL" else [])
        elif instruction.opname == "IMPORT_NAME":
            imports.append((instruction.argval, instructions[index - 2].argval))
    for inner in map(names_in, nested(code)):
        mentioned |= inner.mentioned
        assigned |= inner.assigned
        assigned_globals |= inner.assigned_globals
        imports += inner.imports
    return Names(frozenset(mentioned), frozenset(assigned), frozenset(assigned_globals), tuple(imports))


def parse(source: str) -> ast.Module:
    """In Python 3.11 and 3.12 a parse fails if another thread parses meanwhile, so it is tried again."""
    for _ in range(5):
        with suppress(SystemError):
            return ast.parse(source)
    return ast.parse(source)
