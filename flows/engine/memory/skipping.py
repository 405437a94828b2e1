"""Skipping finished work: put back what it wrote, run it again if that cannot be done, or stop and name the value."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from crewledger.flows.engine.memory import format1, recording
from crewledger.flows.engine.memory.kinds import SCALARS, shape_of
from crewledger.flows.engine.memory.missing import Missing, use
from crewledger.flows.engine.memory.recording import Writes
from crewledger.flows.engine.memory.restoring import Lost, Restoration
from crewledger.flows.engine.memory.watch import Code, Watch
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.support.procedure import Procedure

#: Runs the work once more, in the scope of the watch that it is given.
Again = Callable[[Watch], Procedure[Any]]

_PLAIN_FORMS = ("datetime", "date", "time", "timedelta", "uuid", "decimal", "path", "bytes")


def restore(parent: Scope, record: Record, code: Code, writes: Any, again: Again | None) -> Procedure[bool]:
    """Leave memory as the work left it. Returns whether that took running the work again."""
    if not writes:
        return False
    run, scope = parent.run, Scope(parent.run, parent)
    stop = partial(_stop, scope, record)
    if isinstance(writes, list):
        try:
            format1.restore_writes(scope, record, code, writes)
        except UnstorableValue as refusal:
            scope.abort(needs_review("UnstorableValue", f"{_cannot_replay(record)}: {refusal}; fork from before it"))
        return False
    restoration = Restoration(scope, code, writes)
    if restoration.different and (waiver := f"first values {record.key}") not in run.job.waived:
        message = (
            f"{_cannot_replay(record)}: it used {', '.join(restoration.different[:5])}, which this attempt has made "
            "differently; make that in a step or a @read_only function, or resume the job to go on with the new value"
        )
        scope.abort(needs_review("UnstorableValue", message, waiver=waiver))
    accepted, doubled = _waiver(scope, record) in run.job.waived, _in_doubt(scope, writes)
    is_safe = writes.get("again") and not restoration.has_run_here
    if again and (doubled or restoration.lost) and (is_safe or (accepted and record.kind in PLAIN_CODE)):
        rerun = Scope(run, parent, record)
        rerun.is_rerun = not accepted
        yield from _run_again(rerun, record, code, restoration, again, check=not (accepted or doubled))
        return True
    if doubled and not accepted:
        stop(doubled[0])
    restoration.apply()
    if restoration.result:
        run.unstored[record.key] = restoration.result[0]
    for entry in restoration.lost:
        if not (entry.get("remade") or entry.get("result") or accepted):
            run.memory.unfaithful = f"{record.kind} {record.name!r} left {entry['name']}, which {entry['why']}"
            restoration.leave_gap(entry, partial(stop, entry))
    return False


def missing_result(scope: Scope, record: Record, refusal: str, receipt_id: str | None = None) -> Any:
    """A stand-in for a result that was not stored."""
    receipt_id = receipt_id or record.body.get("receipt_id")
    advice = f"resolve receipt {receipt_id} with a result, then resume" if receipt_id else ""
    return Missing(partial(_stop, scope, record, recording.lost_result(refusal), advice))


def require_nothing_missing(parent: Scope, code: Code, name: str, *, has_happened: bool) -> None:
    """Before an effect's intent is written, since a stop in the middle of an effect would leave it uncertain."""
    if has_happened:
        return
    if parent.is_rerun:
        message = f"{parent.place()} was run again to make a lost value, and now calls {name!r}; fork from before it"
        parent.abort(needs_review("ReplayDrift", message))
    for argument in code.arguments.values():
        if type(argument) is Missing:
            use(argument)
    if parent.run.memory.gaps:
        watch = Watch(Scope(parent.run, parent), code)
        try:
            watch.stop_at_gaps(even_guarded=True)
        finally:
            watch.close()


