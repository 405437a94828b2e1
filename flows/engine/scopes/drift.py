"""Drift: the code no longer makes the calls that the journal holds. Naming it, and going on once it is accepted."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from crewledger.flows.engine.call_policy import declared_names
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.store.records import SKIPPED, Kind, Record, enclosing

ADVICE = "undo the change and resume, resume with accept_changes to keep what was done, or fork from before it"


class Change(NamedTuple):
    """How a call that matches no record differs from what was recorded."""

    #: In words that hold no value and nothing of a prompt.
    what: str
    #: The record that answers the call if the change is an edit, or once a person has accepted it.
    record: Record | None = None
    #: Whether it is certain that only the wording of a task or an agent has changed.
    is_edit: bool = False
    #: Whether the call may as well be another one of the same name, so that a person has to say which it is.
    is_guess: bool = False


#: Is given the records of a scope that replay has yet to reach, oldest first.
Compare = Callable[[list[Record]], Change | None]


def describe(kind: Kind, name: str, missed: Record, place: str, change: Change | None) -> str:
    if kind == missed.kind == "model":
        difference = f"the prompt of a model call in {place} is not the recorded one"
    elif (kind, name) != (missed.kind, missed.name):
        difference = f"{place} reached {kind} {name!r} where the journal has {missed.kind} {missed.name!r}"
    elif kind == "task":
        difference = f"task {name!r} in {place} is not the recorded one"
    else:
        difference = f"{kind} {name!r} in {place} was called with other arguments than the recorded ones"
    return f"{difference}{f' ({change.what})' if change else ''}; {ADVICE}"


def is_accepted(run: Run, record: Record) -> bool:
    """Whether a person has accepted that the code may no longer make this call."""
    return 0 < run.job.accepted_through >= record.attempt


def may_pair(run: Run, scope: Frame, change: Change, stem: str) -> bool:
    """Whether an accepted change lets a record answer this call. For an effect, stop and ask if that is not certain."""
    record = change.record
    if not record or not is_accepted(run, record) or is_separate(run, record, stem):
        return False
    # An acceptance covers the code of the next attempt. Later attempts keep that one's pairs.
    is_certain = run.job.attempt == run.job.accepted_through + 1 and not change.is_guess
    if not is_certain and record.kind == "effect":
        _confirm(run, scope, record, stem, f"{scope.place()} now calls it differently ({change.what})")
        return True
    return is_certain


def _confirm(run: Run, scope: Frame, record: Record, stem: str, why: str) -> None:
    """Stop until a person has said whether a call is the recorded effect."""
    if (question := _question(record, stem)) not in run.job.waived:
        message = (
            f"effect {record.name!r} has taken effect, and {why}; resume the job to make this call too, or, if it is "
            "the same work, resume with accept_changes to give it the recorded result without making it"
        )
        run.control.abort(scope, needs_review("RepeatedEffect", message, waiver=question))


def is_separate(run: Run, record: Record, stem: str) -> bool:
    """Whether a person has said that a call with this stem is other work than the record's."""
    question = _question(record, stem)
    return _is_apart(run, record) or (question in run.job.waived and f"accepted {question}" not in run.job.waived)


def _question(record: Record, stem: str) -> str:
    return f"pair {record.key} {stem.rpartition(':')[2]}"


def stem_of(run: Run, record: Record) -> str:
    """The stem of the call that a record answers."""
    paired = record.body.get("accepted_as")
    return paired if paired and not _is_apart(run, record) else record.key.rpartition("#")[0]


def receipt_to_reuse(run: Run, scope: Frame, key: str) -> str | None:
    """The operation id of an equal effect that happened at a place where the changed code no longer makes it."""
    if not (run.job.accepted_through or run.edited_steps):
        return None
    stem = key.rpartition("#")[0]
    with run.lock:
        reached = {record.ref for record in map(run.journal.records.get, run.reached.copy()) if record}
        equal = [
            each for each in _done_earlier(run, scope) if _call(each.key) == _call(key) and each.ref not in reached
        ]
    if run.job.accepted_through and (unreached := next((each for each in equal if first_unreached(run, each)), None)):
        return unreached.ref
    for record in equal:
        if record.scope in run.edited_steps and not is_separate(run, record, stem):
            _confirm(run, scope, record, stem, f"its step has been edited, so it may have moved to {scope.place()}")
            return record.ref
    return None


def refuse_repeat(run: Run, scope: Frame, kind: Kind, name: str, stem: str) -> None:
    """After an acceptance: stop before new work that may be the changed form of work that reached the world."""
    if not run.job.accepted_through or (kind == "effect" and receipt_to_reuse(run, scope, f"{stem}#")):
        return
    for record in _done_earlier(run, scope):
        may_be_renamed = kind == "step" or (
            record.name not in declared_names and (scope.kind == "step" or record.scope == scope.key)
        )
        if record.kind != kind or not (record.name == name or may_be_renamed) or is_separate(run, record, stem):
            continue
        if "accepted_as" in record.body and record.key.rpartition("#")[0] == stem:
            _stop(run, scope, record, f"its record has answered an earlier call of {name!r}, which was not made")
        if (branch := first_unreached(run, record)) and branch.rpartition("#")[0] not in run.expected:
            _stop(run, scope, record, f"{kind} {name!r} in {scope.place()} may be that same work in a new form")


def _stop(run: Run, scope: Frame, record: Record, why: str) -> NoReturn:
    message = f"{record.kind} {record.name!r} has taken effect, and {why}; resume the job if the two are separate work"
    run.control.abort(scope, needs_review("RepeatedEffect", message, waiver=f"apart {record.key}"))


def _is_apart(run: Run, record: Record) -> bool:
    return f"apart {record.key}" in run.job.waived


def _done_earlier(run: Run, scope: Frame) -> list[Record]:
    """What earlier attempts did to the world, in this batch item if there is one."""
    with run.lock:
        earlier = [r for r in run.journal.records.values() if r.attempt < run.job.attempt]
    inside = f"{scope.item}/".removeprefix("/")
    return [
        record
        for record in earlier
        if record.key.startswith(inside) and record.body.get("happened" if record.kind == "effect" else "contact")
    ]


def first_unreached(run: Run, record: Record) -> str | None:
    """The key of the outermost call on the way to a record that replay has neither come to nor skipped."""
    for key in reversed([record.key, *enclosing(record.key)]):
        if key not in run.reached:
            return key
        if (outer := run.journal.records[key]).kind in SKIPPED and run.journal.replays(outer):
            break
    return None


def _call(key: str) -> str:
    """The kind, name and arguments of a call, without its place."""
    return key.rpartition("/")[2].rpartition("#")[0]
