"""The steps of one Flow. All of this runs on that Flow's event loop.

Replay hands results back in the order in which they first came, because that order picks the winner of an `or_` and
the Flow's last result. A step that has yet to finish starts once all the finished ones have been replayed.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from crewledger.flows.engine.calls import call_sites, outcomes, recorded
from crewledger.flows.engine.memory import format1, opening, skipping
from crewledger.flows.engine.memory.watch import Code, Watch
from crewledger.flows.engine.scopes import drift
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.scope import POLL, Scope
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record
from crewledger.receipts import UnstorableValue
from crewledger.receipts.support.procedure import Procedure, drive_async


@dataclass(eq=False)
class _Step:
    scope: Scope
    record: Record
    watch: Watch
    #: Whether the Flow goes on after its error, as it does in a race.
    may_fail: bool
    outcome: RecordBody = field(default_factory=lambda: RecordBody())
    result: Any = None
    #: The thread's work, if it is a plain function.
    threaded: asyncio.Future[Any] | None = None


class Steps:
    def __init__(self, scope: Scope, record: Record) -> None:
        self._scope, self._record, self._flow, self._run = scope, record, scope.subject, scope.run
        earlier = [step for step in self._run.journal.children[scope.key].values() if step.kind == "step"]
        earlier.sort(key=lambda step: step.ended or 0, reverse=True)
        #: Steps that ended in an earlier attempt and have not been handed back yet; the next is last.
        self._turns = [step for step in earlier if step.ended and not step.body.get("cancelled")]
        #: Steps that lost a race. Nothing asks for their results, but their writes are put back.
        self._losers = [step for step in earlier if step.finished and step.body.get("cancelled") and step.format > 1]
        self._format_1 = [step for step in earlier if step.finished and step.body.keys() & set(format1.STEP_PARTS)]
        self._run.expected.update(f"{scope.key}/step:{recorded.slug(name)}" for name in self._flow._definition.methods)
        self._opened = False
        self._running: set[_Step] = set()
        #: Steps that failed or were cut off. They count as finished only if the Flow goes on to return.
        self._unsettled: list[_Step] = []

    async def take(
        self,
        name: str,
        function: Callable[..., Any],
        method: Callable[..., Any],
        deliver: Callable[[Callable[..., Awaitable[Any]]], Awaitable[Any]],
        *,
        resumable: bool,
        save_at_once: bool,
        may_fail: bool,
    ) -> Any:
        """Run or replay a step.

        `method` is the user's `function`, perhaps in a wrapper of CrewAI's. `deliver` is CrewAI's own handling of a
        step, given the method to call.
        """
        taken: list[Record] = []

        async def step(*args: Any, **kwargs: Any) -> Any:
            self._open()
            key, record = await drive_async(self._scope.locate("step", recorded.slug(name), name))
            taken.extend(filter(None, [record]))
            code = Code(function, {"flow": self._flow}, {**dict(enumerate(args)), **kwargs})
            body = partial(method, *args, **kwargs)
            if record and record.finished:
                return await self._replay(record, code, body)
            if record not in self._turns:
                await self._await_turn(None)
            await self._restore_up_to(None)
            result = await self._perform(self._begin(key, name, record, code, resumable, may_fail), body, record)
            if save_at_once:
                self._run.save(self._scope)
            return result

        try:
            return await deliver(step)
        except Exception:
            # An error ends the Flow and cancels its other steps; a stop lets them reach their records first.
            while self._run.control.halt and self._running:
                await asyncio.sleep(POLL)
            raise
        finally:
            for record in taken:
                self._pass_turn(record)

    async def run(self, kickoff: Callable[[], Awaitable[Any]]) -> Any:
        try:
            result = await kickoff()
            if not self._scope.aborted:
                await self._restore_up_to(None)
                # The Flow has returned, so any error among its steps was one that it meant to ignore.
                for step in self._unsettled:
                    self._commit(step)
            return result
        finally:
            for step in self._unsettled:
                step.watch.close()

    def _open(self) -> None:
        if self._opened:
            return
        self._opened = True
        if "opening" in self._record.body:
            with self._restoring(self._record):
                opening.restore(self._flow.state, self._record.body["opening"])
        else:
            with self._run.lock:
                self._record.body["opening"] = opening.encode(self._flow.state)
                self._run.recorder.put(self._record)

    async def _replay(self, record: Record, code: Code, body: partial[Any]) -> Any:
        if record.body.get("cancelled"):
            await drive_async(self._scope.wait_until(lambda: False))
            what = f"step {record.name!r} lost a race in an earlier attempt, but the Flow now waits for it"
            self._scope.abort(
                needs_review("ReplayDrift", f"{what}; undo the change and resume, or fork from before it")
            )
        if record.body.get("names") not in (None, call_sites.names_digest(code.function)):
            self._run.edited_steps.add(record.key)
        await self._await_turn(record)
        await self._restore_up_to(record.body.get("group") or record.ended)
        if path := record.body.get("held_at"):
            # It returned a part of the state, which its listeners may go on to change.
            self._run.unstored[record.key] = format1.at(self._flow, path)

        def again(watch: Watch) -> Procedure[Any]:
            return _execute(_Step(watch.scope, record, watch, may_fail=False), body)

        return await drive_async(recorded.skip(self._scope, record, code, again))

    def _begin(self, key: str, name: str, earlier: Record | None, code: Code, resumable: bool, may_fail: bool) -> _Step:
        run = self._run
        with run.lock:
            record = run.begin(key, "step", name, resumable=resumable, names=call_sites.names_digest(code.function))
            if earlier and earlier in self._turns:
                record.ended = earlier.ended
                run.recorder.put(record)
        if not earlier:
            run.recorder.emit("step_started", {"step": record.name})
        scope = Scope(run, self._scope, record)
        run.save_ended_contact(scope)
        run.boundary("after-save", record)
        run.boundary("before-step", record)
        self._running.add(step := _Step(scope, record, Watch(scope, code), may_fail))
        run.control.enter(scope)
        return step

    async def _perform(self, step: _Step, body: partial[Any], earlier: Record | None) -> Any:
        try:
            step.result = await drive_async(_execute(step, body))
            self._run.boundary("after-step", step.record)
            step.outcome = outcomes.returned(self._run, step.record, step.result)
            self._run.control.leave(step.scope)
            await self._await_turn(earlier)
        except asyncio.CancelledError:
            step.outcome = {"cancelled": True}
            if step.threaded and not step.threaded.done():
                # Its thread goes on, and may yet write to the state.
                self._run.control.waiter.lose_step(step.scope)
                step.threaded.add_done_callback(lambda work: self._end(step, work.exception() and None))
            else:
                self._end(step, None)
            raise
        except BaseException as error:
            self._end(step, error)
            raise
        self._end(step, None)
        return step.result

    def _end(self, step: _Step, error: BaseException | None) -> None:
        run, record = self._run, step.record
        self._running.discard(step)
        with run.lock:
            if error and not step.scope.aborted:
                step.outcome = outcomes.raised(run, error)
                record.body |= step.outcome
                run.recorder.emit("step_failed", {"step": record.name})
            record.finished_at = time.time()
            run.recorder.put(record)
        # A step that is cancelled because another has failed must run again when the job is resumed.
        is_cut_off = "cancelled" in step.outcome and (self._unsettled or run.control.halt)
        if step.scope.aborted or is_cut_off or (error and not step.may_fail):
            self._unsettled.append(step)
        else:
            self._commit(step)
        run.control.leave(step.scope)

    def _commit(self, step: _Step) -> None:
        run = self._run
        if step.scope.aborted:
            return
        run.boundary("before-save", step.record)
        with run.memory.lock:
            writes = recorded.writes_of(step.watch, step.result)
            with run.lock:
                run.finish(step.record, step.outcome | {"writes": writes})
                if "error" not in step.outcome and "cancelled" not in step.outcome:
                    run.recorder.emit("step_completed", {"step": step.record.name})
        run.control.exposed.discard(step.scope)

    async def _restore_up_to(self, tick: int | None) -> None:
        """Put back the writes of race losers, and of steps of format 1, that had ended by this tick."""
        while self._format_1 and (tick is None or self._format_1[-1].body["group"] <= tick):
            with self._restoring(record := self._format_1.pop()):
                parts: list[Any] = [record.body.get(name, ()) for name in format1.STEP_PARTS]
                format1.apply([op for part in parts for op in part], self._flow)
        while self._losers and (tick is None or (self._losers[-1].ended or 0) <= tick):
            record = self._losers.pop()
            code = Code(None, {"flow": self._flow})
            await drive_async(skipping.restore(self._scope, record, code, record.body.get("writes"), None))

    @contextmanager
    def _restoring(self, record: Record) -> Iterator[None]:
        try:
            yield
        except UnstorableValue as refusal:
            outcomes.stop_for_value(self._scope, record, refusal)

    async def _await_turn(self, record: Record | None) -> None:
        while self._turns and self._turns[-1] is not record:
            if not await drive_async(self._scope.wait_until(lambda: self._turns[-1:] in ([], [record]))):
                if (due := self._turns[-1]).finished and not drift.is_accepted(self._run, due):
                    what = f"step {due.name!r} finished in an earlier attempt, but the Flow no longer reaches it"
                    self._scope.abort(needs_review("ReplayDrift", f"{what}; {drift.ADVICE}"))
                self._pass_turn(due)

    def _pass_turn(self, record: Record) -> None:
        if self._turns and self._turns[-1] is record:
            self._turns.pop()
        elif record in self._turns:
            self._turns.remove(record)
        self._scope.turns.pauses.note_progress()


def _execute(step: _Step, body: partial[Any]) -> Procedure[Any]:
    """Run a step's body. A sync function gets a thread, as it does in CrewAI."""
    watch = step.watch

    def on_thread() -> Any:
        watch.enter()
        return body()

    async def call() -> Any:
        if asyncio.iscoroutinefunction(body.func):
            watch.enter()
            return await body()
        start = partial(asyncio.get_running_loop().run_in_executor, None, contextvars.copy_context().run, on_thread)
        # Outside the step's scope, or its own thread would count as one that the step has handed work to.
        step.threaded = contextvars.Context().run(start)
        result = await asyncio.shield(step.threaded)
        return await result if inspect.iscoroutine(result) else result

    watch.stop_at_gaps()
    return (yield from recorded.inside(step.scope, call, body))
