"""Judging a job of the chaos run by the outside world's own counts and clock, and by what its client was told."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from support.chaos.orders import CHILD_PLANS, ENDINGS, SLEEP_SECONDS, Order, TimedWorld
from support.sidecar import Sidecar


@dataclass
class Findings:
    figures: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)


def audit(server: Sidecar, world: TimedWorld, order: Order, findings: Findings) -> None:
    figures = findings.figures
    faults = [*filter(None, [order.problem]), *_in_the_store(server, order, figures)]
    faults += _in_the_world(world, order, figures)
    figures.update(
        {
            "jobs acknowledged": 1,
            "events delivered": len(order.delivered),
            "stops for review": order.reviews,
            "effects resolved": order.resolved,
        }
    )
    findings.faults += [f"{order.action_id} ({order.plan or order.crew_id}): {fault}" for fault in faults]


def _in_the_store(server: Sidecar, order: Order, figures: Counter[str]) -> Iterator[str]:
    view = server.http.get(f"/jobs/{order.action_id}").json()
    if view.get("state_id") != order.state_id or order.state_id is None:
        yield "it was lost"
        return
    stored = server.events(order.action_id)
    # An ending is renamed when the job goes on after it.
    expected = [
        event | {"event": "interrupted"} if event["event"] in ("failed", "cancelled") and event != stored[-1] else event
        for event in order.delivered
    ]
    if stored[: len(expected) if order.problem else None] != expected:
        yield "its events are not as delivered"
    # A job that is cancelled just as it stops for review is given up, and stays failed.
    statuses = {None: ["completed"], "cancel": ["cancelled", "failed"]}.get(order.ending, ["failed"])
    if view["status"] not in statuses:
        yield f"it is {view['status']}"
    if order.ending:
        figures[f"jobs undone after a {order.ending}"] += 1
    elif not order.plan:
        figures["attempts cut short in jobs that do not wait"] += view["attempt"] - 1


def _in_the_world(world: TimedWorld, order: Order, figures: Counter[str]) -> Iterator[str]:
    prefix = f"effect:{order.action_id}-"
    counts = {point.removeprefix("effect:"): n for point, n in world.count.items() if point.startswith(prefix)}
    counts = {name: n for name, n in counts.items() if not name.endswith("-flaky")}
    time_of = {name: world.first_reached[f"effect:{name}"] for name in counts}
    expected, reserved = set(order.effects), []
    for name, kind in _rounds(order.action_id, order.plan):
        after = f"{name}-after" + {"feedback": order.secret, "signal": f"{order.secret}!"}.get(kind, "")
        expected |= {name} if kind in ENDINGS else {name, after}
        expected |= {f"{name}-shipped"} if kind == "approval" else set()
        reserved += [name] if name in counts else []
        if after not in counts:
            continue
        figures[f"waits: {kind}"] += 1
        if kind == "timer" and time_of[after] - time_of[name] < SLEEP_SECONDS:
            yield f"the timer of {name} was early"
        if kind == "approval" and time_of.get(f"{name}-shipped", 0) < order.approved_at.get(name, float("inf")):
            yield f"{name} was shipped without its approval"
        if kind == "retry" and world.count[f"effect:{name}-flaky"] < 2:
            yield f"{name} went on without a retry"
        if kind == "jobs" and any(time_of[each] > time_of[after] for each in counts if _is_childs_last(each, name)):
            yield f"{name} went on before its children had ended"
    undos = {f"{name}-released" for name in reserved if order.ending}
    # A cancel may come at any point, and so before any of the effects.
    required = undos if order.ending == "cancel" else expected | undos
    yield from (f"{name} happened {n} times" for name, n in counts.items() if n > 1)
    yield from (f"{name} never happened" for name in required - counts.keys())
    yield from (f"{name} should not have happened" for name in counts.keys() - expected - undos)
    # An undo that had to wait for a person comes after the others, and children are in no order among themselves.
    if undos and undos <= counts.keys() and not order.resolved:
        rounds = [name.split("-")[2] for name in sorted(undos, key=time_of.__getitem__)]
        if rounds != sorted(rounds, reverse=True):
            yield "its effects were not undone in reverse order"
    figures.update({"effects": len(counts) - len(undos), "undos": len(undos)})


def _rounds(tag: str, plan: list[str]) -> Iterator[tuple[str, str]]:
    """The name and the kind of each round of a job and of its children."""
    for number, kind in enumerate(plan):
        yield f"{tag}-{number}", kind
        for child, its_plan in enumerate(CHILD_PLANS if kind == "jobs" else ()):
            yield from _rounds(f"{tag}-{number}-{child}", its_plan)


def _is_childs_last(effect: str, parents_round: str) -> bool:
    return effect in {f"{parents_round}-{child}-0-after" for child in range(len(CHILD_PLANS))}
