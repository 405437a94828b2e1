"""Finding what changed in a large state, without encoding all of it again."""

import copy
import random
import sys
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import date
from itertools import count
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, ConfigDict, PrivateAttr

from crewledger.flows.replay import patches
from crewledger.flows.replay.reencoding import Reencoder
from crewledger.flows.replay.writes import Holder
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
        elif target and dice.random() < 0.3:
            target[first] = target.pop(first := next(iter(target)))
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
    before, replayed = encoder.encode(live).tree, copy.deepcopy(live)
    for _ in range(60):
        targets = [target for part in live.values() for target in changeable(part)]
        # Each kind is as likely as any other, and so are the long containers themselves.
        kind = dice.choice([None, *dict.fromkeys(map(type, targets))])
        change(dice.choice([target for target in targets if type(target) is kind] or list(live.values())), dice)
        after = encoder.encode(live).tree
        assert codec.dumps(after) == codec.dumps(codec.encode(live))
        patches.apply(list(patches.diff(before, after, [])), replayed)
        assert codec.canonical(codec.encode(replayed)) == codec.canonical(after)
        assert list(replayed["by_name"]) == list(live["by_name"])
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

    assert encoder.encode(rows).tree == codec.encode(rows)


def test_an_object_with_no_stored_form_is_looked_at_each_time():
    looks = iter(range(10))
    encoder, rows = Reencoder(), [object(), *range(500)]

    assert [encoder.encode(rows, lambda _: next(looks)).tree[0] for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("edit", [lambda rows: rows[500].tags.append("sent"), lambda rows: rows.pop(0)])
def test_one_edit_encodes_only_its_neighbours_again(edit):
    encoder, rows = Reencoder(), [Row(value=number) for number in range(1000)]
    before = encoder.encode(rows).tree
    edit(rows)

    assert 0 < len({*map(id, after := encoder.encode(rows).tree)} - {*map(id, before)}) < len(after) / 10


def test_bytes_that_change_inside_a_tuple_are_noticed():
    encoder, rows = Reencoder(), [(bytearray(b"a"),) for _ in range(500)]
    encoder.encode(rows)
    rows[0][0].append(0)

    assert encoder.encode(rows).tree == codec.encode(rows)


@pytest.mark.parametrize("make", [lambda: [False], lambda: {"value": False}, lambda: Row(value=False), Plain])
def test_a_flag_that_another_thread_raises_during_an_encoding_and_then_lowers_is_seen_lowered(make):
    rows = [row := make(), *["filler"] * 255]
    holder = row if isinstance(row, list | dict) else vars(row)
    key = 0 if isinstance(row, list) else "value"
    for switch_at in range(120):
        encoder, calls = Reencoder(), count()
        holder[key] = False
        # A thread may be given its turn at any call.
        sys.setprofile(lambda *_, calls=calls, at=switch_at: next(calls) == at and holder.__setitem__(key, True))
        try:
            encoder.encode(rows)
        finally:
            sys.setprofile(None)
        holder[key] = False

        assert encoder.encode(rows).tree == codec.encode(rows)


def test_an_equal_object_in_a_place_is_a_change_of_shape_and_a_new_number_is_not():
    values = {"state": {"count": 0, "rows": [[] for _ in range(600)]}}
    holder = Holder(values)
    first = holder.snapshot()
    values["state"]["count"] = 1
    second = holder.snapshot()
    values["state"]["rows"][300] = values["state"]["rows"][0]
    third = holder.snapshot()

    assert first.has_the_shape_of(second, first.changes_to(second))
    assert not second.has_the_shape_of(third, second.changes_to(third))


def desk():
    rows = [Row(value=number) for number in range(100)]
    return {"state": {"cart": [], "rows": rows, "first": rows[0], "view": {"row": rows[1]}, "scores": {"a": 1, "b": 2}}}


EDITS = {
    "sorted anew": lambda state: state.update(scores=dict(sorted(state["scores"].items(), reverse=True))),
    "key moved": lambda state: state["scores"].update(a=state["scores"].pop("a")),
    "default given": lambda state: setattr(state["rows"][5], "tags", []),
    "field left out": lambda state: state["rows"].__setitem__(5, Row(tags=["new"])),
    "row put in front": lambda state: state["rows"].insert(0, Row(value="new")),
    "rows reversed": lambda state: state["rows"].reverse(),
    "another row in view": lambda state: state["view"].update(row=state["rows"][2]),
    "row put in the cart": lambda state: state["cart"].append(state["rows"][3]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_writes_of_a_call_leave_the_same_order_set_fields_and_shared_objects(edit):
    live, replayed = desk(), desk()
    holder = Holder(live)
    before = holder.snapshot()
    EDITS[edit](live["state"])
    patches.apply(holder.to_record(before, before.changes_to(holder.snapshot()))["patch"], replayed)
    assert codec.dumps(codec.encode(replayed)) == codec.dumps(codec.encode(live))

    for values in (live, replayed):
        for row in values["state"]["rows"]:
            row.tags.append("later")
    assert codec.encode(replayed) == codec.encode(live)


def test_an_object_that_a_call_puts_in_a_second_place_is_still_the_one_that_its_step_holds():
    live, replayed = desk(), desk()
    holder, held = Holder(live), replayed["state"]["rows"][3]
    before = holder.snapshot()
    EDITS["row put in the cart"](live["state"])
    patches.apply(holder.to_record(before, before.changes_to(holder.snapshot()))["patch"], replayed)

    assert replayed["state"]["cart"][0] is replayed["state"]["rows"][3] is held
