"""Random edits of a state whose rows are shared, by steps and by effects, end the same with or without a resume."""

import copy
import random

import pytest
from crewai.flow.flow import Flow, listen, or_, router, start
from pydantic import BaseModel

from crewledger.flows import Runtime, effect

PASSES, EDITS_IN_A_PASS = 6, 3


class Row(BaseModel):
    number: int = 0
    tags: list = []
    sent: bool = False


class Desk(BaseModel):
    seed: int = 0
    passes: int = 0
    rows: list[Row] = []
    picked: list[Row] = []
    by_name: dict[str, Row] = {}
    current: Row | None = None
    scores: dict[str, int] = {}


EDITS = [
    lambda desk, dice: dice.shuffle(desk.rows),
    lambda desk, dice: desk.rows.insert(0, Row(number=dice.randrange(999))),
    lambda desk, dice: desk.rows.pop(dice.randrange(len(desk.rows))),
    lambda desk, dice: desk.rows.__setitem__(dice.randrange(len(desk.rows)), Row()),
    lambda desk, dice: setattr(desk, "rows", [*desk.rows, Row()]),
    lambda desk, dice: setattr(desk, "picked", dice.sample(desk.rows, 3)),
    lambda desk, dice: setattr(desk, "picked", copy.deepcopy(desk.picked)),
    lambda desk, dice: desk.picked.append(dice.choice(desk.rows)),
    lambda desk, dice: desk.picked.reverse(),
    lambda desk, dice: setattr(desk, "current", dice.choice(desk.rows)),
    lambda desk, dice: desk.by_name.update({dice.choice("abc"): dice.choice(desk.rows)}),
    lambda desk, dice: setattr(dice.choice(desk.rows), "sent", dice.random() < 0.5),
    lambda desk, dice: [row.tags.append(desk.passes) for row in [*desk.picked, desk.current] if row],
    lambda desk, dice: [setattr(row, "number", row.number + 1) for row in desk.by_name.values()],
    lambda desk, dice: desk.scores.update({name: dice.randrange(9) for name in dice.sample("abcde", 2)}),
    lambda desk, dice: setattr(desk, "scores", dict(sorted(desk.scores.items(), key=lambda pair: pair[1]))),
]
outages = set()


class Shuffling(Flow[Desk]):
    @start()
    def fill(self):
        self.state.rows = [Row(number=number) for number in range(20 if self.state.seed % 2 else 120)]

    @listen(or_(fill, "again"))
    def work(self):
        for turn in range(EDITS_IN_A_PASS):
            dice = random.Random(f"{self.state.seed} {self.state.passes} {turn}")

            def edit(_, dice=dice):
                dice.choice(EDITS)(self.state, dice)

            (effect(edit) if dice.random() < 0.5 else edit)(turn)
            if (self.state.passes, turn) in outages:
                outages.clear()
                raise ConnectionError
        self.state.passes += 1

    @router(work)
    def decide(self):
        return "again" if self.state.passes < PASSES else self.state.model_dump_json(exclude={"id"}, exclude_unset=True)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime({"shuffling": Shuffling}, tmp_path_factory.mktemp("state")) as runtime:
        yield runtime


@pytest.mark.parametrize("seed", range(20))
def test_a_resumed_flow_ends_in_the_state_of_an_uninterrupted_one(runtime, seed):
    whole = runtime.start("shuffling", {"seed": seed})
    outages.add((PASSES - 1 - seed % 3, seed % EDITS_IN_A_PASS))
    broken = runtime.start("shuffling", {"seed": seed})

    assert (whole.status, broken.status) == ("completed", "failed")
    assert runtime.resume(broken.action_id).output["raw"] == whole.output["raw"]


@pytest.mark.parametrize("seed", range(6))
def test_the_state_that_an_operator_is_shown_is_the_flows_own(tmp_path, seed):
    flow = Shuffling()
    with Runtime({"shuffling": lambda: flow}, tmp_path) as runtime:
        job = runtime.start("shuffling", {"seed": seed})

        assert runtime.inspect(job.action_id).state == flow.state.model_dump(mode="json")