def _in_doubt(scope: Scope, writes: Writes) -> list[Lost]:
    """If work that ran beside this one will run again, a change that was its own would be made twice."""
    run = scope.run
    for key in writes.get("beside", ()):
        other = run.journal.records.get(key)
        receipt = other and other.ref and other.body.get("happened") and run.ledger.get(other.ref)
        if (receipt and receipt.status == "applied") or (other and run.journal.replays(other)):
            continue
        beside = f"{other.kind} {other.name!r}" if other else "other work"
        return [{"name": "a value", "why": f"{beside} may have written too, and that did not finish"}]
    return []


def _run_again(
    scope: Scope, record: Record, code: Code, recorded: Restoration, again: Again, *, check: bool
) -> Procedure[None]:
    """The record stays as it is. What the work makes this time must agree with it, or be overwritten by it."""
    run, writes, watch = scope.run, recorded.writes, Watch(scope, code)
    result = error = None
    run.control.enter(scope)
    try:
        result = yield from again(watch)
    except Exception as failure:
        if scope.aborted:
            raise
        error = failure
    finally:
        made = recording.finish(watch, result) or {}
        run.control.leave(scope)
    if bool(error) != ("error" in record.body):
        _stop(scope, record, {"name": "a value", "why": "cannot be stored, and it ended differently when run again"})
    if not error:
        same = "result" not in record.body or not check or _is_result(result, record.body["result"])
        run.unstored[record.key] = result if same else codec.decode(record.body["result"])
    if not check:
        return
    digests = {entry["name"]: entry.get("digest") for entry in made.get("lost", ())}
    for entry in writes.get("lost", ()):
        if "digest" in entry and not entry.get("remade") and digests.get(entry["name"]) != entry["digest"]:
            _stop(scope, record, entry | {"why": "cannot be stored, and came out differently when it was run again"})
    # Where the record's own account is incomplete, there is nothing to hold this run against.
    if all("digest" in entry for entry in recorded.lost):
        if _outline(made) != _outline(writes):
            _stop(scope, record, {"name": "a value", "why": "cannot be stored, and it wrote others when run again"})
        if "result" in writes and codec.canonical(writes["result"]) != codec.canonical(made.get("result")):
            _stop(scope, record, {"name": "a value", "why": "cannot be stored, and it returned another result"})
        recorded.apply(only=lambda edit: edit.verb == "set" and shape_of(edit.value) is None)


def _outline(writes: Writes) -> list[str]:
    """What a record changes, other than the plain values that can simply be assigned again."""

    def outline(edit: list[Any]) -> list[Any]:
        is_plain = type(edit[2]) in SCALARS or (type(edit[2]) is dict and edit[2].get(codec.FORM) in _PLAIN_FORMS)
        return edit[:2] if edit[0] == "set" and is_plain else edit[:3]

    changes = (change for change in writes.get("changes", ()) if "counter" not in change)
    return sorted(codec.canonical([change["at"], outline(edit)]) for change in changes for edit in change["edits"])


def _is_result(result: Any, tree: codec.Tree) -> bool:
    try:
        return codec.canonical(codec.encode(result)) == codec.canonical(tree)
    except UnstorableValue:
        return False


def _waiver(scope: Scope, record: Record, ahead: int = 0) -> str:
    """Leave to run plain code again holds for one attempt, since that code touches the world each time."""
    attempt = f" {scope.run.job.attempt + ahead}" if record.kind in PLAIN_CODE else ""
    return f"memory {record.key}{attempt}"


def _cannot_replay(record: Record) -> str:
    return f"{record.kind} {record.name!r} cannot be replayed"


def _stop(scope: Scope, record: Record, lost: Lost, advice: str = "") -> NoReturn:
    contact = record.body.get("contact") and " and repeat what it did outside"
    remedy = f"run it again{contact or ''}" if record.kind in PLAIN_CODE else "go on without that"
    advice = advice or f"resume the job to {remedy}. `transient` or `register_type` would spare this stop"
    message = f"{_cannot_replay(record)}: it left {lost['name']}, which {lost['why']}; {advice}"
    (current_scope.get() or scope).abort(
        needs_review("UnstorableValue", message, waiver=_waiver(scope, record, ahead=1))
    )
