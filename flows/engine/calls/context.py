"""What a call takes besides its arguments and its receiver's fields: credentials, and the variables of a closure.

Where these differ from the record's, it may be the same call with a renewed key or a call for another account. Nothing
says which, so a person is asked. Only short digests are stored, which cannot confirm a guess at a secret.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.matching import contents
from crewledger.flows.engine.memory import credentials
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.users_code import is_users_function, names_in
from crewledger.flows.store.records import USER_CODE


def of_call(parent: Scope, function: Any, receiver: Any) -> dict[str, str]:
    if not any(scope.kind in (*USER_CODE, "delegation") for scope in parent.lineage()):
        # With none of the user's code around it, a call's place in the job says whose it is.
        return {}
    if not (found := {**dict(_given_credentials(receiver)), **dict(_closure(parent, function))}):
        return {}
    # A key from the environment is known by its variable, so that it can be rotated.
    variables = {value: name for name, value in credentials.in_environment().items()}
    return {name: credentials.short_digest(variables.get(value, value)) for name, value in found.items()}


def _given_credentials(receiver: Any) -> Iterator[tuple[str, str]]:
    """A token that an object gets for itself follows from its other fields."""
    fields = {} if receiver is None or isinstance(receiver, type) else contents.attributes(receiver) or {}
    plain = {name.lstrip("_") for name in fields if not contents.is_credential(name)}
    for name, value in fields.items():
        is_secret = hasattr(type(value), "get_secret_value")
        if is_secret or (contents.is_credential(name) and type(value) in (str, bytes, tuple)):
            if isinstance(receiver, BaseModel):
                given = name in receiver.model_fields_set
            else:
                given = not plain.issuperset(_parameters(receiver.__class__))
            if given:
                yield f"credential ({name})", str(value.get_secret_value() if is_secret else value)


@lru_cache(maxsize=256)
def _parameters(kind: Any) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(kind).parameters)
    except (TypeError, ValueError):
        return frozenset()


def _closure(parent: Scope, function: Any) -> Iterator[tuple[str, str]]:
    """Only of a function that the code around the call has made, as it might make one for each order."""
    function = inspect.unwrap(function)
    if type(function) is not FunctionType or not function.__closure__ or not is_users_function(function):
        return
    if _was_there_before(function, parent):
        return
    assigned = names_in(function.__code__).assigned
    for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
        # A cell is empty until its variable has a value.
        with suppress(ValueError):
            if type(value := cell.cell_contents) in (str, int) and name not in assigned:
                yield f"value of {name!r}", value if type(value) is str else hex(value)


def _was_there_before(function: FunctionType, parent: Scope) -> bool:
    memory, around = parent.run.memory, list(parent.lineage())
    with memory.lock:
        node = memory.heap.nodes.get(id(function))
        outermost = next((watch for watch in memory.watches if watch.scope in around), None)
        return bool(node and outermost and node.born < outermost.began and outermost.reaches(node))
