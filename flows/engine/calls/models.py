"""Model calls: recording the answer, streaming its text and counting its tokens."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from pydantic import BaseModel

from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.calls.rate_limits import RateLimit
from crewledger.flows.engine.journal.index import Match
from crewledger.flows.engine.matching.prompts import Fingerprint
from crewledger.flows.engine.memory.watch import Code
from crewledger.flows.engine.scopes.drift import Change
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.receipts.support.procedure import Procedure

_CHUNK = {"channel": "llm", "chunk_type": "text", "tool_call": None}
_NO_TASK = {"task_index": 0, "task_name": "", "task_id": "", "agent_role": "", "agent_id": ""}
#: The gateway gives up on a stream at 100,000 events or 64 MiB. From here on, a call's text waits for its end.
_LIVE_EVENTS = 50_000


class Prompt(NamedTuple):
    fingerprint: Fingerprint
    #: The fingerprint by which a record of format 1 knows the call.
    in_format_1: Callable[[], Fingerprint]

    def match(self, record: Record) -> Match:
        return (self.in_format_1() if record.format == 1 else self.fingerprint).match(record)


class ModelCall(Scope):
    """A model call in flight."""

    def __init__(self, parent: Scope, record: Record, model: str, agent: dict[str, str], live: bool) -> None:
        super().__init__(parent.run, parent, record)
        self.model = model
        self.usage: Counter[str] = Counter()
        #: The same tokens, by the identity of the counters that they were added to.
        self.usage_by_counters: dict[int, Counter[str]] = {}
        #: Whether to stream a request that CrewAI sends without a stream.
        self.live = live
        self._record, self._was_live = record, live
        self._fields = _CHUNK | _NO_TASK | self.task | agent
        self._shown: list[str] = []
        self._held: list[str] = []

    def stream(self, text: str) -> None:
        if self.run.control.halt and self.run.control.halt.kind == "taken":
            # Raising here is what hangs up on the provider.
            self.check()
        if text and self.run.job.event_count >= _LIVE_EVENTS:
            self._held.append(text)
        else:
            self._show(text)

    def start_over(self) -> None:
        """A stream has failed. Any further request of this call is sent as CrewAI made it."""
        self.live, self._held = False, []

    def conclude(self, answer: Any) -> None:
        """Make the chunks of this call add up to its answer."""
        restarted = self._was_live and not self.live
        if isinstance(answer, Exception):
            self._discard()
            return
        if restarted and self._shown and not (isinstance(answer, str) and answer.startswith("".join(self._shown))):
            self._discard()
            self._record.ref = f"{self._record.ref}_again"
        self._show("".join(self._held))
        shown = "".join(self._shown)
        if isinstance(answer, BaseModel) and not shown:
            self._show(answer.model_dump_json(warnings=False, fallback=str))
        elif isinstance(answer, str) and (restarted or not shown):
            self._show(answer.removeprefix(shown))

    def _show(self, text: str) -> None:
        if text:
            self._shown.append(text)
            self.run.recorder.stream(str(self._record.ref), text, self._fields)

    def _discard(self) -> None:
        if self._shown:
            self.run.recorder.emit("retracted", {"discard": [self._record.ref]})
            self._shown = []


def model_call(
    parent: Scope,
    model: str,
    prompt: Prompt,
    body: recorded.Body,
    *,
    provider: str,
    agent: dict[str, str],
    rate_limit: RateLimit,
    functions: dict[str, Any] | None = None,
    live: bool = False,
    on_end: Callable[[ModelCall], RecordBody],
    on_replay: Callable[[Record], None],
) -> Procedure[Any]:
    """`on_end` completes the call's usage, and returns whatever else `on_replay` will need from the record."""
    run = parent.run
    # The provider runs these functions inside the call, so they are skipped along with it.
    code = Code(None, {}, functions) if functions else None
    asked = prompt.fingerprint
    key, record = yield from parent.locate(
        "model",
        asked.loose,
        model,
        match=prompt.match,
        stem_in_format_1=lambda: prompt.in_format_1().loose,
        compare=partial(_same_turn, parent),
    )
    if record and run.journal.replays(record):
        if key not in run.seen:
            on_replay(record)
        return (yield from recorded.skip(parent, record, code))
    if record:
        # It was counted when it was first tried, but its tokens are paid for again.
        run.limits.check_spending(parent, will_spend=True)
    run.limits.require_price(parent, model, provider)
    try:
        yield from rate_limit.wait()
    except asyncio.CancelledError as cancellation:
        # The job's code has given up on the call. That is recorded, so that it ends the same way in a replay.
        parent.check()
        body = partial(_raise, cancellation)
    with run.lock:
        record = run.begin(key, "model", model, exact=asked.exact, provider=provider)
        record.ref = f"call_{run.job.attempt}_{record.began}"
        run.recorder.put(record)
    call = ModelCall(parent, record, model, agent, live)
    run.boundary("before-model", record)

    def conclude(answer: Any) -> RecordBody:
        extras = on_end(call)
        call.conclude(answer)
        usage = dict(+call.usage)
        # A call that fails without using tokens is free. What an answer without them cost is unknown.
        cost = run.limits.charge(model, provider, usage) if usage or not isinstance(answer, Exception) else 0
        if cost != 0:
            extras["cost"] = cost
        return extras | {"usage": usage}

    try:
        return (yield from rate_limit.counted(recorded.perform(call, record, body, code, conclude)))
    finally:
        _freeze_if_abandoned(call)


def _raise(error: BaseException) -> NoReturn:
    raise error


def _same_turn(parent: Scope, unreached: list[Record]) -> Change | None:
    """An agent whose task has changed keeps its past turns, each of which is known by its position."""
    turn = next((record for record in unreached if record.kind != "memo"), None)
    if parent.kind != "answer" or not turn or turn.kind != "model":
        return None
    return (parent.change or Change("what the agent is told differs"))._replace(record=turn)


def _freeze_if_abandoned(call: Scope) -> None:
    """Block for good once a cancel has been confirmed, so that no `except` block of the user's runs after it."""
    control = call.run.control
    if control.abandoned and control.disposable and any(scope.kind in PLAIN_CODE for scope in call.lineage()):
        threading.Event().wait()
