"""Comparing objects in groups finds exactly the changes that comparing each by itself finds."""

import random
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel, ConfigDict, PrivateAttr

from crewledger.flows.engine.memory.heap import Heap, Reach


class Row(BaseModel):
    model_config = ConfigDict(extra="allow", validate_assignment=True)
    size: int = 0
    _note: int = PrivateAttr(0)


@dataclass
class Box:
    size: int = 0
    items: list = field(default_factory=list)


class Slotted:
    __slots__ = ("left", "right")

    def __init__(self):
        self.left = 1


def swap_slots(slotted):
    old, new = ("left", "right") if hasattr(slotted, "left") else ("right", "left")
    setattr(slotted, new, getattr(slotted, old))
    delattr(slotted, old)


def rename_key(table):
    key = next(reversed(table))
    table[f"{key}'"] = table.pop(key)


def change(rng, things):
    """Many of these keep an object's size or its values, or move a value to its neighbour."""
    at = rng.randrange(len(things) - 1)
    thing, value = things[at], rng.choice([0, 1, True, 1.0, None])
    match thing:
        case list() if thing and type(things[at + 1]) is list:
            things[at + 1].insert(rng.choice([0, len(things[at + 1])]), thing.pop(rng.choice([0, -1])))
        case list():
            thing.append(value)
        case dict():
            rng.choice([rename_key, lambda table: table.update(size=value)])(thing)
        case set():
            thing ^= {rng.randrange(3)}
        case Row():
            setattr(thing, rng.choice(["size", "_note", "extra"]), rng.randrange(2))
        case Box():
            thing.__dict__ = vars(thing) | {"size": value}
        case Slotted():
            swap_slots(thing)
        case type():
            thing.limit = value


@pytest.mark.parametrize("seed", range(2))
def test_groups_miss_no_change_and_keep_the_order(seed):
    rng = random.Random(seed)
    makers = [lambda: [1, 1], lambda: [1], lambda: {"size": 0}, set, Row, Box, Slotted, lambda: type("Kind", (), {})]
    things = [rng.choice(makers)() for _ in range(200)]
    grouped, single = [], []
    heap = Heap(lambda node, _: grouped.append(id(node.value)))
    reach, beside = Reach(heap, {"things": things}), Reach(heap, {"things": things})
    plain = Reach(Heap(lambda node, _: single.append(id(node.value))), {"things": things})
    for _ in range(250):
        for _ in range(rng.choice([0, 0, 1, 1, 3])):
            change(rng, things)
        if rng.random() < 0.1:
            things[rng.randrange(len(things))] = rng.choice(makers)()
        rng.choice([reach, reach, beside]).look()
        plain.heap.look(plain.changeable.copy())
        for each in (reach, beside, plain):
            each.drop_garbage()
        assert grouped == single
    assert len(single) > 150
