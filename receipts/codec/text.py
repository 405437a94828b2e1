"""Trees as text: to store, to show, and to compare."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from crewledger.receipts.codec.forms import FORM, MAPPINGS, Tree

_COMPACT = json.JSONEncoder(separators=(",", ":"))


def plain(tree: Tree) -> Any:
    """A tree as ordinary JSON for people to read. Imports nothing."""
    if type(tree) is list:
        return [plain(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if FORM not in tree:
        return {key: plain(item) for key, item in tree.items()}
    if _is_mapping(tree):
        return {str(plain(key)): plain(item) for key, item in tree["v"]}
    return plain(_content(tree))


def canonical(tree: Tree) -> str:
    """One text for all equal trees, whatever the order of their keys."""
    return json.dumps(_ordered(tree), sort_keys=True, separators=(",", ":"))


def digest(tree: Tree) -> str:
    return hashlib.sha256(canonical(tree).encode()).hexdigest()


def dumps(tree: Tree) -> str:
    return _COMPACT.encode(tree)


def _content(tree: dict[str, Tree]) -> Tree:
    """A dataclass is shown and hashed by its fields alone."""
    if undeclared := tree.get("undeclared"):
        return {name: item for name, item in tree["v"].items() if name not in undeclared}
    return tree["v"]


def _is_mapping(tree: dict[str, Tree]) -> bool:
    return tree.get(FORM) in ("defaultdict", *MAPPINGS.values())


def _ordered(tree: Tree) -> Tree:
    if type(tree) is list:
        return [_ordered(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if _is_mapping(tree):
        pairs = sorted(_ordered(tree["v"]), key=lambda pair: canonical(pair[0]))
        return dict(pairs) if all(type(key) is str and key != FORM for key, _ in pairs) else {FORM: "dict", "v": pairs}
    if tree.get(FORM) == "call":
        return _ordered(tree["v"])
    if tree.get(FORM) in ("model", "dataclass"):
        # A class may move, or be run as __main__, without making its instances other payloads.
        return {FORM: "record", "v": _ordered(_content(tree))}
    if tree.get(FORM) == "numpy.number" or (tree.get("base") == "float" and FORM in tree and not tree["attributes"]):
        # An amount is the same payload whichever class of number holds it.
        return _ordered(tree["v"])
    return {key: _ordered(item) for key, item in tree.items() if key != "class" or FORM not in tree}
