"""Whether a job that must wait may leave memory to do so."""

from __future__ import annotations

from crewledger.flows.engine.contact.facts import contact_of
from crewledger.flows.engine.memory import recording
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.store.records import SKIPPED, enclosing


def reason_to_stay(run: Run) -> str | None:
    """Why the job could not be replayed faithfully from here, in words for its view. None if it could."""
    return (
        _contact_that_would_repeat(run)
        or _call_that_would_not_match(run)
        or recording.unfaithful(run.memory)
        or _write_that_would_be_in_doubt(run)
    )


def _contact_that_would_repeat(run: Run) -> str | None:
    """Replay would repeat the contact of unfinished work. Plain CrewAI would not, so `@resumable` is no excuse."""
    with run.control.changed:
        scopes = [*run.work.in_contact, *run.work.performing, *run.work.handed_over]
    for scope in sorted(scopes, key=lambda scope: scope.key):
        if not (record := scope.record) or record.finished:
            continue
        if (contact := contact_of(record)) and record.kind == "note":
            return f"{record.name}: {contact}"
        if contact:
            with run.lock:
                record.body["held"] = True
                run.recorder.put(record, is_progress=False)
            return f"{record.kind} {record.name!r} has reached the outside world ({contact})"
        if run.work.has_thread_at_work(scope):
            return f"{record.kind} {record.name!r} has a thread at work"
        if scope in run.work.performing and not record.body.get("undeclared"):
            return f"{record.kind} {record.name!r} is halfway through"
    return None


def _call_that_would_not_match(run: Run) -> str | None:
    for key, reason in run.journal.unmatchable.copy().items():
        around = filter(None, map(run.journal.records.get, (key, *enclosing(key))))
        if not any(record.finished and record.kind in SKIPPED for record in around):
            return reason
    return None


def _write_that_would_be_in_doubt(run: Run) -> str | None:
    records = run.journal.records.copy()
    for record in records.values():
        writes = record.body.get("writes")
        for other in map(records.get, writes.get("beside", ()) if isinstance(writes, dict) else ()):
            if other and not other.finished:
                return f"{record.kind} {record.name!r} and {other.kind} {other.name!r} may have written the same value"
    return None
