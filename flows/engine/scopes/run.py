"""One attempt's run: its journal, its ledger, and the writing of a call's record."""

from __future__ import annotations

import threading
import time
from typing import Any

from typing_extensions import Unpack

from crewledger.flows.engine.journal.index import Journal
from crewledger.flows.engine.journal.recorder import Recorder
from crewledger.flows.engine.scopes.boundary import Boundary, Observer
from crewledger.flows.engine.scopes.control import TAKEN, Control, Halt
from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.engine.scopes.limits import Limits
from crewledger.flows.engine.scopes.open_work import OpenWork
from crewledger.flows.model import gateway_json
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import SKIPPED, Kind, Record, enclosing
from crewledger.flows.store.states import States
from crewledger.receipts import Ledger, StoreError
from crewledger.receipts.support.errors import Fenced

#: The runs in progress in this process.
live_runs: set[Run] = set()
#: In a forked child, those of its parent.
parents_runs: set[Run] = set()


class Run:
    #: The attempt sets this.
    states: States

    def __init__(
        self,
        recorder: Recorder,
        journal: Journal,
        ledger: Ledger,
        control: Control,
        memory: Any,
        observer: Observer | None = None,
    ) -> None:
        self.recorder = recorder
        self.job = recorder.job
        self.lock = recorder.lock
        self.journal = journal
        self.ledger = ledger
        self.control = control
        self.limits = Limits(self.job, journal, control, self.lock)
        self.work = OpenWork()
        self._observer = observer
        #: Whether the job's code has come to its end without being stopped.
        self.ran_to_end = False
        #: Tool names that the registry entry declares read-only.
        self.read_only_tools: frozenset[str] = frozenset()
        #: The crews in the registry, of which the job may start children.
        self.crew_ids: tuple[str, ...] = ()
        #: Keys whose records this attempt has written or replayed, and the outcomes among them with no stored form.
        self.seen: set[str] = set()
        self.unstored: dict[str, Any] = {}
        #: The keys of the calls that the code has come to, and the stems of the steps and tasks that it has.
        self.reached: set[str] = set()
        self.expected: set[str] = set()
        #: The keys of finished steps whose code now mentions other names than when they ran.
        self.edited_steps: set[str] = set()
        #: Whether this run only checks that the journal replays. It stops before any new call or contact.
        self.is_dry = False
        #: In a dry run: the crews, agents and Flows that were kicked off, by the keys of their records.
        self.kicked_off: dict[str, Any] = {}
        #: The attempt's `Memory`, whose package is built on this one.
        self.memory = memory
        self._earlier_failures = frozenset(journal.retries)
        #: Operation ids of this job's effects that raised, by name and identity.
        self.raised_effects: dict[tuple[str, object], str] = {}
        #: What each such effect raised, to tell whether that is what failed the job.
        self.effect_errors: dict[int, tuple[BaseException, str]] = {}
        #: Likewise for each wait that raised because its time had run out.
        self.expired_waits: dict[int, tuple[BaseException, Record]] = {}
        #: Provider keys, to be kept out of stored error text.
        self.secrets: set[str] = set()

    def check(self, scope: Frame) -> None:
        """Raise in `scope` if the run has been stopped, or should stop here."""
        control = self.control
        if control.halt is None and self.job.overdue():
            control.stop(TAKEN)
        if control.halt is None and control.draining and not control.exposed:
            control.stop(Halt("parked", "queued"))
        if control.halt is not None:
            control.abort(scope, control.halt)

    def boundary(self, point: str, record: Record | None = None, **details: Any) -> None:
        if self._observer:
            around = (self.journal.records.get(key) for key in enclosing(record.key if record else ""))
            self._observer(Boundary(point, self.job.id, tuple(filter(None, [record, *around]))[::-1], **details))

    def begin(self, key: str, kind: Kind, name: str, *, ref: str | None = None, **body: Unpack[RecordBody]) -> Record:
        """Write that a call has begun. An earlier try at it stays in the journal for the timeline."""
        with self.lock:
            if (earlier := self.journal.records.get(key)) and earlier.attempt:
                earlier.status = "superseded"
                self.recorder.put(earlier)
            record = Record(self.journal.tick(), key, kind, label(name), self.job.attempt, time.time())
            record.ref, record.body = ref, body
            if not body.get("resumable"):
                body.pop("resumable", None)
            if earlier and "accepted_as" in earlier.body:
                body["accepted_as"] = earlier.body["accepted_as"]
            if earlier and not earlier.attempt:
                record.began = earlier.began
            self.journal.add(record)
            self.work.latest_calls[threading.get_ident()] = record
            self.recorder.put(record)
            return record

    def finish(self, record: Record, outcome: RecordBody) -> None:
        with self.lock:
            record.status = "raised" if "error" in outcome else "returned"
            record.ended = record.ended or self.journal.tick()
            record.finished_at = record.finished_at or time.time()
            record.body |= outcome
            self.journal.note_outcome(record)
            self.recorder.put(record)
            self.seen.add(record.key)
            if record.kind in SKIPPED and not ("error" in outcome and record.key in self._earlier_failures):
                self.job.no_progress_attempts = 0

    def note(self, name: str, **body: Unpack[RecordBody]) -> None:
        """Keep something for the timeline that replay does not read."""
        with self.lock:
            tick = self.journal.tick()
            note = Record(tick, f"note#{tick}", "note", name, self.job.attempt, time.time(), "returned", body=body)
            self.recorder.put(note)

    def save(self, scope: Frame) -> None:
        """Sync what has been written. If that fails, the run stops."""
        try:
            self.recorder.save()
        except (Fenced, StoreError):
            self.control.abort(scope, TAKEN)

    def save_ended_contact(self, scope: Frame) -> None:
        """Sync the ends of calls that made contact. If a crash found one unfinished, the job would need review."""
        with self.control.changed:
            ended = {each for each in self.work.in_contact if each.record and each.record.finished}
            self.work.in_contact -= ended
        if ended and self.recorder.holds_records:
            self.save(scope)

    def scrub(self, text: str) -> str:
        for secret in list(self.secrets):
            text = text.replace(secret, "[redacted]")
        return text


def label(name: str) -> str:
    """A name that any database stores and any log line can carry."""
    return "".join(char if char.isprintable() else " " for char in gateway_json.text(name[:200]))


def gated_in_some_run(*names: str) -> bool:
    """Whether any job in this process needs approval for a tool, which is asked for calls outside every job."""
    return any(run.limits.policy.gates(*names) for run in [*live_runs, *parents_runs])
