"""Sending a caller's functions and classes to a process that has never seen them."""

from __future__ import annotations

import importlib.util
import io
import os
import pickle
import re
import sys
import threading
import warnings
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import FunctionType
from typing import Any
from unittest.mock import NonCallableMock

import cloudpickle  # type: ignore[import-untyped]
from pydantic import BaseModel

from crewledger.receipts.codec import subclasses

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_TEST_FILE = re.compile(r"/(test_[^/]*|[^/]*_test|conftest)\.py$")


@dataclass(frozen=True)
class Parcel:
    """A value, and enough of the sender's surroundings for its imports to work."""

    pickled: bytes
    environment: dict[str, str]
    directory: str
    path: list[str]
    #: Where each loaded module came from. pytest imports test modules under names that no path leads to.
    files: dict[str, str | None]
    #: Pickled, since their categories may need the path.
    warning_filters: bytes

    @classmethod
    def of(cls, value: Any) -> Parcel:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(value)
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
        path = [os.path.abspath(folder) for folder in sys.path]
        filters = cloudpickle.dumps([each for each in warnings.filters if each[0] in ("error", "ignore")])
        return cls(buffer.getvalue(), dict(os.environ), os.getcwd(), path, files, filters)

    def move_in(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.directory)
        sys.path[:] = self.path
        sys.meta_path.append(self)
        importlib.invalidate_caches()

    def open(self) -> Any:
        from crewai import BaseLLM
        from crewai.tools import BaseTool

        known = {*subclasses(BaseTool), *subclasses(BaseLLM)}
        value = pickle.loads(self.pickled)
        warnings.filters[:0] = pickle.loads(self.warning_filters)  # type: ignore[index]
        for kind in {*subclasses(BaseTool), *subclasses(BaseLLM)} - known:
            # A class sent by value gets its methods after it is made, which is too late for the seams to see them.
            kind.__init_subclass__()
        return value

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if file := self.files.get(name):
            return importlib.util.spec_from_file_location(name, file)
        is_package = any(other.startswith(f"{name}.") for other in self.files)
        return ModuleSpec(name, None, is_package=True) if is_package else None


def mocks_left_behind() -> list[str]:
    """Names in the modules under test that now hold a mock, or a function made by a test."""

    def is_mock(value: object) -> bool:
        made_by_test = type(value) is FunctionType and _TEST_FILE.search(value.__code__.co_filename)
        return bool(made_by_test) or NonCallableMock in type(value).__mro__

    return [
        f"{module_name}.{name}"
        for module_name, module in sys.modules.copy().items()
        if (file := getattr(module, "__dict__", {}).get("__file__")) and not _TEST_FILE.search(file)
        for name, value in vars(module).copy().items()
        if is_mock(value)
    ]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by name what a module holds and a copy would not stand in for: a crew, a tool, a marker."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._names = {
            id(value): f"{module_name}:{name}"
            # Oldest last, so that the module that made a value wins over those that imported it.
            for module_name, module in reversed(sys.modules.copy().items())
            # A script is also loaded as `__mp_main__`, and the new process has it under neither name.
            if module is not sys.modules["__main__"] and getattr(module, "__dict__", {}).get("__file__")
            for name, value in vars(module).copy().items()
            if type(value) in (object, ContextVar) or BaseModel in type(value).__mro__
        }

    def reducer_override(self, value: Any) -> Any:
        if name := self._names.get(id(value)):
            return _look_up, tuple(name.split(":"))
        if type(value) in _LOCKS:
            # Every tool holds one, and no thread of the new process can be holding it.
            return _LOCKS[type(value)], ()
        return super().reducer_override(value)


def _look_up(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
