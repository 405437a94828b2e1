"""How to look into each kind of object, and how to change it, without running any of its own code."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from operator import is_
from types import CellType, MemberDescriptorType
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.memory.transient import transient_fields

#: A copy of what an object holds: a dict by key, or a list.
Members = Any
#: Stands among a model's members for the fields that have been given a value, which `exclude_unset` goes by.
FIELDS_SET = "__pydantic_fields_set__"


class Shape:
    """The base has no members that can change; such an object only leads to others."""

    #: What a statement that changes such an object looks like; see `source.Write`.
    kind = "fixed"
    #: Whether it is a library's object, whose changes can be seen but are never stored.
    sealed = False
    #: Whether one that is made anew is as good as this one.
    remakeable = False
    #: Whether making a change to it twice is the same as making it once, so that it does not matter who made it.
    idempotent = False

    def members(self, value: Any) -> Members:
        return []

    def is_unchanged(self, value: Any, members: Members) -> bool:
        return same_members(self.members(value), members)

    def containers(self, value: Any) -> list[Any]:
        """The plain dicts, lists and sets whose contents alone decide its members. Empty if there are none such."""
        return []

    def watches(self, value: Any, key: Any) -> bool:
        return True

    def is_read_unseen(self, key: Any) -> bool:
        """Whether a library reads this member, so that the user's code need not name it."""
        return False

    def is_counter(self, key: Any) -> bool:
        """Whether this member holds totals that every job which uses the object adds to, and that are no one job's."""
        return False

    def own_keys(self, value: Any, members: Members) -> list[Any]:
        """The members that are the user's own data."""
        return [key for key in members if key != FIELDS_SET and self.watches(value, key)]

    def links(self, value: Any) -> dict[str, Any]:
        """What else code that holds the object can reach, such as its class."""
        return {}

    def put(self, value: Any, key: Any, member: Any) -> None:
        raise TypeError(f"a {type(value).__name__} cannot be changed")

    def remove(self, value: Any, key: Any) -> None:
        raise TypeError(f"a {type(value).__name__} cannot be changed")


class_of: Callable[[Any], Any] = type


def same_members(one: Members, other: Members) -> bool:
    """By identity: 1, 1.0 and True are equal, and `==` may run the user's code."""
    if len(one) != len(other) or not all(map(is_, one, other)):
        return False
    return type(one) is not dict or all(map(is_, one.values(), other.values()))


class Tuple(Shape):
    def members(self, value: Any) -> Members:
        return list(tuple.__iter__(value) if isinstance(value, tuple) else frozenset.__iter__(value))


class Container(Shape):
    """Works through the methods of `base`, which a subclass may have overridden."""

    def __init__(self, base: Any) -> None:
        self.base = base
        self.kind = "item" if issubclass(base, dict) else "set" if base is set else "sequence"

    def members(self, value: Any) -> Members:
        if self.kind != "item":
            return list(self.base.__iter__(value))
        return value.copy() if type(value) is dict else dict(self.base.items(value))

    def is_unchanged(self, value: Any, members: Members) -> bool:
        return same_members(value if type(value) in (dict, list, set) else self.members(value), members)

    def containers(self, value: Any) -> list[Any]:
        return [value] if type(value) in (dict, list, set) else []

    def links(self, value: Any) -> dict[str, Any]:
        return {} if type(value) is self.base else {"__class__": type(value), "__dict__": own_dict(value)}

    def put(self, value: Any, key: Any, member: Any) -> None:
        self.base.__setitem__(value, key, member)

    def remove(self, value: Any, key: Any) -> None:
        self.base.pop(value, key, None)

    def splice(self, value: Any, start: int, stop: int, items: list[Any]) -> None:
        if self.base is list:
            list.__setitem__(value, slice(start, stop), items)
        elif start == len(value):
            deque.extend(value, items)
        else:
            whole = self.members(value)
            whole[start:stop] = items
            deque.clear(value)
            deque.extend(value, whole)


CONTAINERS: dict[type, Container] = {base: Container(base) for base in (list, deque, OrderedDict, dict, set)}


class Attributes(Shape):
    kind = "attribute"

    def members(self, value: Any) -> Members:
        return {**(own_dict(value) or {}), **dict(_slot_values(value))}

    def containers(self, value: Any) -> list[Any]:
        return [] if _slots(class_of(value)) or (attributes := own_dict(value)) is None else [attributes]

    def watches(self, value: Any, key: Any) -> bool:
        return key not in transient_fields(class_of(value)) and "crewledger" not in str(key)

    def links(self, value: Any) -> dict[str, Any]:
        return {"__class__": type(value)}

    def put(self, value: Any, key: Any, member: Any) -> None:
        if slot := _slots(class_of(value)).get(key):
            slot.__set__(value, member)
        else:
            object.__getattribute__(value, "__dict__")[key] = member

    def remove(self, value: Any, key: Any) -> None:
        if slot := _slots(class_of(value)).get(key):
            with suppress(AttributeError):
                slot.__delete__(value)
        else:
            (own_dict(value) or {}).pop(key, None)


class Model(Attributes):
    """A pydantic model. Validation has already run on what is put back, and need not be repeatable."""

    def members(self, value: BaseModel) -> Members:
        hidden = {**(value.__pydantic_extra__ or {}), **(value.__pydantic_private__ or {})}
        return {**value.__dict__, **hidden, FIELDS_SET: len(value.__pydantic_fields_set__)}

    def containers(self, value: BaseModel) -> list[Any]:
        parts = value.__dict__, value.__pydantic_extra__, value.__pydantic_private__, value.__pydantic_fields_set__
        return [part for part in parts if part is not None]

    def put(self, value: BaseModel, key: Any, member: Any) -> None:
        if key == FIELDS_SET:
            value.__pydantic_fields_set__.update(member)
        else:
            self._home(value, key)[key] = member

    def remove(self, value: BaseModel, key: Any) -> None:
        self._home(value, key).pop(key, None)

    def _home(self, value: BaseModel, key: str) -> dict[str, Any]:
        private, extra = value.__pydantic_private__, value.__pydantic_extra__
        if private is not None and (key in value.__private_attributes__ or key in private):
            return private
        is_extra = key not in value.__dict__ and key not in value.__pydantic_fields__ and not key.startswith("_")
        return extra if extra is not None and is_extra else value.__dict__


class Variable:
    """A global variable, or one that a closure holds."""

    __slots__ = ("home", "name")

    def __init__(self, home: dict[str, Any] | CellType, name: str) -> None:
        self.home, self.name = home, name

    @property
    def identity(self) -> tuple[int, str]:
        return id(self.home), self.name


class VariableShape(Shape):
    kind = "variable"

    def members(self, value: Variable) -> Members:
        try:
            home = value.home
            return {value.name: home.cell_contents if isinstance(home, CellType) else home[value.name]}
        except (KeyError, ValueError):
            return {}

    def put(self, value: Variable, key: Any, member: Any) -> None:
        if isinstance(value.home, CellType):
            value.home.cell_contents = member
        else:
            value.home[key] = member

    def remove(self, value: Variable, key: Any) -> None:
        if isinstance(value.home, CellType):
            del value.home.cell_contents
        else:
            value.home.pop(key, None)


def own_dict(value: Any) -> dict[str, Any] | None:
    try:
        # `getattr` would run the user's `__getattr__`.
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def _slot_values(value: Any) -> Iterator[tuple[str, Any]]:
    for name, slot in _slots(class_of(value)).items():
        with suppress(AttributeError):
            yield name, slot.__get__(value)


@lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    declared = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: slot for name, slot in declared if type(slot) is MemberDescriptorType}
