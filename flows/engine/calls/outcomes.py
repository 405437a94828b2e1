"""What a call returned or raised, as the journal keeps it and as replay gives it back."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from crewledger.flows.engine.failures import REPLAYED
from crewledger.flows.engine.memory.skipping import missing_result
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.store.record_body import RecordBody, StoredError
from crewledger.flows.store.records import USER_CODE, Record
from crewledger.receipts import UnstorableValue, codec

_LOST = object()
#: Called once in an attempt for each record that is replayed in place of its work.
after_replay: list[Callable[[Scope, Record], None]] = []


def returned(run: Run, record: Record, value: Any) -> RecordBody:
    try:
        return {"result": codec.encode(value, "its result")}
    except UnstorableValue as refusal:
        run.unstored[record.key] = value
        return {"unstorable": str(refusal)}


def raised(run: Run, error: BaseException) -> RecordBody:
    attributes = dict(vars(error))
    if isinstance(error, OSError):
        attributes |= {name: getattr(error, name) for name in ("errno", "strerror", "filename")}
    kept = {name: tree for name, value in attributes.items() if (tree := _kept(run, value)) is not _LOST}
    stored: StoredError = {
        "classes": [codec.class_name(kind) for kind in type(error).__mro__[:-2]],
        "type": type(error).__name__,
        "text": run.scrub(str(error)),
        "args": None if (args := _kept(run, list(error.args))) is _LOST else args,
        "attributes": kept,
        "lost": [name for name in attributes if name not in kept],
        "traceback": run.scrub("".join(traceback.format_exception(error)))[-20_000:],
    }
    if isinstance(error, ValidationError):
        findings = json.loads(run.scrub(error.json(include_url=False, include_context=False)))
        stored["validation"] = {"title": error.title, "errors": findings}
    return {"error": stored}


def replay(scope: Scope, record: Record) -> Any:
    """Return or raise what the call did."""
    run = scope.run
    try:
        if record.key not in run.seen:
            run.recorder.count_replay(record, run.journal.tokens_within(record))
            run.seen.add(record.key)
            for notify in after_replay:
                notify(scope, record)
        if record.key in run.unstored:
            return run.unstored[record.key]
        if "unstorable" in record.body and record.kind in USER_CODE:
            return missing_result(scope, record, record.body["unstorable"])
        if "unstorable" in record.body:
            raise UnstorableValue(record.body["unstorable"])
        if "error" not in record.body:
            return codec.decode(record.body["result"])
    except UnstorableValue as refusal:
        stop_for_value(scope, record, refusal)
    raise scope.turns.cancellations.pop(record.key, None) or _rebuilt(scope, record)


def stop_for_value(scope: Scope, record: Record, refusal: UnstorableValue) -> None:
    message = f"{record.kind} {record.name!r} cannot be replayed: {refusal}; fork from before it to run it again"
    scope.abort(needs_review("UnstorableValue", message))


def _kept(run: Run, value: Any) -> Any:
    try:
        return json.loads(run.scrub(codec.dumps(codec.encode(value))))
    except UnstorableValue:
        return _LOST


def _rebuilt(scope: Scope, record: Record) -> BaseException:
    """An exception that is caught by the same handlers and reads the same, without calling its constructor."""
    stored = record.body["error"]

    def missing(_: BaseException, name: str) -> Any:
        # CrewAI probes the errors of models for whatever they may hold.
        if name in stored["lost"] and record.kind != "model":
            refusal = UnstorableValue(f"the attribute {name!r} of the {stored['type']} that it raised cannot be stored")
            stop_for_value(scope, record, refusal)
        raise AttributeError(f"{stored['type']!r} object has no attribute {name!r}")

    module = stored["classes"][0].partition(":")[0]
    members = {"__str__": lambda _: stored["text"], "__getattr__": missing, "__module__": module, REPLAYED: True}
    for name in stored["classes"]:
        with suppress(UnstorableValue, TypeError):
            error = _blank(type(stored["type"], (codec.find_class(name, BaseException),), members), stored)
            error.args = (stored["text"],)
            for attribute, tree in {"args": stored["args"], **stored["attributes"]}.items():
                with suppress(UnstorableValue, TypeError, AttributeError):
                    BaseException.__setattr__(error, attribute, codec.decode(tree))
            return error
    return Exception(stored["text"])


def _blank(kind: Any, stored: StoredError) -> BaseException:
    if not issubclass(kind, ValidationError):
        return cast("BaseException", kind.__new__(kind))
    findings: Any = [
        {"type": PydanticCustomError(each["type"], each["msg"]), "loc": tuple(each["loc"]), "input": each["input"]}
        for each in stored["validation"]["errors"]
    ]
    return cast("BaseException", kind.from_exception_data(stored["validation"]["title"], findings))
