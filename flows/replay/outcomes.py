"""What a call returned or raised, as the journal keeps it and as replay gives it back."""

from __future__ import annotations

import traceback
from contextlib import suppress
from typing import Any

from crewledger.flows.replay.control import review
from crewledger.flows.replay.run import Run
from crewledger.flows.replay.scope import Scope
from crewledger.flows.replay.writes import Holder, restore_writes
from crewledger.flows.store.records import Record
from crewledger.receipts import UnstorableValue, codec

_SIMPLE = (str, int, float, bool, type(None))


def returned(run: Run, record: Record, value: Any) -> dict[str, Any]:
    try:
        return {"result": codec.encode(value, "its result")}
    except UnstorableValue as refusal:
        run.unstored[record.key] = value
        return {"unstorable": str(refusal)}


def raised(run: Run, error: BaseException) -> dict[str, Any]:
    def simple(value: Any) -> Any:
        return run.scrub(value) if isinstance(value, str) else codec.encode(value)

    return {
        "error": {
            "classes": [codec.class_name(kind) for kind in type(error).__mro__[:-2]],
            "type": type(error).__name__,
            "text": run.scrub(str(error)),
            "args": [simple(arg) for arg in error.args] if all(type(arg) in _SIMPLE for arg in error.args) else None,
            "attributes": {name: simple(value) for name, value in vars(error).items() if type(value) in _SIMPLE},
            "traceback": run.scrub("".join(traceback.format_exception(error)))[-20_000:],
        }
    }


def replay(scope: Scope, record: Record, holders: tuple[Holder, ...] = ()) -> Any:
    """Return or raise what the call did, after putting back what it wrote."""
    run = scope.run
    try:
        if record.key not in run.seen:
            run.seen.add(record.key)
            run.recorder.count_replay(record, run.journal.tokens_within(record))
            restore_writes((*scope.holders, *holders), record.body.get("writes"), record.ended or 0)
        if record.key in run.unstored:
            return run.unstored[record.key]
        if "unstorable" in record.body:
            raise UnstorableValue(record.body["unstorable"])
        if "error" not in record.body:
            return codec.decode(record.body["result"])
    except UnstorableValue as refusal:
        stop_for_value(scope, record, refusal)
    raise _rebuilt(record.body["error"])


def stop_for_value(scope: Scope, record: Record, refusal: UnstorableValue) -> None:
    message = f"{record.kind} {record.name!r} cannot be replayed: {refusal}; fork from before it to run it again"
    scope.abort(review("UnstorableValue", message))


def _rebuilt(stored: dict[str, Any]) -> BaseException:
    """An exception that is caught by the same handlers and reads the same, without calling its constructor."""
    for name in stored["classes"]:
        with suppress(UnstorableValue, TypeError):
            base = codec.find_class(name, BaseException)
            members = {"__str__": lambda _: stored["text"], "__module__": stored["classes"][0].partition(":")[0]}
            kind: Any = type(stored["type"], (base,), members)
            error: BaseException = kind.__new__(kind)
            error.args = (stored["text"],) if stored["args"] is None else tuple(codec.decode(stored["args"]))
            vars(error).update({name: codec.decode(value) for name, value in stored["attributes"].items()})
            return error
    return Exception(stored["text"])
