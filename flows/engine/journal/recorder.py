"""All of an attempt's writes to the job store. Those that can wait are batched into the next sync."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.job import Event, JobState
from crewledger.flows.model.phases import WORKING
from crewledger.flows.store.counters import Counts
from crewledger.flows.store.records import SKIPPED, Record, count_replays, write_records
from crewledger.flows.store.states import States
from crewledger.receipts import StoreError
from crewledger.receipts.db.database import Transaction
from crewledger.receipts.support.errors import Fenced

# Buffered writes are saved once the job has written nothing for this long. A stream's writes wait no longer than
# this, which grows to merge more tokens.
_FIRST_LINGER = 0.01
_LONGEST_LINGER = 0.05
# What a crash could only make the job do again, such as a step without contact, is saved at least this often.
_LONGEST_UNSAVED = 0.1
# What only a viewer would miss waits as long as several syncs now take, to spare a store that is busy.
_SYNCS_TO_WAIT = 5
# Someone is waiting for a call's first token.
_FIRST_TOKEN_LINGER = 0.001
_CHUNK_CHARACTERS = 64 * 1024

Write = Callable[[JobState, str, Sequence[Event], Callable[[Transaction], None], Counts], None]


class Recorder:
    #: How long this process's syncs have lately taken, waiting included.
    _sync_seconds = 0.0

    def __init__(
        self, states: States, job: JobState, on_saved: Callable[[], None], on_lost: Callable[[], None]
    ) -> None:
        self.job = job
        #: Guards `job`, the journal and all that is held here.
        self.lock = threading.RLock()
        #: Why nothing more can be written.
        self.lost: Fenced | StoreError | None = None
        self.database = states.database
        self.write: Write = states.save_attempt
        self.on_saved = on_saved
        #: Grows with each record that is written or replayed.
        self.progress = 0
        self._on_lost = on_lost
        #: Told of each change to a record, with the lock held.
        self.on_record: Callable[[Record], None] | None = None
        self._records: dict[int, Record] = {}
        self._replayed: list[int] = []
        self._tokens_counted, self._tokens_saved = job.own_tokens, 0
        self._events: list[Event] = []
        self._open_chunks: dict[str, dict[str, Any]] = {}
        self._saving = threading.Lock()
        self._streamed_calls: set[str] = set()
        self._linger = _FIRST_LINGER
        #: What is held is saved once the job has been quiet for `_quiet` seconds, and at `_deadline` in any case.
        self._quiet = self._deadline = inf
        #: When that is, and when the thread that saves will next look, if there is one.
        self._due = inf
        self._next_look: float | None = None
        self._hurry = threading.Condition(self.lock)
        self._asked = self._closed = False

    @property
    def holds_records(self) -> bool:
        return bool(self._records) or self._saving.locked()

    def put(self, record: Record, *, is_progress: bool = True) -> None:
        """Progress makes a held job count as executing again."""
        with self.lock:
            self._records[record.began] = record
            if self.on_record:
                self.on_record(record)
            self.progress += is_progress
            if not record.repeatable or "contact" in record.body:
                self._save_within(self._linger)
            else:
                self._save_when_quiet(is_work=record.finished and record.kind in SKIPPED)

    def count_replay(self, record: Record, tokens_saved: int) -> None:
        with self.lock:
            self._replayed.append(record.began)
            self.progress += 1
            self._tokens_saved += tokens_saved

    def emit(self, name: str, data: dict[str, Any]) -> None:
        with self.lock:
            self._events.append(Event(name, data))
            self._save_when_quiet(is_work=False)

    def stream(self, call_id: str, text: str, fields: dict[str, Any]) -> None:
        """Add a model's text to the log, merged with the same call's text that is not yet saved."""
        text = gateway_json.text(text)
        with self.lock:
            for start in range(0, len(text), _CHUNK_CHARACTERS):
                chunk = self._open_chunks.get(call_id)
                if chunk is None or len(chunk["content"]) >= _CHUNK_CHARACTERS:
                    chunk = self._open_chunks[call_id] = {"content": "", **fields, "call_id": call_id}
                    self.emit("chunk", chunk)
                    self._save_within(self._linger)
                chunk["content"] += text[start : start + _CHUNK_CHARACTERS]
            if self.job.stream and call_id not in self._streamed_calls:
                self._streamed_calls.add(call_id)
                self._linger = _FIRST_LINGER
                self._save_within(_FIRST_TOKEN_LINGER)

    def save(self, step: str = "perform", state: JobState | None = None) -> None:
        """Sync everything so far. A failure is final: what was held is gone, so nothing after it may be written."""
        with self._saving:
            if self.lost:
                raise self.lost
            with self.lock:
                rows = [record.row(self.job.id) for record in self._records.values()]
                replayed, events = self._replayed, self._events
                self._linger = min(self._linger * 1.5, _LONGEST_LINGER) if self._open_chunks else _FIRST_LINGER
                self._records, self._replayed, self._events, self._open_chunks = {}, [], [], {}
                self._quiet = self._deadline = self._due = inf
                self.job = state or self.job
                self.job.event_count += len(events)
                job = self.job.model_copy(update={"usage": self.job.usage.model_copy()})
                spent = job.own_tokens - self._tokens_counted
                counts = {("tokens_spent", ""): spent, ("tokens_saved", ""): self._tokens_saved}
                self._tokens_counted, self._tokens_saved = job.own_tokens, 0

            def write_journal(transaction: Transaction) -> None:
                write_records(transaction, rows)
                count_replays(transaction, job.id, replayed)

            began = time.monotonic()
            try:
                self.write(job, step, events, write_journal, counts)
            except (Fenced, StoreError) as error:
                self.lose(error)
                raise
            Recorder._sync_seconds += (time.monotonic() - began - Recorder._sync_seconds) / 8
            if job.phase not in WORKING:
                self.lost = Fenced("the attempt has ended")
        if events:
            self.on_saved()

    def lose(self, error: Fenced | StoreError) -> None:
        self.lost = self.lost or error
        self._on_lost()

    def close(self) -> None:
        """Stop saving in the background; the attempt's last write is its own."""
        with self.lock:
            self._closed = True
            self._hurry.notify()

    def _save_when_quiet(self, *, is_work: bool) -> None:
        quiet = _FIRST_LINGER if is_work else max(_FIRST_LINGER, self._sync_seconds * _SYNCS_TO_WAIT)
        self._quiet = min(self._quiet, quiet)
        self._save_within(self._linger if self.job.stream else _LONGEST_UNSAVED)

    def _save_within(self, seconds: float) -> None:
        now = time.monotonic()
        self._deadline = min(self._deadline, now + seconds)
        self._due, self._asked = min(self._deadline, now + self._quiet), True
        if self._closed:
            return
        if self._next_look is None:
            self._next_look = self._due
            saver = threading.Thread(target=self._save_when_due, name="crewledger-recorder", daemon=True)
            contextvars.Context().run(saver.start)
        elif self._due < self._next_look:
            self._hurry.notify()

    def _save_when_due(self) -> None:
        with suppress(Fenced, StoreError):
            while self._wait_until_due():
                self.save()

    def _wait_until_due(self) -> bool:
        """False once the recorder is closed, or has been given nothing since its last look."""
        with self.lock:
            while not self._closed and (self._asked or self._due < inf):
                if self._due <= (now := time.monotonic()):
                    return True
                self._asked = False
                self._next_look = now + self._linger if self._due == inf else self._due
                self._hurry.wait(self._next_look - now)
            self._next_look = None
            return False
