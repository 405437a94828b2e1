"""Stored values come back equal, with their types, or are refused by name."""

import json
import math
import re
import time
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, HttpUrl, field_validator

from crewledger.flows import register_type
from crewledger.receipts import UnstorableValue, codec


def kind_of(value):
    """A test's name must be the same in every process, and a `repr` may hold an address."""
    return type(value).__name__


class Colour(Enum):
    RED = "red"
    PAIR = (1, 2)


class Access(Flag):
    READ = 1
    WRITE = 2


class Model(BaseModel):
    item: Any
    count: int = 0


@dataclass(frozen=True)
class Record:
    item: Any


class Pair(NamedTuple):
    item: Any


names = st.sampled_from(["$", "v", "class", "a", "b"])
atoms = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), names, st.binary()),
    *(st.decimals(allow_nan=False), st.fractions(), st.uuids(), st.dates(), st.timedeltas(), st.sampled_from(Colour)),
)
values = st.recursive(
    atoms,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, deque)),
        *(st.dictionaries(keys, inner, max_size=3) for keys in (names, atoms)),
        *(st.builds(kind, item=inner) for kind in (Model, Record, Pair, SimpleNamespace)),
        st.sets(atoms, max_size=3),
    ),
    max_leaves=8,
)


def stored(value):
    return codec.decode(json.loads(codec.dumps(codec.encode(value)).encode(), parse_constant=pytest.fail))


def digest(value):
    return codec.digest(codec.encode(value))


@given(values)
def test_a_value_comes_back_equal_and_with_its_types(value):
    back = stored(value)
    assert back == value and type(back) is type(value)
    assert codec.encode(back) == codec.encode(value)


@given(values, values)
def test_different_values_have_different_digests(one, other):
    assert one == other or digest(one) != digest(other)


@given(st.dictionaries(names | atoms, values, max_size=4))
def test_key_order_does_not_change_a_digest(mapping):
    assert digest([mapping]) == digest([dict(reversed(mapping.items()))])


@given(values)
def test_every_tree_can_be_shown_as_plain_json(value):
    shown = codec.plain(codec.encode(value))
    assert json.loads(json.dumps(shown, allow_nan=False)) == shown


@pytest.mark.parametrize(
    "value",
    [
        datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
        datetime(2026, 1, 2, tzinfo=timezone.utc),
        Access.READ | Access.WRITE,
        Counter("aab"),
        OrderedDict(b=1, a=2),
        defaultdict(list, a=[1]),
        deque([1], maxlen=2),
        Path("a/b"),
        HttpUrl("http://localhost/a"),
        "\ud800 \0",
        -0.0,
        math.nan,
        {"$": "model", "class": "os:system", "v": {}},
    ],
    ids=kind_of,
)
def test_rarer_values(value):
    assert repr(stored(value)) == repr(value)


def test_an_integer_too_long_to_print():
    assert stored(10**5000) == 10**5000


def test_a_model_is_not_validated_again():
    class Doubling(BaseModel):
        number: int
        spare: int = 0
        _double = field_validator("number")(lambda number: number * 2)

    assert stored(Doubling(number=1)).model_dump(exclude_unset=True) == {"number": 2}


def test_cycles_and_depth_are_refused_by_name():
    cycle, deep = [], []
    cycle.append({"again": cycle})
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(UnstorableValue, match=r"value\[0\]\.again is a container that holds itself"):
        codec.encode(cycle)
    with pytest.raises(UnstorableValue, match="nested more than"):
        codec.encode(deep)


@pytest.mark.parametrize("name", ["absent_module:Thing", "os:getcwd", "builtins:dict"])
def test_a_stored_name_that_is_no_model_is_never_called(name):
    with pytest.raises(UnstorableValue, match=name):
        codec.decode({"$": "model", "class": name, "v": {}})


class Tag(str):
    def __str__(self):
        return "overridden"


class Cents(int):
    pass


class Rate(float):
    pass


class Basket(list):
    def __init__(self, owner):
        self.owner = owner


class Settings(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


@pytest.mark.parametrize(
    "value",
    [
        *(
            Tag("a"),
            Cents(5),
            Rate(0.5),
            Settings(a=1),
            range(1, 9, 2),
            re.compile(b"a+", re.IGNORECASE),
            Decimal,
            Model,
        ),
        *(timezone(timedelta(hours=2), "EET"), timezone.utc, ZoneInfo("Asia/Tokyo")),
        *(defaultdict(factory, a=1) for factory in (Decimal, Counter, stored, None, bool)),
    ],
    ids=kind_of,
)
def test_subclasses_and_other_standard_values(value):
    back = stored(value)
    assert (type(back), back, repr(back)) == (type(value), value, repr(value))


def test_a_subclass_keeps_its_attributes():
    basket = Basket("ann")
    basket.append(Tag("pear"))
    assert (stored(basket), stored(basket).owner, type(stored(basket)[0])) == (["pear"], "ann", Tag)


class Slotted(list):
    __slots__ = ("owner",)


@pytest.mark.parametrize(
    "value", [Slotted(), defaultdict(lambda: 1), time.gmtime(0), type("Local", (), {})], ids=kind_of
)
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises(UnstorableValue):
        codec.encode(value)


@dataclass
class Quote:
    item: int

    def __post_init__(self):
        self.gross = self.item * 2


def test_a_dataclass_keeps_what_is_no_field_and_is_hashed_by_its_fields():
    assert stored(Quote(10)).gross == 20
    assert digest(Quote(10)) == digest(Record(10))
    assert codec.plain(codec.encode(Quote(10))) == {"item": 10}


@given(values | st.builds(Quote, st.integers()) | st.floats().map(Rate) | st.floats().map(numpy.float64))
def test_what_format_1_could_store_has_the_same_digest(value):
    assert digest(value) == codec.digest(codec.encode_as_format_1(value))


class Money:
    def __init__(self, cents):
        self.cents = cents


def test_a_registered_type():
    register_type(Money, lambda money: Decimal(money.cents), lambda cents: Money(int(cents)))
    assert stored({"price": [Money(5)]})["price"][0].cents == 5
    assert digest(Money(5)) != digest(Money(6))
    assert codec.is_registered(Money) and not codec.is_registered(Quote)
    with pytest.raises(UnstorableValue, match=r"value\[0\] is a Money whose registered encode raised TypeError"):
        codec.encode([Money(None)])
    with pytest.raises(UnstorableValue, match=r"registered decode of .*Money raised ValueError"):
        stored(Money("NaN"))
    with pytest.raises(UnstorableValue, match="has not registered it"):
        codec.decode({"$": "registered", "class": "absent_module:Money", "v": 5})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((Money(1), str, str), "takes a class"), ((Money, str, None), "decode for Money"), ((dict, str, str), "already")],
)
def test_a_bad_registration_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_type(*arguments)


def test_a_payload_needs_only_the_fields_of_a_dataclass():
    quote = Quote(10)
    quote.client = object()
    assert codec.digest(codec.encode_payload([quote])) == digest([Record(10)])
    with pytest.raises(UnstorableValue, match="client"):
        codec.encode(quote)


def test_a_web_of_cycles_gets_one_stand_in_and_hides_nothing_beside_it():
    towns = [[] for _ in range(30)]
    for town in towns:
        town += towns
    assert codec.encode({"towns": towns, "name": "map"}, stand_in=codec.opaque) == {
        "towns": codec.opaque(towns),
        "name": "map",
    }
