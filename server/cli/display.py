"""What commands print, and how they exit. Stored text is untrusted, so its control characters are escaped."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TextIO

import click

from crewledger.flows.model.terminal_text import harmless as harmless

if TYPE_CHECKING:
    from pydantic import BaseModel

Document = dict[str, Any]

_STYLES = {
    **dict.fromkeys(("ok", "completed", "applied", "approved", "recovered", "replayed"), "green"),
    **dict.fromkeys(("failed", "raised", "rejected", "wrong"), "red"),
    **dict.fromkeys(("needs_review", "uncertain", "pending", "interrupted", "stopped for review"), "yellow"),
    **dict.fromkeys(("awaiting_approval", "awaiting_feedback", "waiting", "cancelled", "warning"), "yellow"),
}
# Tables are not wrapped, because a wrapped id cannot be copied.
_UNLIMITED_WIDTH = 10_000

_reserved: list[TextIO] = []


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    REFUSED = 2
    CRASHED = 3
    UNCHECKED = 4
    STILL_RUNNING = 5
    INTERRUPTED = 130


def exit_for(status: str) -> Exit:
    return Exit.FAILED if status in ("failed", "cancelled") else Exit.DONE


def brief(value: object, width: int = 60) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def local_time(moment: str | None) -> str:
    return (
        datetime.fromisoformat(moment.replace("Z", "+00:00")).astimezone().strftime("%Y-%m-%d %H:%M:%S")
        if moment
        else ""
    )


def say(text: object = "", *, err: bool = False, bold: bool = False) -> None:
    click.secho(harmless(text, lines=True), err=err, bold=bold or None)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "") -> None:
    """Print the rows, or `empty` if there are none."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headers, box=None, pad_edge=False, show_header=any(headers), header_style="bold")
    for row in rows:
        cells = ("" if cell is None else harmless(cell) for cell in row)
        table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in cells))
    if table.row_count:
        console = Console(width=_UNLIMITED_WIDTH)
        with console.capture() as captured:
            console.print(table)
        click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))
    elif empty:
        say(empty)


def print_fields(fields: Mapping[str, object]) -> None:
    """Names and values in two columns, without those that are None."""
    print_table(("", ""), ((name, value) for name, value in fields.items() if value is not None))


def document(answer: BaseModel) -> Document:
    """An answer in the shape that the HTTP API gives it."""
    return answer.model_dump(mode="json")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2), file=_reserved[0] if _reserved else None)


def reserve_stdout() -> None:
    """From now on only `print_json` reaches standard output. All else goes to standard error."""
    if not _reserved:
        sys.stdout.flush()
        _reserved.append(os.fdopen(os.dup(1), "w"))
        os.dup2(2, 1)
