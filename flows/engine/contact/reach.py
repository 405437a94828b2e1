"""Looks, before code runs, for what it could use without a watcher seeing it: an open file, or unknown native code.

From the function it follows the globals, attributes and modules that the user's code names, and all that closures,
arguments and libraries' objects hold. A tool or a declared function is not followed, since its call is its own.
"""

from __future__ import annotations

import asyncio
import dis
import gc
import io
import mmap
import queue
import sqlite3
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.call_policy import MARK
from crewledger.flows.engine.contact import callers, databases, native
from crewledger.flows.engine.contact.facts import Contact
from crewledger.flows.engine.contact.files import is_console
from crewledger.flows.engine.contact.noting import note
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.users_code import is_users_function, is_users_module
from crewledger.flows.store.records import PLAIN_CODE, USER_CODE

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
#: A larger container is taken for a table, whose other items are like these.
_ITEMS = 200
#: Past this many objects, the nearest first, the rest are taken for data and only code is followed.
_MOST_OBJECTS = 2000
#: How many objects deep a library's object is searched.
_DEPTH = 6
# Whatever these do is seen as it happens, or is no contact, and their objects lead to the whole process.
_CLOSED = (native.HARMLESS - native.UNSEEN - {"sqlalchemy"}) | native.WATCHED | {
    *("logging", "loguru", "structlog", "rich", "tqdm", "opentelemetry", "threading", "concurrent", "asyncio"),
    *("_asyncio", "_contextvars", "weakref", "typing", "socket", "ssl", "pathlib", "re", "datetime", "decimal"),
    *("requests", "urllib3", "httpx", "httpcore", "openai", "anthropic", "boto3", "botocore", "pytest", "_pytest"),
}  # fmt: skip
#: Code that names one of these waits in place: it reads the clock, draws a random value, or may hold a lock.
DIFFERS_ON_REPLAY = frozenset({
    *("now", "utcnow", "today", "time_ns", "random", "randint", "randrange", "choice", "shuffle", "sample", "uniform"),
    *("token_hex", "token_urlsafe", "token_bytes", "urandom", "acquire"),
})  # fmt: skip
#: Python or a library calls these without the user's code naming them.
_IMPLICIT = frozenset({
    *("__init__", "__post_init__", "model_post_init", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__"),
    *("__getattr__", "__getitem__", "__setitem__", "__iter__", "__next__", "__wrapped__", "_meth", "_instance"),
})  # fmt: skip


def look_ahead(scope: Scope, body: Any) -> list[Any]:
    """Call this before the user's code in `scope` runs. Returns the open files that it may write to."""
    if scope.kind not in USER_CODE:
        return []
    if contact := (search := _Search()).find(body):
        note(contact, scope)
    elif scope.kind in PLAIN_CODE and (used := DIFFERS_ON_REPLAY & search.names):
        why = f"{scope.place()} uses {min(used)}(), which may come out differently on replay"
        scope.run.journal.unmatchable.setdefault(scope.key, why)
    return search.files


def flush(files: list[Any]) -> None:
    """What finished work has left in a buffer would die with the process, and replay would not write it again."""
    for file in files:
        # Whoever closes the file is told of the error.
        with suppress(OSError, ValueError):
            file.flush()


class _Search:
    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._waiting: deque[tuple[Any, int]] = deque()
        self.names = _IMPLICIT
        #: The attributes of modules, classes and objects that are followed by name.
        self._namespaces: list[Mapping[str, Any]] = []
        #: The package of the first function found. It is the user's even if it is installed like a library.
        self._home: str | None = None
        self.files: list[Any] = []

    def find(self, body: Any) -> Contact | None:
        self._add([body])
        searched, tried = 0, self.names
        first = None
        while self._waiting:
            while self._waiting:
                contact = self._visit(*self._waiting.popleft())
                first = first or contact
            # A name that was found late may be an attribute of an object that was found early.
            late, tried = self.names - tried, self.names
            for at in range(0 if late else searched, len(self._namespaces)):
                if named := self._namespaces[at].keys() & (late if at < searched else tried):
                    self._add(map(self._namespaces[at].get, named))
            searched = len(self._namespaces)
        if "uvloop" in sys.modules and native.package_of(asyncio.get_event_loop_policy()) == "uvloop":
            return first or native.verdict("uvloop")
        return first

    def _add(self, values: Any, depth: int = 0) -> None:
        for value in values:
            kind = type(value)
            if kind in _SCALARS or (identity := id(value)) in self._seen:
                continue
            if kind in (dict, tuple, list) and not _may_hold_objects(value):
                continue
            if len(self._seen) < _MOST_OBJECTS or kind in (FunctionType, ModuleType, type):
                self._seen[identity] = value
                self._waiting.append((value, depth))

    def _visit(self, value: Any, depth: int) -> Contact | None:
        kind: Any = type(value)
        if kind is FunctionType:
            return self._function(value, depth)
        if kind is MethodType:
            self._add([value.__func__, value.__self__], depth)
        elif kind is BuiltinFunctionType:
            self._add([value.__self__], depth)
            return _native(native.package_of(value))
        elif kind is partial:
            self._add([value.func, *value.args, *value.keywords.values()], depth)
        elif kind in (staticmethod, classmethod, property):
            self._add(gc.get_referents(value), depth)
        elif issubclass(kind, _CONTAINERS):
            base: Any = next(base for base in kind.__mro__ if base in _CONTAINERS)
            self._add(list(islice(dict.values(value) if base is dict else base.__iter__(value), _ITEMS)), depth)
            self._add([kind] if kind is not base else [], depth)
        elif _may_be_unwatched(kind) and (contact := _unwatched(value)):
            self.files += [value] if issubclass(kind, _FILES) else []
            return contact
        else:
            return self._object(value, depth)
        return None

    def _function(self, function: FunctionType, depth: int) -> Contact | None:
        package, attributes = native.package_of(function), vars(function)
        if self._home and getattr(attributes.get(MARK), "kind", "resumable") != "resumable":
            return None
        if self._home and package == "crewai":
            return None
        self._add([attributes.get("__wrapped__")], depth)
        code = function.__code__
        if callers.role_of(str(function.__globals__.get("__name__")), code.co_filename) not in ("user", "library") or (
            function.__globals__.get("__name__", "").startswith("crewai.")
        ):
            # The function that is to run may be inside a wrapper of CrewAI's or ours.
            self._add([] if self._home else gc.get_referents(*function.__closure__ or ()))
            return None
        self._home = self._home or package
        if package != self._home and not is_users_function(function):
            return _native(package)
        names, imports = _named_in(code)
        self.names |= names
        held = *gc.get_referents(*function.__closure__ or ()), function.__defaults__, function.__kwdefaults__
        self._add([*map(function.__globals__.get, names), *map(sys.modules.get, imports), *held])
        unseen = native.UNSEEN.intersection(name.partition(".")[0] for name in imports)
        return native.verdict(min(unseen)) if unseen else None

    def _object(self, value: Any, depth: int) -> Contact | None:
        kind, package = type(value), native.package_of(value)
        is_class, is_module = issubclass(kind, type), issubclass(kind, ModuleType)
        if package == "crewledger" and not is_module and BaseModel in (model := value if is_class else kind).__mro__:
            # The class of a Flow's state is derived from the user's, and is then named as one of ours.
            package = native.package_of(model.__bases__[-1])
        if package in native.FRAMEWORK or self._is_users(package):
            if package == "crewledger" or (package in native.FRAMEWORK and (is_class or is_module)):
                return None
            attributes = vars(value) if is_class else native.namespace_of(value)
            self._namespaces.append(attributes)
            if is_class:
                self._add(value.__bases__, depth)
            elif not is_module:
                self._add([kind], depth)
                self._namespaces += _hidden_attributes(value)
            return _native(package) if is_module and not str(attributes.get("__file__")).endswith(".py") else None
        if package in _CLOSED:
            return None
        if not (is_class or is_module or package == "builtins") and depth < _DEPTH:
            self._add([native.namespace_of(value), *gc.get_referents(value)], depth + 1)
        return None if depth and package == "ctypes" else _native(package)

    def _is_users(self, package: str) -> bool:
        return package == self._home or is_users_module(package)


@lru_cache(maxsize=4096)
def _named_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that code and the functions defined in it use, also as text for `getattr`; and what it imports."""
    names = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())}
    imports = {each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"}
    if "import_module" in names:
        imports |= names
    if "state" in names:
        names.add("_state")
    for inner in (_named_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        names |= inner[0]
        imports |= inner[1]
    return frozenset(names), frozenset(imports)


def _may_hold_objects(container: Any) -> bool:
    items = container.values() if type(container) is dict else container
    return not _SCALARS.issuperset(map(type, list(islice(items, _ITEMS))))


def _hidden_attributes(value: Any) -> list[Mapping[str, Any]]:
    """Those in slots, and the private and extra ones of a pydantic model."""
    found: list[Mapping[str, Any]] = []
    is_model = BaseModel in type(value).__mro__
    for name in ("__pydantic_private__", "__pydantic_extra__") if is_model else getattr(type(value), "__slots__", ()):
        try:
            held = object.__getattribute__(value, name)
        except AttributeError:
            continue
        if held is not None:
            found.append(held if is_model else {name: held})
    return found


def _native(package: str) -> Contact | None:
    found = native.behind(package)
    return native.verdict(found) if found else None


@lru_cache(maxsize=1024)
def _may_be_unwatched(kind: type) -> bool:
    shared = (*_FILES, mmap.mmap, sqlite3.Connection, queue.SimpleQueue)
    return issubclass(kind, shared) or str(kind.__module__).startswith("multiprocessing.")


def _unwatched(value: Any) -> Contact | None:
    """An object through which code can reach the world with no call that a watcher could wrap."""
    kind = type(value)
    with suppress(ValueError, OSError, TypeError):
        if issubclass(kind, _FILES) and value.writable() and not is_console(value.fileno()):
            return Contact("unknown", f"the open file {str(value.name).rpartition('/')[2]}")
        if issubclass(kind, mmap.mmap):
            with memoryview(value) as view:
                return None if view.readonly else Contact("unknown", "a file that is mapped into memory")
    if issubclass(kind, sqlite3.Connection) and not issubclass(kind, databases.Connection):
        return Contact("unknown", "a SQLite connection that was opened before crewledger was imported")
    if kind is queue.SimpleQueue or (str(kind.__module__).startswith("multiprocessing.") and _leads_to_process(kind)):
        return Contact("unknown", f"a {kind.__name__} that another thread or process may read")
    return None


def _leads_to_process(kind: type) -> bool:
    return kind.__name__.endswith(("Queue", "Connection", "Proxy")) or kind.__name__ == "Pool"
