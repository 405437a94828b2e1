"""CrewAI prints and logs prompts, arguments and exception text. A server's log may hold none of them."""

from __future__ import annotations

import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import crewai
from crewai.events.event_listener import event_listener
from crewai.hooks.dispatch import HookAborted
from crewai_core import printer
from rich.console import Console

_CREWAI = str(Path(crewai.__file__).parent)


def install() -> None:
    event_listener.formatter.console.quiet  # noqa: B018


def silence() -> None:
    """For a worker process. What the user's own code prints or logs is left alone."""
    event_listener.formatter.console.quiet = True
    printer.Printer.print = staticmethod(lambda *args, **kwargs: None)  # type: ignore[method-assign]
    # These warnings quote the user's values.
    warnings.filterwarnings("ignore", "Pydantic serializer warnings")
    _silence_other_consoles()
    _empty_log_records()


def _silence_other_consoles() -> None:
    original = Console.print

    def unless_from_crewai(console: Console, /, *args: Any, **kwargs: Any) -> None:
        if not sys._getframe(1).f_code.co_filename.startswith(_CREWAI):
            original(console, *args, **kwargs)

    Console.print = unless_from_crewai  # type: ignore[method-assign, assignment]


def _empty_log_records() -> None:
    make_record = logging.getLogRecordFactory()

    def without_content(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.pathname.startswith(_CREWAI):
            record.msg, record.args = "CrewAI logged from %s, line %d", (record.filename, record.lineno)
            record.exc_info = None
            # That exception is how a job is parked or stopped, and waiting for a person is no error.
            if record.levelno < logging.ERROR or isinstance(sys.exc_info()[1], HookAborted):
                record.levelno, record.levelname = logging.DEBUG, "DEBUG"
        return record

    logging.setLogRecordFactory(without_content)
