"""An attempt's one way to the job store. What need not be on disk yet is held, and rides with the next sync."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from crewledger.flows import wire
from crewledger.flows.job import Event, JobState
from crewledger.flows.store.records import Record, count_replays, write_records
from crewledger.flows.store.states import States
from crewledger.receipts import StoreError
from crewledger.receipts.database import Transaction
from crewledger.receipts.errors import Fenced

# The first held write waits this long for company. Later ones wait longer, which merges more tokens into an event.
_FIRST_LINGER = 0.01
_LONGEST_LINGER = 0.05
_CHUNK_CHARACTERS = 64 * 1024


class Recorder:
    def __init__(
        self, states: States, job: JobState, on_saved: Callable[[], None], on_lost: Callable[[], None]
    ) -> None:
        self.job = job
        #: Guards `job`, the journal and all that is held here.
        self.lock = threading.RLock()
        #: Why nothing more can be written.
        self.lost: Fenced | StoreError | None = None
        self._states = states
        self._on_saved = on_saved
        self._on_lost = on_lost
        self._rows: dict[int, tuple[Any, ...]] = {}
        self._replayed: list[int] = []
        self._tokens_counted, self._tokens_saved = job.usage.total_tokens, 0
        self._events: list[Event] = []
        self._open_chunks: dict[str, dict[str, Any]] = {}
        self._saving = threading.Lock()
        self._lingering = False
        self._closed = threading.Event()

    @property
    def holds_records(self) -> bool:
        return bool(self._rows) or self._saving.locked()

    def put(self, record: Record) -> None:
        with self.lock:
            self._rows[record.began] = record.row(self.job.id)
            self._save_soon()

    def count_replay(self, record: Record, tokens_saved: int) -> None:
        with self.lock:
            self._replayed.append(record.began)
            self._tokens_saved += tokens_saved

    def emit(self, name: str, data: dict[str, Any]) -> None:
        with self.lock:
            self._events.append(Event(name, data))
            self._save_soon()

    def stream(self, call_id: str, text: str, fields: dict[str, Any]) -> None:
        """Add a model's text to the log, merged with the text of the same call that has no number yet."""
        text = wire.text(text)
        with self.lock:
            for start in range(0, len(text), _CHUNK_CHARACTERS):
                chunk = self._open_chunks.get(call_id)
                if chunk is None or len(chunk["content"]) >= _CHUNK_CHARACTERS:
                    chunk = self._open_chunks[call_id] = {"content": "", **fields, "call_id": call_id}
                    self.emit("chunk", chunk)
                chunk["content"] += text[start : start + _CHUNK_CHARACTERS]

    def save(self, step: str = "perform") -> None:
        """Sync everything so far. A failure is final: what was held is gone, so nothing after it may be written."""
        with self._saving:
            if self.lost:
                raise self.lost
            with self.lock:
                rows, replayed, events = list(self._rows.values()), self._replayed, self._events
                self._rows, self._replayed, self._events, self._open_chunks = {}, [], [], {}
                self.job.event_count += len(events)
                job = self.job.model_copy(update={"usage": self.job.usage.model_copy()})
                spent = job.usage.total_tokens - self._tokens_counted
                counts = {("tokens_spent", ""): spent, ("tokens_saved", ""): self._tokens_saved}
                self._tokens_counted, self._tokens_saved = job.usage.total_tokens, 0

            def write_journal(transaction: Transaction) -> None:
                write_records(transaction, rows)
                count_replays(transaction, job.id, replayed)

            try:
                self._states.save_attempt(job, step, events, write_journal, counts)
            except (Fenced, StoreError) as error:
                self.lose(error)
                raise
            if job.phase != "executing":
                self.lost = Fenced("the attempt has ended")
        if events:
            self._on_saved()

    def lose(self, error: Fenced | StoreError) -> None:
        self.lost = self.lost or error
        self._on_lost()

    def close(self) -> None:
        """Stop saving in the background; the attempt's last write is its own."""
        self._closed.set()

    def _save_soon(self) -> None:
        if not self._lingering and not self._closed.is_set():
            self._lingering = True
            threading.Thread(target=self._linger, name="crewledger-recorder", daemon=True).start()

    def _linger(self) -> None:
        linger = _FIRST_LINGER
        with suppress(Fenced, StoreError):
            while not self._closed.wait(linger):
                with self.lock:
                    if not (self._rows or self._events):
                        self._lingering = False
                        return
                self.save()
                linger = min(linger * 1.5, _LONGEST_LINGER)
