"""One object held in two places, as after `state.current = state.items[0]`. A patch would put back two copies.

The places are a Flow's values, their members, and the members of those.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, filterfalse
from typing import Any

from pydantic import BaseModel

from crewledger.flows.replay.patches import IN_PLACE, Patch
from crewledger.receipts import codec

Place = tuple[str | int, ...]
#: From a place to the first place that holds the same object.
Links = dict[Place, Place]

_DEPTH = 3


def find(values: Mapping[str, Any], results: Sequence[Any] = ()) -> tuple[Links, list[Place | None]]:
    """Return the links, and where each of the results is held, if it is."""
    first: dict[int, Place] = {}
    links: Links = {}
    groups = list(_groups((), dict(values), set()))
    held = Counter(map(id, results))
    for _, _, members in groups:
        held.update(map(id, members))
    shared = set(compress(held, map((1).__lt__, held.values())))
    for path, names, members in groups if shared else ():
        for name, member in compress(zip(names, members, strict=True), map(shared.__contains__, map(id, members))):
            if (origin := first.setdefault(id(member), place := (*path, name))) is not place:
                links[place] = origin
    return links, [first.get(id(result)) for result in results]


def changes(before: Links, patch: Patch, after: Links) -> dict[str, Patch]:
    """What is to be parted before the patch writes, and what is to be joined once it has."""
    parted = [place for place, origin in before.items() if after.get(place) != origin]
    remade = {*parted, *(tuple(op[1]) for op in patch if op[0] not in IN_PLACE and len(op[1]) <= _DEPTH)}

    joined = [
        ["same", list(place), list(origin)]
        for place, origin in after.items()
        if before.get(place) != origin
        or not remade.isdisjoint((place[:1], place[:2], place, origin[:1], origin[:2], origin))
    ]
    operations = {"parted": [["own", list(place)] for place in parted], "joined": joined}
    return {name: each for name, each in operations.items() if each}


def rejoining(values: Mapping[str, Any], patch: Patch) -> Patch:
    """For the writes of one call. The step around it may hold an object still, so each copy gives way to that."""
    makers = [op for op in patch if op[0] == "own" or (op[0] in ("set", "tail") and type(op[-1]) in (list, dict))]
    if not makers:
        return []
    remade = {tuple(op[1]) for op in makers if op[0] != "tail"}
    remade |= {(*op[1], op[2] + index) for op in makers if op[0] == "tail" for index in range(len(op[3]))}
    sharing: defaultdict[Place, list[Place]] = defaultdict(list)
    for place, origin in find(values)[0].items():
        sharing[origin].append(place)
    joined = []
    for origin, others in sharing.items():
        places = [origin, *others]
        copies = [place for place in places if not remade.isdisjoint((place[:1], place[:2], place))]
        kept = next(filterfalse(set(copies).__contains__, places), origin)
        joined += [["same", list(place), list(kept)] for place in copies if place != kept]
    return joined


def _groups(path: Place, parent: Any, seen: set[int]) -> Iterator[tuple[Place, list[Any], list[Any]]]:
    """The changeable members of each container, with their names. A long one costs no Python code for an item."""
    seen.add(id(parent))
    names: list[Any]
    if type(parent) is list:
        names, members = list(range(len(members := parent.copy()))), members
    else:
        named = parent.copy() if type(parent) is dict else {} if type(parent) is set else codec.members(parent)
        if codec.FORM in named or not {str}.issuperset(map(type, named)):
            return
        names, members = list(named), list(named.values())
    kinds = set(filter(is_changeable, set(map(type, members))))
    chosen = list(map(kinds.__contains__, map(type, members)))
    names, members = list(compress(names, chosen)), list(compress(members, chosen))
    yield path, names, members
    if len(path) + 1 < _DEPTH and not (path and type(parent) is list):
        for name, member in zip(names, members, strict=True):
            if id(member) not in seen:
                yield from _groups((*path, name), member, seen)


def is_changeable(kind: type) -> bool:
    record = issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)
    return kind in (list, dict, set) or (record and codec.NEVER_STORED.isdisjoint(kind.__mro__))
