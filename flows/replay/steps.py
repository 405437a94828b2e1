"""The steps of one Flow. All of this runs on that Flow's event loop.

Steps that overlap share the state, so they are recorded together once none is in flight. Replay hands results back in
the order in which they first came, because that order picks the winner of an `or_` and the Flow's last result.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from crewledger.flows.replay import calls, links, outcomes, patches
from crewledger.flows.replay.control import review
from crewledger.flows.replay.journal import Weight
from crewledger.flows.replay.scope import POLL, Scope
from crewledger.flows.replay.writes import Holder, Snapshot, Watch
from crewledger.flows.store.records import Record
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.procedure import drive_async

#: The parts of a step's record that change the Flow's values, in the order in which they are put back.
_CHANGES = ("parted", "patch", "joined")


@dataclass(eq=False)
class _Step:
    scope: Scope
    record: Record
    watch: Watch
    outcome: dict[str, Any] = field(default_factory=dict)
    #: Whether the Flow stopped waiting for it, as it does for the loser of a race.
    cancelled: bool = False
    #: Whether the Flow goes on after its error, as it does in a race.
    may_fail: bool = False
    result: Any = None

    @property
    def settled(self) -> bool:
        return not self.scope.aborted and (self.may_fail or "error" not in self.record.body)


class Steps:
    def __init__(self, scope: Scope, record: Record, holder: Holder, tools: tuple[Holder, ...]) -> None:
        self._scope, self._record, self._holder = scope, record, holder
        self._run = scope.run
        self._outer_holders = (*scope.holders, *tools)
        scope.holders = (*scope.holders, holder)
        earlier = [step for step in self._run.journal.children[scope.key].values() if step.kind == "step"]
        earlier.sort(key=lambda step: step.ended or 0, reverse=True)
        #: Steps that ended in an earlier attempt and have not been handed back yet; the next is last.
        self._turns = [step for step in earlier if step.ended and not step.body.get("cancelled")]
        self._patches = [step for step in earlier if step.finished and step.body.keys() & set(_CHANGES)]
        self._opened = False
        self._base: Snapshot | None = None
        self._links: links.Links = {}
        self._unrecorded: list[_Step] = []

    async def take(
        self,
        name: str,
        method: Callable[..., Any],
        deliver: Callable[[Callable[..., Awaitable[Any]]], Awaitable[Any]],
        *,
        resumable: bool,
        save_at_once: bool,
        may_fail: bool,
    ) -> Any:
        """Run or replay a step. `deliver` is CrewAI's own handling of a step, given the method to call."""
        taken: list[Record] = []

        async def step(*args: Any, **kwargs: Any) -> Any:
            self._open()
            key, record = await drive_async(self._scope.locate("step", calls.slug(name), name, guard=Weight.ANY))
            taken.extend(filter(None, [record]))
            if record and record.finished:
                return await self._replay(record)
            begun = self._begin(key, name, record, resumable)
            begun.may_fail = may_fail
            result = await self._perform(begun, partial(method, *args, **kwargs), method, record)
            if save_at_once:
                self._run.save(self._scope)
            return result

        try:
            return await deliver(step)
        except Exception:
            # An error ends the Flow and cancels its other steps; a stop lets them reach their records first.
            while self._run.control.halt and self._holder.steps:
                await asyncio.sleep(POLL)
            raise
        finally:
            for record in taken:
                self._pass_turn(record)

    def close(self) -> None:
        """The Flow has returned, so any error among its steps was one that it meant to ignore."""
        if self._scope.aborted:
            return
        self._restore_up_to(None)
        if self._unrecorded and not self._holder.steps:
            self._commit(self._unrecorded)

    def _open(self) -> None:
        """Start from the state that the first attempt did, whatever default factories or `@persist` give now."""
        if self._opened:
            return
        self._opened = True
        opening = self._baseline()
        if "opening" not in self._record.body:
            with self._run.lock:
                self._record.body["opening"] = patches.unwatched(opening.tree["state"])
                self._run.recorder.put(self._record)
            return
        patch = patches.diff(opening.tree["state"], self._record.body["opening"], ["state"])
        # What could not be stored stays as this attempt built it.
        self._apply(self._record, [op for op in patch if '{"$":"opaque"' not in codec.dumps(op)])

    def _baseline(self) -> Snapshot:
        """What the changes of the next steps are measured from."""
        if self._base is None:
            self._base, self._links = self._holder.snapshot(), links.find(self._holder.values)[0]
        return self._base

    async def _replay(self, record: Record) -> Any:
        if record.body.get("cancelled"):
            await self._await_cancellation(record)
        await self._await_turn(record)
        self._restore_up_to(record.body["group"])
        if path := record.body.get("held_at"):
            # It returned a part of the state, which its listeners may go on to change.
            self._run.unstored[record.key] = self._holder.at(path)
        outer = Scope(self._run, self._scope)
        outer.holders = self._outer_holders
        return outcomes.replay(outer, record)

    def _begin(self, key: str, name: str, earlier: Record | None, resumable: bool) -> _Step:
        run = self._run
        self._restore_up_to(None)
        self._baseline()
        with run.lock:
            record = run.begin(key, "step", name, resumable=resumable)
            if earlier and earlier in self._turns:
                record.ended = earlier.ended
                run.recorder.put(record)
        if not earlier:
            run.recorder.emit("step_started", {"step": record.name})
        scope = Scope(run, self._scope, record)
        run.save_ended_contact(scope)
        run.boundary("after-save", record)
        run.boundary("before-step", record)
        with self._holder.lock:
            self._holder.touch(scope)
            self._holder.steps.add(scope)
        run.control.enter(scope)
        return _Step(scope, record, Watch(scope, self._outer_holders))

    async def _perform(self, step: _Step, body: calls.Body, method: Callable[..., Any], earlier: Record | None) -> Any:
        threaded: list[asyncio.Future[Any]] = []

        async def call() -> Any:
            if asyncio.iscoroutinefunction(method):
                return await body()
            start = partial(asyncio.get_running_loop().run_in_executor, None, contextvars.copy_context().run, body)
            # Outside the step's scope, or its own thread would count as one that the step has handed work to.
            threaded.append(contextvars.Context().run(start))
            result = await asyncio.shield(threaded[0])
            return await result if inspect.iscoroutine(result) else result

        try:
            result = await drive_async(calls.inside(step.scope, call))
            self._run.boundary("after-step", step.record)
            step.result, step.outcome = result, outcomes.returned(self._run, step.record, result)
            self._run.control.leave(step.scope)
            await self._await_turn(earlier)
        except asyncio.CancelledError:
            step.outcome, step.cancelled = {"cancelled": True}, True
            if threaded and not threaded[0].done():
                # Its thread goes on, and may yet write to the state.
                self._run.control.waiter.lose_step(step.scope)
                threaded[0].add_done_callback(lambda work: self._end(step, work.exception()))
            else:
                self._end(step, None)
            raise
        except BaseException as error:
            self._end(step, error)
            raise
        self._end(step, None)
        return result

    def _end(self, step: _Step, error: BaseException | None) -> None:
        run, record = self._run, step.record
        with self._holder.lock:
            self._holder.touch(step.scope)
            self._holder.steps.discard(step.scope)
        step.outcome["writes"] = step.watch.writes()
        with run.lock:
            if error and not step.cancelled and not step.scope.aborted:
                record.body |= outcomes.raised(run, error)
                run.recorder.emit("step_failed", {"step": record.name})
            elif not step.scope.aborted:
                record.ended = record.ended or run.journal.tick()
                record.body |= {"cancelled": True} if step.cancelled else {}
            record.finished_at = time.time()
            run.recorder.put(record)
        self._unrecorded.append(step)
        if not self._holder.steps:
            clean = [step for step in self._unrecorded if step.settled]
            self._commit(self._unrecorded if clean == self._unrecorded else [s for s in clean if not s.cancelled])
        run.control.leave(step.scope)

    def _commit(self, group: list[_Step]) -> None:
        if not group or self._base is None:
            return
        now = self._holder.snapshot()
        patch = self._base.changes_to(now)
        if patch and group != self._unrecorded:
            # Some of these changes may be those of a step that will run again.
            return
        results = [step.result for step in group]
        same_links = self._base.has_the_shape_of(now, patch) and not any(map(links.is_changeable, map(type, results)))
        self._base = now
        self._unrecorded = [step for step in self._unrecorded if step not in group]
        run = self._run
        run.boundary("before-save", group[-1].record)
        left = {"patch": patch} if patch else {}
        places: list[links.Place | None] = [None] * len(group)
        if not same_links:
            linked, places = links.find(self._holder.values, results)
            left |= links.changes(self._links, patch, linked)
            self._links = linked
        with run.lock:
            tick = run.journal.tick()
            for step, place in zip(group, places, strict=True):
                shared: dict[str, Any] = {"group": tick, **(left if step is group[-1] else {})}
                if place:
                    shared["held_at"] = list(place)
                failure = {"error": step.record.body["error"]} if "error" in step.record.body else {}
                run.finish(step.record, step.outcome | shared | failure)
                if not failure and not step.cancelled:
                    run.recorder.emit("step_completed", {"step": step.record.name})
        run.control.exposed.difference_update(step.scope for step in group)

    def _restore_up_to(self, group: int | None) -> None:
        while self._patches and (group is None or self._patches[-1].body["group"] <= group):
            record = self._patches.pop()
            self._apply(record, [op for name in _CHANGES for op in record.body.get(name, ())])

    def _apply(self, record: Record, patch: patches.Patch) -> None:
        try:
            patches.apply(patch, self._holder.values)
        except UnstorableValue as refusal:
            outcomes.stop_for_value(self._scope, record, refusal)
        self._base = None

    async def _await_turn(self, record: Record | None) -> None:
        while self._turns and self._turns[-1] is not record:
            if not await drive_async(self._scope.wait_until(lambda: self._turns[-1:] in ([], [record]))):
                if (due := self._turns[-1]).finished:
                    self._drift(f"step {due.name!r} finished in an earlier attempt, but the Flow no longer reaches it")
                self._pass_turn(due)

    async def _await_cancellation(self, record: Record) -> None:
        await drive_async(self._scope.wait_until(lambda: False))
        self._drift(f"step {record.name!r} lost a race in an earlier attempt, but the Flow now waits for it")

    def _pass_turn(self, record: Record) -> None:
        if self._turns and self._turns[-1] is record:
            self._turns.pop()
        elif record in self._turns:
            self._turns.remove(record)
        self._scope.turns.pauses.note_progress()

    def _drift(self, what: str) -> None:
        self._scope.abort(review("ReplayDrift", f"{what}; undo the change and resume, or fork from before it"))
