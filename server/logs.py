"""The log of the server and its workers: one line for each record, with the action id of the job that it is about."""

from __future__ import annotations

import logging
import sys
import threading
import traceback
from contextvars import ContextVar
from typing import Any, TextIO

from pythonjsonlogger.json import JsonFormatter

#: The job that this thread or task works for. The user's own log records get its id too.
current_action: ContextVar[str | None] = ContextVar("crewledger_action_id", default=None)

#: Loggers that report exceptions which are not their own.
_REPORTERS = ("crewledger", "asyncio", "aiohttp.server", "concurrent.futures", "mcp")


def configure_logging(log_format: str, own_stream: TextIO | None = None) -> None:
    """With `own_stream`, crewledger's records go there, where nothing that a job does to stderr can reach them."""
    as_text = log_format == "text" or (log_format == "auto" and (own_stream or sys.stderr).isatty())
    logging.basicConfig(handlers=[_handler(sys.stderr, as_text=as_text)], force=True)
    own = logging.getLogger("crewledger")
    own.setLevel(logging.INFO)
    if own_stream:
        own.handlers, own.propagate = [_handler(own_stream, as_text=as_text)], False
    # Python's own hooks print an exception's text.
    threading.excepthook = sys.unraisablehook = _log_uncaught


def _handler(stream: TextIO, *, as_text: bool) -> logging.Handler:
    handler = logging.StreamHandler(stream)
    handler.setLevel(logging.INFO)
    handler.addFilter(_prepare)
    if as_text:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    else:
        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time"))
    return handler


def _log_uncaught(report: Any) -> None:
    if report.exc_type is not SystemExit:
        logging.getLogger("crewledger").error("an exception was not caught", exc_info=report.exc_value)


def _prepare(record: logging.LogRecord) -> bool:
    fields: dict[str, Any] = vars(record)
    if action_id := current_action.get():
        fields.setdefault("action_id", action_id)
    if record.name == "asyncio":
        # The lines after the first show a task's result or exception.
        record.msg, record.args = record.getMessage().partition("\n")[0], ()
    reports = record.name in _REPORTERS or record.name.partition(".")[0] in _REPORTERS
    if reports and record.exc_info and (error := record.exc_info[1]):
        # An exception's text can quote a prompt, an argument or a token. Its type and its frames cannot.
        frames = traceback.extract_tb(error.__traceback__)
        record.exc_text = "\n".join([type(error).__name__, *(f"  {f.filename}:{f.lineno} in {f.name}" for f in frames)])
        record.exc_info = None
    return True
