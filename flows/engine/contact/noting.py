"""Gives each contact to the call that makes it, and syncs that before the contact is made."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from contextlib import suppress

from crewledger.flows.engine.contact import callers
from crewledger.flows.engine.contact.facts import Contact, contact_of
from crewledger.flows.engine.scopes import unwinding
from crewledger.flows.engine.scopes.control import UNCHECKED, needs_review
from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.engine.scopes.run import Run, label, live_runs
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.store.records import USER_CODE
from crewledger.receipts import StoreError
from crewledger.receipts.support.errors import Fenced

# Threads beneath these serve requests from outside, or run work whose submitter is known.
_NEVER_HANDED_WORK = ("socketserver.", "anyio.", "concurrent.futures.", "multiprocessing.pool.", "crewledger.server.")

#: The name of the note for what a job's factory, or the `__init__` of its Flow, does.
FACTORY = "the factory"

#: Told of each contact that a job's code makes, not only the first. The sweep counts with this.
observers: list[Callable[[Scope, Contact], None]] = []


def observe(describe: Callable[[], Contact | None], *, through_imports: bool = False) -> None:
    """Called by a watcher just before something leaves the process. Raises if that must not happen."""
    if not live_runs:
        return
    scope = current_scope.get()
    if scope is None or scope.run not in live_runs:
        _observe_background_thread(describe)
    elif scope.run.is_dry:
        contact = describe()
        # Logs, imports and reads of the job store go on.
        if contact and (contact.kind in ("request", "socket") or callers.caller() != "housekeeping"):
            _refuse_in_dry_run(scope, contact)
    elif scope.parent is None and scope in scope.run.work.handed_over:
        # The job's factory started this thread.
        _observe_background_thread(describe)
    elif scope.parent is None:
        _observe_factory(scope.run, describe)
    elif scope.kind != "model" and (owner := owner_of(scope)):
        who = callers.caller(through_imports=through_imports)
        if (who == "user" or (who == "library" and scope.kind in USER_CODE)) and (contact := describe()):
            # A resumable tool's own scope is a "delegation".
            declared = scope.kind == "delegation" or (scope is not owner and callers.is_in_resumable_function())
            note(contact, scope, declared=declared)
            if not contact.safe:
                scope.run.work.made_contact.update(frame.f_code for frame, _ in traceback.walk_stack(None))
            if owner.record and owner.record.finished:
                # A thread or task that outlives its call may be working for a later one.
                note_outside_job(contact)
            for observer in observers:
                observer(scope, contact)


def note(contact: Contact, scope: Scope | None = None, *, declared: bool = False) -> None:
    """Say that the code in scope is about to make this contact. `declared` means that it may be made again."""
    scope = scope or current_scope.get()
    if scope and scope.run.is_dry:
        _refuse_in_dry_run(scope, contact)
    if scope is None or scope.run not in live_runs or not (owner := owner_of(scope)):
        return
    try:
        halt = scope.run.control.halt
        if scope.aborted and halt and halt.kind == "parked":
            # This is a `finally` block or the like, of code that will be entered again.
            scope.abort(halt)
        if owner.is_rerun and owner.kind != "read":
            message = f"{owner.place()} was run again to make a lost value, and now asks for more ({contact})"
            scope.abort(needs_review("ReplayDrift", f"{message}; fork from before it"))
        if owner.kind not in ("effect", "read") and owner not in scope.run.work.in_contact:
            scope.check()
        try:
            _record(scope.run, owner, contact, repeatable=declared or _is_resumable(owner))
        except (Fenced, StoreError):
            # An effect in flight has its intent in the ledger, and is left to finish and get its receipt.
            if owner.kind != "effect":
                scope.run.save(scope)
    except Exception:
        unwinding.skip_handlers(scope)
        raise


def _refuse_in_dry_run(scope: Scope, contact: Contact) -> None:
    try:
        scope.abort(needs_review(UNCHECKED, f"{scope.place()} makes contact ({contact}) before its journal ends"))
    finally:
        unwinding.skip_handlers(scope)


def owner_of(scope: Scope) -> Scope | None:
    """The innermost step, callback or tool. Failing that the job's own crew or Flow, whose hooks replay runs again."""
    outermost = None
    for outer in scope.lineage():
        if outer.unrecorded or outer.kind == "model":
            return None
        if outer.kind in USER_CODE:
            return outer
        outermost = outer if outer.record else outermost
    return outermost


