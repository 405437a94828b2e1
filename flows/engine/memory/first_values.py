"""Ids, times and temporary folders that a factory or an `__init__` makes differently in each attempt."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime
from pathlib import PurePath
from typing import Any
from uuid import UUID

from crewledger.flows.engine.memory import credentials
from crewledger.flows.engine.memory.ending import Ending
from crewledger.flows.engine.memory.heap import Node
from crewledger.flows.engine.memory.kinds import CLASS
from crewledger.flows.engine.memory.paths import STATE
from crewledger.flows.engine.memory.shapes import class_of
from crewledger.flows.engine.memory.watch import Watch
from crewledger.flows.engine.users_code import code_of
from crewledger.receipts import UnstorableValue, codec

GENERATE = frozenset(
    {
        *("uuid1", "uuid4", "token_hex", "token_urlsafe", "urandom", "getpid", "mkdtemp", "mkstemp"),
        *("random", "randint", "randrange", "getrandbits", "choice", "choices", "now", "utcnow", "today", "time_ns"),
    }
)
_ID = re.compile(r"(?=[0-9a-f-]*\d)(?=[0-9a-f-]*[a-f])[0-9a-f]{8}[0-9a-f-]{0,28}")
_TIME = re.compile(r"20\d\d-?[01]\d-?[0-3]\d[T_ -]?[0-2]\d|1[7-9]\d{8}")
_TEMPORARY = re.compile(r"(^|[/\\])tmp[a-z0-9_]{8}\b")
_TIMESTAMP = 1e9
_SMALL, _LONGEST = 24, 400


def used(ending: Ending) -> list[dict[str, Any]]:
    """What the record keeps of such values, if its work is the first to use one."""
    watch, pending = ending.watch, ending.memory.first_values
    if watch.reach not in pending:
        pending[watch.reach] = list(_candidates(ending))
    if not (in_use := [place for place in pending[watch.reach] if _uses(ending, *place)]):
        return []
    # A step's record has all of them, so that the copies of an id are put back along with it.
    places = pending[watch.reach] if watch.scope.kind == "step" else in_use
    pending[watch.reach] = [place for place in pending[watch.reach] if place not in in_use]
    return [entry for place in places if (entry := _entry(ending, *place, is_used=place in in_use))]


def _candidates(ending: Ending) -> Iterator[tuple[Node, str]]:
    watch = ending.watch
    generates, of_states = _generates(watch), _of_states(ending)
    for node in watch.reach.changeable:
        members = ending.paths.shot(node).members
        if type(members) is not dict or node.shape is CLASS or node in of_states or node.born > watch.began:
            continue
        if node.shape.kind == "item" and (len(members) > _SMALL or not node.names):
            continue
        # Of a library's object only its name, as that of a temporary folder.
        for key in members.keys() & {"name"} if node.shape.sealed else node.shape.own_keys(node.value, members):
            value = members[key]
            wanted = _is_named_at_random(value) if node.is_global else _looks_generated(value, generates)
            if wanted and type(key) is str and not credentials.is_credential(key, value, of_a_flow=False):
                yield node, key


def _of_states(ending: Ending) -> set[Node]:
    """A Flow's record keeps the state that it began with."""
    found: set[Node] = set()
    waiting = [node for node in ending.watch.reach.changeable if "state" in node.names]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.shot.children
    return found


def _generates(watch: Watch) -> bool:
    """Whether the code that made this work's objects draws random values or reads the clock."""
    makers = [watch.memory.entry, class_of(watch.code.roots.get("flow")).__init__]
    makers += [outer.code.function for outer in watch.memory.watches if outer.encloses(watch.scope)]
    return any(not GENERATE.isdisjoint(code.co_names) for code in map(code_of, makers) if code)


def _uses(ending: Ending, node: Node, key: str) -> bool:
    names = [key, *(node.names if node.shape.kind == "item" or node.shape.sealed else ())]
    if ending.watch.reach.mentioned.isdisjoint(names):
        return False
    return node in ending.authors.with_calls.nodes and ending.authors.with_calls.reads(names)


def _entry(ending: Ending, node: Node, key: str, *, is_used: bool) -> dict[str, Any] | None:
    value = ending.paths.shot(node).members.get(key)
    chain = ending.paths.chain(node)
    if not (chain and (path := ending.path(chain))) or path[:2] == STATE:
        return None
    if type(value) is str and value in credentials.in_environment().values():
        return None
    name = ending.describe(chain, [*path, key])
    entry = {"at": path, "key": key, "name": name, "used": is_used, "digest": credentials.short_digest(str(value))}
    if type(path[0]) is dict or ending.memory.outlives_job(node):
        return entry | {"lasting": True}
    if path[0] == "flow" and _may_be_put_back(value, _generates(ending.watch)):
        with suppress(UnstorableValue):
            return entry | {"value": codec.encode(value)}
    if is_used:
        ending.memory.unfaithful = f"{name} may be made differently in another attempt"
    return entry


def _may_be_put_back(value: Any, generates: bool) -> bool:
    """An id or a time is as good in another process. A folder is not, and other text may be a secret."""
    if type(value) is str:
        return bool(_TIME.match(value) or (_ID.fullmatch(value) and (generates or "-" in value)))
    return type(value) in (UUID, datetime, date, int, float)


def _looks_generated(value: Any, generates: bool) -> bool:
    if type(value) in (int, float):
        return generates or value > _TIMESTAMP
    if type(value) is str or issubclass(type(value), PurePath):
        text = str(value)[:_LONGEST]
        return generates or _is_named_at_random(value) or bool(_ID.search(text) or _TIME.search(text))
    return type(value) in (UUID, datetime) or (generates and type(value) is date)


def _is_named_at_random(value: Any) -> bool:
    if type(value) is not str and not issubclass(type(value), PurePath):
        return type(value) is UUID
    text = str(value)[:_LONGEST]
    return bool(text.startswith(tempfile.gettempdir()) or _TEMPORARY.search(text) or _ID.fullmatch(text))
