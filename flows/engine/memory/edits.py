"""The difference between two copies of one object's members, and how it is made again.

An edit is stored as [verb, where, tree, what it found there]:
    set, del         an attribute, a variable or a key
    append           text goes at the end of the text there
    order            these keys of a dict now come last
    extend           items go at the end of a sequence, however long that is by then
    insert           items go at these indexes
    splice           items replace the slice [start, stop]
    add, discard     members of a set
    whole            the content of a table, an array or a buffer
"""

from __future__ import annotations

import zlib
from collections import Counter
from itertools import compress, count, filterfalse, islice, repeat
from operator import is_not, ne
from typing import Any, NamedTuple

from crewledger.flows.engine.memory.kinds import SCALARS
from crewledger.flows.engine.memory.shapes import CONTAINERS, Members, Shape, same_members

ABSENT = object()
#: These hold values as the codec stores them, with no regard to which objects are shared.
OF_LEAVES = ("order", "add", "discard", "whole")
_LONG_TEXT = 200
_FIELDS_THAT_TELL = 16


class Edit(NamedTuple):
    verb: str
    where: Any = None
    value: Any = None
    #: The member that it replaced, or the length of the sequence.
    found: Any = ABSENT

    @property
    def key(self) -> Any:
        """ABSENT if it concerns the object as a whole."""
        return self.where if self.verb in ("set", "append", "del") else ABSENT


def diff(shape: Shape, value: Any, old: Members, new: Members) -> list[Edit]:
    if shape.kind == "whole" or type(old) is not type(new):
        return [Edit("whole")]
    if shape.kind == "set":
        before, after = set(old), set(new)
        changes = [Edit("discard", value=list(before - after)), Edit("add", value=list(after - before))]
        return [edit for edit in changes if edit.value]
    if type(new) is not dict:
        return [] if same_members(old, new) else [_of_sequence(old, new)]
    gone = list(filterfalse(new.__contains__, old))
    replaced = compress(new, map(is_not, map(old.get, new, repeat(ABSENT)), new.values()))
    edits = [Edit("del", key, found=old[key]) for key in gone]
    edits += [Edit("set", key, new[key], was) for key in replaced if not _equal(was := old.get(key, ABSENT), new[key])]
    edits = [edit for edit in edits if shape.watches(value, edit.where)]
    if shape.kind == "item":
        keys, edited = list(new), [*filter(new.__contains__, old), *filterfalse(old.__contains__, new)]
        if keys != edited:
            edits.append(Edit("order", value=keys[next(compress(count(), map(ne, keys, edited))) :]))
    return edits


def apply(shape: Any, value: Any, edit: Edit) -> None:
    verb, where, given, _ = edit
    if verb in ("set", "whole"):
        shape.put(value, where, given)
    elif verb == "append":
        shape.put(value, where, shape.members(value)[where] + given)
    elif verb == "del":
        shape.remove(value, where)
    elif verb == "order":
        members = shape.members(value)
        for key in filter(members.__contains__, given):
            shape.remove(value, key)
            shape.put(value, key, members[key])
    elif verb in ("add", "discard"):
        (set.update if verb == "add" else set.difference_update)(value, given)
    elif verb == "insert":
        for index, item in zip(where, given, strict=True):
            shape.splice(value, *[min(index, len(value))] * 2, [item])
    else:
        shape.splice(value, *(where or [len(value)] * 2), given)


def applied_to(members: Members, kind: str, edits: list[Edit], base: Members) -> Members | None:
    """A copy of the members with the edits that other work has made to `base`. None if they do not fit."""
    if kind == "sequence" and edits and edits[0].verb in ("extend", "insert"):
        edits = [_without_known(edits[0], Counter(map(id, members)) - Counter(map(id, base)))]
    if kind == "whole" or any(edit.verb == "splice" and edit.found != len(members) for edit in edits):
        return None
    edited = set(members) if kind == "set" else members.copy()
    for edit in edits:
        apply(CONTAINERS[type(edited)], edited, edit)
    return list(edited) if kind == "set" else edited


def appended_text(edit: Edit) -> str | None:
    """What was added to a long text, which is then not stored again."""
    old, new = edit.found, edit.value
    grown = type(old) is type(new) is str and len(old) > _LONG_TEXT and new.startswith(old)
    return new[len(old) :] if grown else None


def mark(found: Any) -> Any:
    """A short trace of what an edit found, which holds none of its data."""
    if found is ABSENT:
        return None
    if type(found) in SCALARS:
        return zlib.crc32(ascii(found if type(found) is not int else hex(found)).encode()) & 0xFFFFFF
    return f"{type(found).__name__}{len(found) if type(found) in CONTAINERS else ''}"


def row_mark(members: Members) -> int:
    """Tells a row from the others of its list, in case another has taken its index."""
    values = islice(members.values() if type(members) is dict else members, _FIELDS_THAT_TELL)
    return int(mark(str(sorted(mark(value) for value in values if type(value) in (str, int)))))


def _without_known(edit: Edit, known: Counter[int]) -> Edit:
    """Some of the items may have been there already, or have come with the record of a call inside that work."""
    kept = []
    for index, item in zip(edit.where or count(), edit.value, strict=False):
        known[id(item)] -= 1
        if known[id(item)] < 0:
            kept.append((index, item))
    return edit._replace(where=edit.where and [index for index, _ in kept], value=[item for _, item in kept])


def _equal(old: Any, new: Any) -> bool:
    return type(old) is type(new) and type(old) in (str, int, bytes) and bool(old == new)


def _of_sequence(old: list[Any], new: list[Any]) -> Edit:
    start = _common_start(old, new)
    if start == len(old):
        return Edit("extend", None, new[start:], len(old))
    if len(new) > len(old):
        remaining, indexes = iter(old[start:]), []
        awaited = next(remaining)
        for index in range(start, len(new)):
            if new[index] is awaited:
                awaited = next(remaining, ABSENT)
            else:
                indexes.append(index)
        if awaited is ABSENT:
            return Edit("insert", indexes, [new[index] for index in indexes], len(old))
    end = _common_start(old[start:][::-1], new[start:][::-1])
    return Edit("splice", [start, len(old) - end], new[start : len(new) - end], len(old))


def _common_start(old: list[Any], new: list[Any]) -> int:
    return next(compress(count(), map(is_not, old, new)), min(len(old), len(new)))
