"""The stored state of a job whose attempt has listed a wait.

From then on two parties write it: the attempt, and whoever answers. So the attempt no longer overwrites the state. It
changes it in a transaction, and leaves the waits, the phase and the clock as it finds them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from crewledger.flows.engine.journal.recorder import Recorder
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.waits import Wait, keys_of
from crewledger.flows.store import waits
from crewledger.flows.store.counters import Counts, count_change
from crewledger.flows.store.states import States, Transition
from crewledger.receipts.db.database import Transaction
from crewledger.receipts.support.errors import Fenced

_CHANGED_BY_WAITS = ("phase", "waiting_for", "held", "held_for_step", "deadline", "seconds_left")


class SharedJob:
    def __init__(self, states: States, recorder: Recorder) -> None:
        #: The request ids that this attempt has listed and still waits for. An answer takes its id off the stored list.
        self.listed: set[str] = set()
        self._states, self._recorder, self._job = states, recorder, recorder.job
        self._last_listing: tuple[set[str], Collection[str]] = (set(), ())
        self._latest = self._job
        recorder.write = self._save_attempt

    def read(self) -> JobState:
        return self._adopt(self._states.get(self._job.action_id))

    def list_waits(
        self,
        entries: list[Wait],
        answered: Collection[str] = (),
        held: str | None = None,
        *,
        for_step: bool = False,
    ) -> JobState:
        """Store these as the job's waits. With a reason in `held` the job waits for them, and otherwise it executes."""
        wanted = keys_of(entries)
        if not held and self._latest.phase == "executing" and (wanted, answered) == self._last_listing:
            return self._latest
        if wanted - self.listed:
            # A question's record must be there for whoever answers it.
            self._recorder.save()

        def relist(job: JobState, transaction: Transaction) -> Sequence[Event] | None:
            before = (job.phase, job.waiting_for)
            events = [job.answered_event(wait) for wait in job.waiting_for if wait.key in answered]
            just_answered = self.listed - keys_of(job.waiting_for)
            job.waiting_for = [wait for wait in entries if wait.key not in just_answered]
            if held and job.waiting_for == entries:
                job.hold(held, for_step=for_step)
                events.append(job.waiting_event())
            elif job.phase != "executing":
                waits.wake(job, transaction)
            return events if before != (job.phase, job.waiting_for) else None

        stored = self._adopt(self._change("wait", relist))
        self.listed, self._last_listing = wanted | (self.listed & set(answered)), (wanted, answered)
        if held:
            self._job.no_progress_attempts = 0
        self._recorder.on_saved()
        return stored

    def _save_attempt(
        self, own: JobState, step: str, events: Sequence[Event], also: Callable[[Transaction], None], counts: Counts
    ) -> None:
        def merge(job: JobState, transaction: Transaction) -> Sequence[Event]:
            announced = job.phase in WAITING and job.waiting_for == own.waiting_for
            answered = (self.listed & keys_of(own.waiting_for)) - keys_of(job.waiting_for)
            kept = ("event_count", *(_CHANGED_BY_WAITS if own.phase == "executing" else ()))
            # The attempt has made its own change of phase through `move` already.
            vars(job).update({name: value for name, value in own if name not in kept})
            also(transaction)
            count_change(transaction, job, step, (), counts)
            if own.phase not in WAITING or not (announced or answered):
                return events
            rest = [event for event in events if event.name != own.phase]
            # An answer came while the job was leaving memory.
            return [*rest, *waits.stop_waiting(job, transaction)] if answered else rest

        self._change(step, merge)

    def _change(self, step: str, transition: Transition) -> JobState:
        return self._states.change(
            self._job.action_id, step, lambda job, transaction: transition(self._require_own_fence(job), transaction)
        )

    def _adopt(self, stored: JobState) -> JobState:
        self._latest = self._require_own_fence(stored)
        with self._recorder.lock:
            self._job.deadline, self._job.seconds_left = stored.deadline, stored.seconds_left
        return stored

    def _require_own_fence(self, stored: JobState) -> JobState:
        if stored.fence != self._job.fence:
            raise Fenced(f"job {stored.id} has been stopped or taken over")
        return stored
