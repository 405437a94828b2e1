"""Model calls: asked once, streamed once and counted once."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from crewledger.flows.replay import calls, outcomes
from crewledger.flows.replay.journal import Weight
from crewledger.flows.replay.prompts import Fingerprint
from crewledger.flows.replay.scope import Scope
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.receipts.procedure import Procedure

_CHUNK = {"channel": "llm", "chunk_type": "text", "tool_call": None}
_NO_TASK = {"task_index": 0, "task_name": "", "task_id": "", "agent_role": "", "agent_id": ""}
#: The gateway gives up on a stream at 100,000 events or 64 MiB. From here on, a call's text waits for its end.
_LIVE_EVENTS = 50_000


class ModelCall(Scope):
    """A model call in flight."""

    def __init__(self, parent: Scope, record: Record, agent: dict[str, str]) -> None:
        super().__init__(parent.run, parent, record)
        self.usage: Counter[str] = Counter()
        #: What the model object keeps of this call for its next one.
        self.kept: dict[str, Any] = {}
        self._call_id, self._model = str(record.ref), record.name
        self._fields = _CHUNK | _NO_TASK | self.task | agent
        self._streamed = False
        self._held: list[str] = []

    def stream(self, text: str) -> None:
        if self.run.control.halt and self.run.control.halt.kind == "taken":
            # Raising here is what hangs up on the provider.
            self.check()
        if text and self.run.job.event_count >= _LIVE_EVENTS:
            self._held.append(text)
        elif text:
            self._streamed = True
            self.run.recorder.stream(self._call_id, text, self._fields)

    def conclude(self, answer: Any) -> dict[str, Any]:
        if isinstance(answer, Exception):
            if self._streamed:
                self.run.recorder.emit("retracted", {"discard": [self._call_id]})
        elif self._held:
            self.run.recorder.stream(self._call_id, "".join(self._held), self._fields)
        elif not self._streamed and isinstance(answer, str | BaseModel):
            text = answer if isinstance(answer, str) else answer.model_dump_json(warnings=False, fallback=str)
            self.run.recorder.stream(self._call_id, text, self._fields)
        usage = {name: count for name, count in self.usage.items() if count}
        self.run.job.usage.add(usage)
        extras = {"cost": self.run.limits.charge(self._model, usage), "kept": self.kept}
        return {"usage": usage, **{name: value for name, value in extras.items() if value}}


def model_call(
    parent: Scope,
    model: str,
    prompt: Fingerprint,
    body: calls.Body,
    *,
    agent: dict[str, str],
    runs_tools: bool,
    on_answer: Callable[[ModelCall], None],
    on_replay: Callable[[Record], None],
) -> Procedure[Any]:
    run = parent.run
    key, record = yield from parent.locate("model", prompt.loose, model, guard=Weight.MODEL, exact=prompt.exact)
    if record and run.journal.replays(record):
        if key not in run.seen:
            on_replay(record)
        return outcomes.replay(parent, record)
    if record:
        # It was counted when it was first tried, but its tokens are paid for again.
        run.limits.check_spending(parent, model)
    with run.lock:
        record = run.begin(key, "model", model, exact=prompt.exact)
        record.ref = f"call_{run.job.attempt}_{record.began}"
        run.recorder.put(record)
    call = ModelCall(parent, record, agent)
    run.boundary("before-model", record)

    def conclude(answer: Any) -> dict[str, Any]:
        if not isinstance(answer, Exception):
            on_answer(call)
        return call.conclude(answer)

    try:
        return (yield from calls.perform(call, record, body, parent.holders if runs_tools else (), conclude))
    finally:
        _freeze_if_abandoned(call)


def _freeze_if_abandoned(call: Scope) -> None:
    """Its canceller was told that the work has stopped, so an error must not wake user code that might catch it."""
    control = call.run.control
    if control.abandoned and control.disposable and any(scope.kind in PLAIN_CODE for scope in call.lineage()):
        threading.Event().wait()
