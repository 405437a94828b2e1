"""Calls that ran side by side replay in any order, but what they wrote must go back in the order it was written."""

from __future__ import annotations

import threading
import time
from collections import deque
from itertools import count

from crewledger.flows.replay.journal import Journal
from crewledger.flows.store.records import SKIPPED, Kind, Record, enclosing


class WriteOrder:
    def __init__(self, journal: Journal, seen: set[str]) -> None:
        self._journal, self._seen = journal, seen
        writers = [record for record in journal.records.values() if record.body.get("writes")]
        #: Numbers each look at what a call has written. Calls get their records in another order than that.
        self.stamps = count(1 + max(map(_stamp, writers), default=0))
        self._due = deque(sorted(filter(self._is_put_back, writers), key=_stamp))
        self._awaited_since: float | None = None
        self._lock = threading.Lock()

    def holds_back(self, kind: Kind, record: Record | None, patience: float) -> bool:
        """Whether a call must wait: a new write would be undone by an old one that is put back after it."""
        replays = record is not None and self._journal.replays(record)
        may_write = record.body.get("writes") if record and replays else kind in ("read", "effect", "callback")
        if not self._due or not may_write or kind == "step":
            return False
        with self._lock:
            while self._due:
                first, now = self._due[0], time.monotonic()
                if first.key not in self._seen:
                    if record and record.key in (first.key, *enclosing(first.key)):
                        return False
                    if record and replays and _stamp(record) <= _stamp(first):
                        return False
                    self._awaited_since = self._awaited_since or now
                    if now - self._awaited_since < patience:
                        return True
                self._due.popleft()
                self._awaited_since = None
        return False

    def _is_put_back(self, record: Record) -> bool:
        around = filter(None, map(self._journal.records.get, enclosing(record.key)))
        return record.key not in self._journal.retries and not any(
            outer.kind in SKIPPED and (self._journal.replays(outer) or outer.body.get("happened")) for outer in around
        )


def _stamp(record: Record) -> int:
    return int(max(part["stamp"] for parts in record.body["writes"] for part in parts))