def open_note(run: Run, name: str, key: str = "") -> Frame:
    """A record for code that has none that is unfinished. Until it is closed, a crash finds that code cut short."""
    with run.lock:
        if (key := key or name) not in run.work.notes:
            record = run.begin(f"note#{run.journal.tick()}", "note", name)
            run.work.notes[key] = Frame(None, record)
        return run.work.notes[key]


def close_note(run: Run, note: Frame) -> None:
    record = note.record
    with run.lock:
        if not record or run not in live_runs or record.finished:
            return
        record.repeatable = True
        run.finish(record, {})
    with suppress(Fenced, StoreError):
        run.recorder.save()
    run.control.exposed.discard(note)


def record_late(run: Run, owner: Frame, contact: Contact, *, overrules: bool = False) -> None:
    """Give `owner` a contact from outside its own code, which a lost store must not interrupt."""
    with suppress(Fenced, StoreError):
        _record(run, owner, contact, repeatable=_is_resumable(owner) and not overrules)


def _observe_factory(run: Run, describe: Callable[[], Contact | None]) -> None:
    """Every attempt calls the factory again."""
    if callers.caller() == "user" and not callers.is_in_resumable_function() and (contact := describe()):
        run.journal.unmatchable.setdefault("", f"{FACTORY} has reached the outside world ({label(str(contact))})")
        # Each attempt needs its own helpers and files. What adds up must not be done again unasked.
        if not contact.safe and (contact.kind in ("database", "request") or contact.target.startswith("append to")):
            _record(run, open_note(run, FACTORY), contact, repeatable=False)


def _is_resumable(owner: Frame) -> bool:
    return bool(owner.record and owner.record.body.get("resumable"))


def _record(run: Run, owner: Frame, contact: Contact, *, repeatable: bool) -> None:
    record = owner.record
    assert record
    # Held until the sync is done, so that a second thread of the same step cannot get ahead of it.
    with run.work.noting_contact:
        with run.lock:
            earlier = contact_of(record)
            news = earlier is None or (earlier.safe and not contact.safe)
            exposes = record.repeatable and not repeatable and record.kind not in ("effect", "read")
            # A stop names the contact that causes it.
            if news or (exposes and not contact.safe):
                record.body["contact"] = contact._replace(target=label(run.scrub(contact.target)))._asdict()
            if exposes:
                record.repeatable = False
            if news or exposes:
                run.recorder.put(record)
        with run.control.changed:
            run.work.in_contact.add(owner)
            if exposes and not record.finished:
                run.control.exposed.add(owner)
        # Contact that may be made again must come out the same then, so the results that it is built on are synced.
        builds_on_unsaved = repeatable and record.kind != "read" and run.recorder.holds_records
        if exposes or builds_on_unsaved or (news and record.kind == "effect"):
            run.recorder.save()
        elif run.recorder.lost and not record.repeatable:
            raise run.recorder.lost


def _observe_background_thread(describe: Callable[[], Contact | None]) -> None:
    """Any running call may have handed work to a thread outside every job, so its contact counts for them all."""
    thread = threading.current_thread()
    if thread is threading.main_thread() or getattr(thread, "crewledger_housekeeping", False):
        return
    if callers.caller() == "housekeeping" or callers.is_beneath(_NEVER_HANDED_WORK) or not (contact := describe()):
        return
    note_outside_job(contact)
    for run in list(live_runs) if callers.caller() == "user" and not contact.safe else ():
        # It may have found its work in memory that this job wrote, and replay would put that work back.
        if run.memory.unfaithful:
            record_late(run, open_note(run, f"the background thread {thread.name!r}"), contact)


def note_outside_job(contact: Contact, *, overrules: bool = False) -> None:
    """Give contact that no job's thread makes to all running code. With `overrules`, `@resumable` does not cover it."""
    where = f"on the background thread {threading.current_thread().name!r}"
    contact = contact._replace(kind="thread", target=f"{contact}, {where}")
    for run in list(live_runs):
        with run.control.changed:
            owners = [scope for scope in run.control.in_flight if scope.kind in USER_CODE]
        for owner in owners:
            record_late(run, owner, contact, overrules=overrules)
