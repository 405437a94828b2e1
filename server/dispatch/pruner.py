"""Applies the retention period for as long as the server runs."""

from __future__ import annotations

import logging
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.backup import PARTIAL
from crewledger.flows.service.maintenance.retention import prune
from crewledger.receipts import StoreError

log = logging.getLogger("crewledger")

_SHORTEST_PAUSE = 1
_LONGEST_PAUSE = 600


@contextmanager
def pruning(jobs: Jobs, days: float, state_dir: Path) -> Iterator[None]:
    """With 0 days, everything is kept."""
    # A server that was killed while it made a backup left a partial copy, which pruning and erasing would miss.
    for leftover in state_dir.glob(f"{PARTIAL}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    stop = threading.Event()

    def keep_pruning() -> None:
        while days and not stop.is_set():
            try:
                if pruned := prune(jobs, days, stop.is_set):
                    log.info("pruned %d jobs that ended more than %g days ago", pruned, days)
            except StoreError as error:
                log.error("%s", error)
            stop.wait(min(max(days * 86_400 / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    thread = threading.Thread(target=keep_pruning, name="crewledger-pruner")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
