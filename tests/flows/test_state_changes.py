"""Finding what changed in a large state, without encoding all of it again."""

import copy
import random
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import date
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, ConfigDict, PrivateAttr

from crewledger.flows.replay import patches
from crewledger.flows.replay.reencoding import Reencoder
from crewledger.receipts import codec


class Row(BaseModel):
    model_config = ConfigDict(extra="allow")
    value: object = 0
    tags: list = []
    _note: object = PrivateAttr(None)


class CheckedRow(Row):
    model_config = ConfigDict(validate_assignment=True)


@dataclass
class Plain:
    value: object = 0
    tags: list = field(default_factory=list)


@dataclass(slots=True)
class Slotted:
    value: object = 0


def scalar(dice):
    return dice.choice([0, 0.0, False, 1, 1.0, True, None, "", "a", f"text {dice.random()}", date(2027, 1, 2)])


COMMON = [
    lambda value: Row(value=value),
    lambda value: CheckedRow(value=value),
    lambda value: Plain(value),
    lambda value: {"value": value, "tags": []},
    lambda value: {1: value},
    lambda value: [value, {1, 2}],
    lambda value: ([value], []),
]
RARE = [
    lambda value: Slotted(value),
    lambda value: deque([value]),
    lambda value: SimpleNamespace(value=value),
    lambda value: OrderedDict(value=value),
    lambda value: defaultdict(list, value=value),
    lambda value: [bytearray(b"a")],
]


def item(dice):
    return dice.choice(RARE if dice.random() < 0.01 else COMMON)(scalar(dice))


def state(dice):
    return {
        "rows": [item(dice) for _ in range(120)],
        "by_name": {f"key {number}": item(dice) for number in range(60)},
        "by_number": {number: item(dice) for number in range(60)},
        "scalars": [scalar(dice) for _ in range(300)],
    }


def changeable(value):
    if isinstance(value, list | dict | set | deque | bytearray) or hasattr(value, "value"):
        yield value
    if hasattr(value, "value"):
        value = [value.value, getattr(value, "tags", None)]
    if isinstance(value, list | dict | deque | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from changeable(member)


def change(target, dice):
    new = item(dice) if dice.random() < 0.2 else scalar(dice)
    if isinstance(target, set | bytearray):
        old = target.pop()
        (target.add if isinstance(target, set) else target.append)((old + 2) % 256)
    elif isinstance(target, list | deque):
        place, how = dice.randrange(len(target) or 1), dice.randrange(4)
        if how == 0 or not target:
            target.insert(dice.choice([place, len(target)]), new)
        elif how == 1:
            del target[place]
        elif how == 2:
            target.reverse()
        else:
            target[place] = new
    elif isinstance(target, dict):
        if target and dice.random() < 0.3:
            target[f"renamed {dice.random()}"] = target.popitem()[1]
        else:
            target[dice.choice([*target, "added"])] = new
    elif isinstance(target, Row) and dice.random() < 0.1:
        target.__class__ = Row if type(target) is CheckedRow else CheckedRow
    else:
        setattr(target, dice.choice(["value", "_note", "extra"] if isinstance(target, Row) else ["value"]), new)


@pytest.mark.parametrize("seed", range(8))
def test_no_change_is_missed_and_its_patch_makes_it_again(seed):
    dice, encoder = random.Random(seed), Reencoder()
    live = state(dice)
    before, replayed = encoder.encode(live), copy.deepcopy(live)
    for _ in range(60):
        targets = [target for part in live.values() for target in changeable(part)]
        # Each kind is as likely as any other, and so are the long containers themselves.
        kind = dice.choice([None, *dict.fromkeys(map(type, targets))])
        change(dice.choice([target for target in targets if type(target) is kind] or list(live.values())), dice)
        after = encoder.encode(live)
        assert codec.dumps(after) == codec.dumps(codec.encode(live))
        patches.apply(list(patches.diff(before, after, [])), replayed)
        assert codec.canonical(codec.encode(replayed)) == codec.canonical(after)
        before = after


@pytest.mark.parametrize(
    "edit",
    [lambda row: row.value[1].append(row.value[0].pop()), lambda row: setattr(row, "tags", row.tags)],
    ids=["an item moves to the next list", "a field is set to its default"],
)
def test_a_change_that_leaves_the_same_objects_in_the_same_order_is_noticed(edit):
    encoder, rows = Reencoder(), [Row(value=([number], [])) for number in range(500)]
    encoder.encode(rows)
    edit(rows[0])

    assert encoder.encode(rows) == codec.encode(rows)


def test_an_object_with_no_stored_form_is_looked_at_each_time():
    looks = iter(range(10))
    encoder, rows = Reencoder(), [object(), *range(500)]

    assert [encoder.encode(rows, lambda _: next(looks))[0] for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("edit", [lambda rows: rows[500].tags.append("sent"), lambda rows: rows.pop(0)])
def test_one_edit_encodes_only_its_neighbours_again(edit):
    encoder, rows = Reencoder(), [Row(value=number) for number in range(1000)]
    before = encoder.encode(rows)
    edit(rows)

    assert 0 < len({*map(id, after := encoder.encode(rows))} - {*map(id, before)}) < len(after) / 10
