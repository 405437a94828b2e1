"""Asking the person who runs a script what its job waits for."""

from __future__ import annotations

import builtins
import inspect
import json
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from crewledger.flows.model.errors import Conflict, InvalidRequest
from crewledger.flows.model.terminal_text import harmless
from crewledger.flows.model.views import Job
from crewledger.flows.runner.async_methods import raise_if_cancelled
from crewledger.flows.runtime import Runtime
from crewledger.receipts import ApprovalConflict

#: Whom the audit trail names. Whoever started a job may not approve its effects under their own name.
APPROVER = "terminal"
_POLL_SECONDS = 0.25
_one_at_a_time = threading.Lock()


class _SettledElsewhere(Exception):
    pass


def can_ask() -> bool:
    return _has_own_input() or bool(sys.stdin and not sys.stdin.closed and sys.stdin.isatty())


def ask(runtime: Runtime, job: Job, entry: dict[str, Any]) -> None:
    """Settle one entry of the job's `waiting_for`. Raises EOFError if the person ends the input."""

    def is_open() -> bool:
        return any(each["request_id"] == entry["request_id"] for each in runtime.get(job.action_id).waiting_for)

    while not _one_at_a_time.acquire(timeout=_POLL_SECONDS):
        raise_if_cancelled()
    try:
        # Another process may answer first, or the time may run out.
        with suppress(_SettledElsewhere, Conflict, ApprovalConflict):
            (_approval if entry["kind"] == "approval" else _question)(runtime, job, entry, is_open)
    finally:
        _one_at_a_time.release()


def say(text: str, end: str = "\n") -> None:
    """On standard error, so that a script's own output can be piped. Models write some of this text."""
    print(harmless(text, lines=True), end=end, file=sys.stderr, flush=True)


def _question(runtime: Runtime, job: Job, entry: dict[str, Any], is_open: Callable[[], bool]) -> None:
    options = f" ({', '.join(entry['options'])})" if entry.get("options") else ""
    say("\n".join(filter(None, [entry.get("output"), f"{entry['message']}{options}"])))
    while True:
        try:
            runtime.feedback(job.action_id, _read("> ", is_open), request_id=entry["request_id"], wait=False)
            return
        except InvalidRequest as refusal:
            say(str(refusal))


def _approval(runtime: Runtime, job: Job, entry: dict[str, Any], is_open: Callable[[], bool]) -> None:
    approval = runtime.approval(entry["request_id"])
    if approval.status != "pending":
        return
    say(f"{approval.name} needs approval:\n{json.dumps(approval.payload, indent=2, ensure_ascii=False)}")
    # There is no default, since either decision is final.
    while (answer := _read("Approve? (yes/no) ", is_open).strip().lower()) not in ("y", "yes", "n", "no"):
        pass
    decide = runtime.approve if answer.startswith("y") else runtime.reject
    decide(approval.approval_id, approval.payload_hash, approver=APPROVER, wait=False)


def _read(prompt: str, is_open: Callable[[], bool]) -> str:
    if _has_own_input():
        return input(prompt)
    say(prompt, end="")
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        raise_if_cancelled()
        if not is_open():
            say("\nThat needs no answer any more.")
            raise _SettledElsewhere
    if not (line := sys.stdin.readline()):
        raise EOFError
    return str(line).removesuffix("\n")


def _has_own_input() -> bool:
    """A notebook has no terminal, and replaces `input` with a box of its own."""
    return not inspect.isbuiltin(builtins.input)
