"""What a tool gets for itself when it finds it missing, and so need not be put back: connections and credentials."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from crewledger.flows.replay.writes import is_users_module
from crewledger.receipts import codec

#: Stands in a record for such a value.
REMADE = codec.opaque(None) | {"v": "<connection>"}
_WITHHELD = codec.opaque(None) | {"v": "<credential>"}

_CREDENTIAL = re.compile(
    r"(?<!page)(?<!page_)(?<!next)(?<!next_)(?<!continuation_)"
    r"(token|secret|password|passwd|credentials?|(api|access|secret|private)[_-]?key|auth|authorization|cookies?|jwt)$",
    re.IGNORECASE,
)
_SAYS_IT_HAS_ONE = re.compile(r"(?<![a-z])(connected|initiali[sz]ed|ready|loaded|logged_in|authenticated|expir)")
_SHORTEST_SECRET = 8


def is_remade(value: Any, home: str | None) -> bool:
    """A connection, or a library's helper such as a logger or a pattern, as opposed to data."""
    kind = type(value)

    def has(*names: str) -> bool:
        return any(hasattr(kind, name) for name in names)

    if has("__next__", "__anext__"):
        # A generator or a cursor can be closed too, but a new one would start from the beginning.
        return False
    if has("close", "aclose", "__exit__", "__aexit__", "get_secret_value") or kind.__name__.endswith("Client"):
        return True
    return not (
        has("__len__", "__add__") or kind in (FunctionType, MethodType) or is_users_module(kind.__module__, home)
    )


def vouches_for_one(op: list[Any]) -> bool:
    """Whether a write that was made along with such a value tells the tool that it has that value."""
    name = str(op[1][-1]).rpartition(".")[2]
    return op[0] == "set" and bool((op[2] is True and name.startswith("_")) or _SAYS_IT_HAS_ONE.search(name))


def without_credentials(patch: list[list[Any]], scrub: Callable[[str], str]) -> Iterator[list[Any]]:
    """A credential is known by its name, or as a provider's key or one from the environment."""
    secrets = [os.environ.get(name, "") for name in os.environ if _CREDENTIAL.search(name)]

    def shows_one(part: codec.Tree) -> bool:
        text = codec.dumps(part)
        return scrub(text) != text or any(len(secret) >= _SHORTEST_SECRET and secret in text for secret in secrets)

    for op in patch:
        operation, path = op[:2]
        if shows_one(path):
            continue
        named = any(_CREDENTIAL.search(str(part)) for part in path)
        if operation in ("set", "tail") and (shows_one(op[-1]) or _has_named_text(op[-1], named)):
            # Among other data, it takes that data with it, and a resume must say so.
            private = str(path[0]).rpartition(".")[2].startswith("_")
            alone = named or (operation == "set" and (private or type(op[-1]) is str))
            yield [*op[:-1], REMADE if alone else _WITHHELD]
        else:
            yield op


def _has_named_text(tree: codec.Tree, named: bool) -> bool:
    if type(tree) is dict:
        return any(_has_named_text(item, named or bool(_CREDENTIAL.search(name))) for name, item in tree.items())
    if type(tree) is list:
        return any(_has_named_text(item, named) for item in tree)
    return named and type(tree) is str and bool(tree)
