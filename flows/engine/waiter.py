"""An attempt's calls that wait: for a person, a timer, a signal or other jobs.

Such a call blocks where it is, and one thread for the attempt decides what becomes of the job. While other work goes
on, the job stays `executing` and lists the wait, which can be answered. Once nothing else moves, the job leaves memory
if replay can bring it back. Otherwise it is held: it is stored as waiting and gives up its slot, but keeps its owner.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from math import inf
from typing import Any

from crewledger.flows.engine.journal.shared_job import SharedJob
from crewledger.flows.engine.recovery import holding
from crewledger.flows.engine.recovery.blocked_calls import BlockedCall, Outcome, has_timer, reason_beside
from crewledger.flows.engine.scopes.control import TAKEN, Control, Halt
from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.scopes.throttle import Throttle
from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.waits import Wait, distinct, keys_of, phase_of
from crewledger.flows.store.records import PLAIN_CODE, finish_waiting_record
from crewledger.flows.store.state_json import DamagedState
from crewledger.flows.store.stores import Stores
from crewledger.flows.store.waits import SOURCES, read_settled
from crewledger.receipts import StoreError
from crewledger.receipts.db.database import Transaction
from crewledger.receipts.support.errors import Fenced
from crewledger.receipts.support.procedure import Procedure, blocking

log = logging.getLogger("crewledger")

#: How long calls that were made side by side get to arrive, so that all of them are listed at once.
GATHER_SECONDS = 0.15
#: How long a step beside the wait may run without making a call, before the job counts as waiting. It may be a timer.
IDLE_SECONDS = 5.0
#: The least and the most time between reads of the store. It grows while nothing moves, and `nudge` ends it.
_LOOK_SECONDS = (0.03, 0.5)

#: True in the steps of an `or_` race, and in all that they set off.
in_race: contextvars.ContextVar[bool] = contextvars.ContextVar("crewledger_in_race", default=False)


class Waiter:
    """`on_held` and `on_throttled` give up the job's slot. One that is asked for comes as a call of `grant_slot`."""

    def __init__(
        self,
        stores: Stores,
        control: Control,
        on_held: Callable[[], None],
        on_throttled: Callable[[], None],
        ask_for_slot: Callable[[], None] | None,
    ) -> None:
        #: When the job was held, on the monotonic clock. None while it is not.
        self.held_since: float | None = None
        self.was_held = False
        #: False where the process is about to end, or is to keep no job in memory.
        self.may_hold = True
        #: Such a job may be held all the same, since a process that is about to end first runs its children.
        self.waits_for_children = False
        #: Set to hold the job at every wait, although it could leave memory.
        self.reason_to_stay: str | None = None
        self._stores, self._control = stores, control
        self._on_held, self._ask_for_slot = on_held, ask_for_slot or self.grant_slot
        self.throttle = Throttle(self._at_work, on_throttled, self._ask_for_slot)
        self._has_slot, self._must_leave = True, False
        self._shared: SharedJob | None = None
        self._nudged = threading.Event()
        self._thread: threading.Thread | None = None
        self._waits: list[BlockedCall] = []
        self._lost_steps: set[Frame] = set()
        self._activity: object = None
        self._last_moved = 0.0
        control.on_stop = self.nudge

    def wait(self, scope: Scope, entry: Wait, decided: Callable[[], bool] | None = None) -> Procedure[None]:
        """Return once the wait is settled. If the job leaves memory instead, its stop is raised."""
        if scope.run.job.phase == "compensating":
            raise Conflict(f"an undo cannot wait ({entry.kind}), since the job's other undos would wait with it")
        control = self._control
        is_async = (yield from blocking(threading.get_ident)) != threading.get_ident()
        loop = asyncio._get_running_loop()
        wait = BlockedCall(
            scope, entry, decided, in_race.get(), bool(loop) and not is_async, loop if is_async else None
        )
        wait.over.set_running_or_notify_cancel()
        with control.changed:
            if control.halt is None:
                self._waits.append(wait)
                self._start(scope.run)
            else:
                wait.over.set_result("stopped")
        try:
            outcome = yield (lambda: _result_of(wait.over)) if is_async else wait.over.result
        finally:
            with control.changed:
                self._waits = [other for other in self._waits if other is not wait]
            self.nudge()
        if outcome == "lost":
            raise asyncio.CancelledError
        if outcome == "stopped":
            scope.abort(_parked([entry]))

    def take_ready(self, own: JobState, entry: Wait) -> Any:
        """The result of a wait that need not begin, as when its signal has come already. None if it must."""
        result = None

        def take(job: JobState, transaction: Transaction) -> None:
            nonlocal result
            if job.fence != own.fence:
                raise Fenced(f"job {job.id} has been stopped or taken over")
            if (result := SOURCES[entry.kind](transaction, job, entry)) is not None:
                finish_waiting_record(transaction, job.id, entry.key, result)

        if entry.kind in SOURCES:
            self._stores.states.change(own.action_id, "wait", take)
        return result

    def result_of(self, job_id: str, key: str) -> Any:
        """The result of a wait that has been settled."""
        if not (settled := read_settled(self._stores.database, job_id, key)):
            raise StoreError(f"the result of the wait {key} is not stored")
        return settled.result

    def lose_step(self, scope: Frame) -> None:
        """The Flow has stopped waiting for this step, whose thread runs on. Its questions need no answer."""
        with self._control.changed:
            self._lost_steps.add(scope)
        self.nudge()

    def nudge(self) -> None:
        """Look at the store now."""
        self._nudged.set()

    def grant_slot(self) -> None:
        self._has_slot = True
        self.throttle.grant()
        self.nudge()

    def release(self) -> None:
        """Make a held job leave memory. It goes on waiting, and is recovered as after a crash."""
        self._must_leave = True
        self.nudge()

    def close(self) -> None:
        """The run has been stopped. Nothing is written from here after this returns."""
        if thread := self._thread:
            thread.join()

    def _at_work(self) -> set[Frame]:
        with self._control.changed:
            blocked = (wait for wait in self._waits if not wait.over.done())
            return self._control.in_flight - {outer for wait in blocked for outer in wait.scope.lineage()}

    def _start(self, run: Run) -> None:
        self.nudge()
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, args=(run,), name="crewledger-waiter", daemon=True)
            contextvars.Context().run(self._thread.start)

    def _watch(self, run: Run) -> None:
        control = self._control
        try:
            while control.halt is None:
                self._nudged.clear()
                try:
                    self._look(run)
                except StoreError as error:
                    # A held job outlasts a restart of the database, unless its process is ending.
                    if control.draining or isinstance(error, DamagedState):
                        control.stop(TAKEN)
                with control.changed:
                    if not (self._waits or self.held_since or (self._shared and self._shared.listed)):
                        self._thread = None
                        return
                still = time.monotonic() - self._last_moved
                self._nudged.wait(min(max(_LOOK_SECONDS[0], still / 10), _LOOK_SECONDS[1]))
        except (Fenced, UnknownId):
            control.stop(TAKEN)
        except Exception:
            log.exception("job %r met a fault in crewledger", run.job.action_id)
            control.stop(TAKEN)
        with control.changed:
            for wait in self._waits:
                if not wait.over.done():
                    wait.over.set_result("stopped")

    def _look(self, run: Run) -> None:
        control = self._control
        with control.changed:
            for wait in self._waits:
                if not (wait.decided or wait.over.done() or self._lost_steps.isdisjoint(wait.scope.lineage())):
                    wait.over.set_result("lost")
            blocked = [wait for wait in self._waits if not wait.over.done()]
            others = self._at_work()
            activity = (run.recorder.progress, frozenset(control.in_flight), blocked)
            moved = activity != self._activity or blocked != self._waits or self.throttle.has_calls
        if moved:
            self._activity, self._last_moved = activity, time.monotonic()
        stored = self._read(run)
        delisted = self._shared.listed - keys_of(stored.waiting_for) if self._shared and stored else set()
        settled = [wait for wait in blocked if (wait.decided() if wait.decided else wait.entry.key in delisted)]
        entries = _entries([wait for wait in blocked if wait not in settled])
        held = self.held_since and stored and stored.phase != "executing"
        # A wait that is due already is listed, and the next look settles it in place.
        due = any(entry.due_at is not None and entry.due_at <= time.time() for entry in entries)
        if run.job.overdue():
            control.stop(TAKEN)
        elif held and stored and stored.held_for_step and control.draining:
            # Leave the stored job as it is. Recovery will find its owner dead, and start the running step again.
            control.stop(TAKEN)
        elif held and blocked and (self._must_leave or control.draining):
            control.stop(_parked(_entries(blocked)))
        elif held and stored and stored.phase in WAITING and not (moved or settled):
            return
        elif self.held_since or settled:
            self._go_on(run, entries, settled)
        elif entries and not due and time.monotonic() - self._last_moved >= self._quiet_seconds(blocked, others):
            self._hold_or_leave_memory(run, entries, blocked, others)
        elif self._shared or due or (entries and others):
            self._share(run).list_waits(entries)

    def _quiet_seconds(self, blocked: list[BlockedCall], others: set[Frame]) -> float:
        """How long nothing must have moved for the job to count as waiting."""
        # With its event loop blocked, the other work may be unable to end.
        if not others or any(wait.blocks_loop for wait in blocked):
            return GATHER_SECONDS
        return IDLE_SECONDS if self.may_hold and all(scope.kind in PLAIN_CODE for scope in others) else inf

    def _read(self, run: Run) -> JobState | None:
        """The stored job, after settling its due waits. None until a wait is listed: nobody else changes it."""
        if self._shared is None:
            return None
        stored = self._shared.read()
        if stored.due_waits():
            self._stores.settle_due_waits(stored)
            return self._shared.read()
        return stored

    def _go_on(self, run: Run, entries: list[Wait], settled: list[BlockedCall]) -> None:
        answered = {wait.entry.key for wait in settled}
        if self._shared and self._shared.list_waits(entries, answered).phase != "executing":
            return  # Its crew is paused.
        if self.held_since:
            self.held_since, self._must_leave = None, False
            self._ask_for_slot()
        if self._has_slot or self._control.draining:
            for wait in settled:
                wait.over.set_result("settled")

    def _hold_or_leave_memory(
        self, run: Run, entries: list[Wait], blocked: list[BlockedCall], others: set[Frame]
    ) -> None:
        unreplayable = holding.reason_to_stay(run)
        reason = unreplayable or reason_beside(blocked, others) or self.reason_to_stay
        self.waits_for_children = all(entry.kind == "jobs" for entry in entries)
        if reason is None or self._control.draining or not (self.may_hold or self.waits_for_children):
            self._control.stop(_parked(entries))
            return
        self.was_held = True
        for_step = not unreplayable and (bool(others) or any(map(has_timer, blocked)))
        stored = self._share(run).list_waits(entries, held=reason, for_step=for_step)
        if stored.phase in WAITING:
            self.held_since, self._has_slot = time.monotonic(), False
            self._on_held()

    def _share(self, run: Run) -> SharedJob:
        self._shared = self._shared or SharedJob(self._stores.states, run.recorder)
        return self._shared


def _entries(blocked: list[BlockedCall]) -> list[Wait]:
    return distinct(wait.entry for wait in blocked)


def _parked(entries: list[Wait]) -> Halt:
    return Halt("parked", phase_of(entries), waiting_for=entries)


async def _result_of(future: Future[Outcome]) -> Outcome:
    return await asyncio.wrap_future(future)
