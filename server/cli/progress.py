"""Live progress on a terminal: a line for each finished call, and a spinner for the one in flight."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from crewledger.flows.engine.scopes.boundary import Boundary, Observer
from crewledger.server.cli.display import harmless

_BEGINS = ("before-step", "before-model", "before-intent", "before-read", "before-callback")
_ENDS = ("after-step", "after-model", "after-receipt", "after-read", "after-callback")


@contextmanager
def live_progress() -> Iterator[Observer | None]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return

    def show(boundary: Boundary) -> None:
        if not (record := boundary.record):
            return
        call = harmless(f"{record.kind} {record.name}")
        if boundary.point in _BEGINS:
            spinner.update(Text(call))
        elif boundary.point in _ENDS:
            console.print(Text.assemble(f"  {call} ", (f"{time.time() - record.started_at:.2f} s", "dim")))

    with console.status("starting") as spinner:
        yield show
