"""The forms that a stored value can take, shared by encoding and decoding."""

from __future__ import annotations

import base64
from collections import Counter, OrderedDict
from collections.abc import Callable
from datetime import date, time
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID

Tree = Any
FORM = "$"
MAX_DEPTH = 200

#: Instances of these classes hold credentials or live resources, and are never stored.
NEVER_STORED: set[type] = set()

TEXTUAL: dict[type, tuple[str, Callable[[Any], str], Callable[[str], Any]]] = {
    bytes: ("bytes", lambda v: base64.b64encode(v).decode(), base64.b64decode),
    bytearray: ("bytearray", lambda v: base64.b64encode(v).decode(), lambda v: bytearray(base64.b64decode(v))),
    complex: ("complex", str, complex),
    date: ("date", date.isoformat, date.fromisoformat),
    time: ("time", time.isoformat, time.fromisoformat),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", str, Fraction),
    UUID: ("uuid", str, UUID),
    type(Path()): ("path", str, Path),
    PurePosixPath: ("posixpath", str, PurePosixPath),
}
COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordereddict", Counter: "counter"}

#: A value taken apart: the name of its form, what a reader should see of it, and what else is needed to rebuild it.
Parts = tuple[str, Any, dict[str, Any]]


class Inexact(Exception):
    """The value would not come back as it is. The message completes the sentence "It is ..."."""
