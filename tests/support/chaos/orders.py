"""The jobs that the chaos run's clients start, and the outside world that those jobs act on."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from support.world import World, script

SLEEP_SECONDS = 0.5
WAITS = ("approval", "feedback", "timer", "signal", "jobs", "retry")
#: The last entry of a plan whose job is to be undone.
ENDINGS = ("cancel", "rejection", "failure")
CHILD_PLANS = (["timer"], ["retry"])


class TimedWorld(World):
    """Notes when each point is first reached, and answers the first request to a flaky one with HTTP 503."""

    def __init__(self) -> None:
        self.first_reached: dict[str, float] = {}
        super().__init__()

    async def _arrive(self, point: str) -> None:
        self.first_reached.setdefault(point, time.time())
        await super()._arrive(point)
        if point.endswith("-flaky") and self.count[point] == 1:
            raise web.HTTPServiceUnavailable


@dataclass
class Order:
    """One job, as its client knows it."""

    action_id: str
    crew_id: str
    input: dict[str, Any]
    #: Those of a job without a plan.
    effects: list[str] = field(default_factory=list)
    #: Text that the job can learn only from an answer or a signal.
    secret: str = ""
    #: Whether its signals are sent before the job asks for them.
    signals_early: bool = False
    #: If it is to be cancelled: after how many events, unless it comes to the end of its plan before.
    cancel_after: int | None = None
    #: From the answer that acknowledged it.
    state_id: str | None = None
    delivered: list[dict[str, Any]] = field(default_factory=list)
    #: The rounds whose signals have been acknowledged, and when each approval was first sent.
    signalled: set[str] = field(default_factory=set)
    approved_at: dict[str, float] = field(default_factory=dict)
    reviews: int = 0
    resolved: int = 0
    problem: str | None = None

    @property
    def plan(self) -> list[str]:
        return list(self.input.get("plan", []))

    @property
    def ending(self) -> str | None:
        return next((entry for entry in self.plan if entry in ENDINGS), None)

    def rounds(self, *kinds: str) -> list[str]:
        return [f"{self.action_id}-{number}" for number, kind in enumerate(self.plan) if kind in kinds]


def plain_order(tag: str, dice: random.Random) -> Order:
    def task(part: str, pay: str) -> str:
        return script(f"{tag}-{part}", pay=pay.replace("@", f"{tag}-"), words=20, wait=dice.choice([0, 0.02, 0.05]))

    crew_id, inputs, effects = dice.choice(
        [
            ("one", {"a": task("a", "@a,@b+@c")}, "abc"),
            ("three", {part: task(part, f"@{part}") for part in "abc"}, "abc"),
            ("rounds", {"tag": tag}, "012"),
            ("branches", {"tag": tag, "a": task("a", "@a")}, ["a", "left", "right"]),
            ("plain", {part: task(part, f"@{part}") for part in "ab"}, "ab"),
        ]
    )
    return Order(tag, crew_id, inputs, [f"{tag}-{name}" for name in effects])


def waiting_order(tag: str, dice: random.Random, turn: int) -> Order:
    """Any six turns in a row have each kind of wait and each ending, so that a short run has them too."""
    plan = [WAITS[turn % 6], *dice.sample(WAITS, dice.randrange(2)), *ENDINGS[(turn + turn // 6) % 6 :][:1]]
    order = Order(tag, "waits", {"tag": tag, "plan": plan}, secret=f"{dice.getrandbits(32):x}")
    order.signals_early = dice.random() < 0.5
    order.cancel_after = dice.randrange(5, 60) if order.ending == "cancel" else None
    return order
