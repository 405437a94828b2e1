"""A wait in a job's code, such as a sleep or the wait for a signal. It has one outcome, which replay gives back."""

from __future__ import annotations

import asyncio
import math
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from crewledger.flows.engine.calls import outcomes, recorded
from crewledger.flows.engine.journal.index import Match
from crewledger.flows.engine.recovery.fresh_values import hold_if_replay_would_differ
from crewledger.flows.engine.scopes.control import TAKEN
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model.views import moment
from crewledger.flows.model.waits import Wait, WaitKind
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.receipts import StoreError, codec
from crewledger.receipts.support.errors import Fenced
from crewledger.receipts.support.procedure import Procedure, blocking


def wait(
    scope: Scope,
    kind: WaitKind,
    label: str,
    *,
    identity: str = "",
    arguments: dict[str, Any] | None = None,
    due_at: float | None = None,
    prepare: Callable[[str], object] | None = None,
    if_due: Exception | None = None,
    **details: Any,
) -> Procedure[Any]:
    """Return the JSON value that the wait is settled with. Once `due_at` has come, raise `if_due` or return None.

    A call has the record of an earlier attempt that has its `label` and `identity`, and keeps that record's `due_at`.
    The timeline shows `label` and `arguments`, and the job view shows `details`. `prepare` is given the wait's key
    once the record is synced. Each attempt that reaches the unsettled wait calls it, so it must be safe to repeat.
    """
    run = scope.run
    stem = f"{recorded.slug(label)}.{codec.digest([kind, label, identity])[-12:]}"
    given = codec.encode(arguments or {})
    key, record = yield from scope.locate("wait", stem, label, match=_matcher(given))
    if record and run.journal.replays(record) and not _failed_the_job(scope, record):
        result = outcomes.replay(scope, record)
        if not record.replays:
            run.boundary("after-wait", record)
    else:
        # The unfinished wait of a fork's source has the attempt 0, and begins anew.
        if record is None or record.finished or not record.attempt:
            request_id = f"{kind}_{uuid.uuid5(uuid.UUID(run.job.id), key).hex}"
            # The job view rounds a time, which must not make it earlier.
            expires = due_at and math.ceil(due_at * 1000) / 1000
            record = run.begin(key, "wait", label, ref=request_id, arguments=given, expires=expires)
        steps = (outer.record.name for outer in scope.lineage() if outer.record and outer.kind in PLAIN_CODE)
        shown = {"step": next(steps, None), **details, "due_at": moment(record.body["expires"])}
        hold_if_replay_would_differ(scope, kind)
        result = yield from _settled(scope, record, Wait.of(kind, record.ref or "", **shown), prepare)
    if result is None and if_due:
        run.expired_waits[id(if_due)] = if_due, record
        raise if_due
    return result


@contextmanager
def while_waiting(scope: Scope, record: Record) -> Iterator[None]:
    """Stop the attempt if the store fails, and record a wait that the job's own code cancels."""
    run = scope.run
    try:
        yield
    except (Fenced, StoreError) as error:
        run.recorder.lose(error)
        scope.abort(TAKEN)
    except asyncio.CancelledError as cancellation:
        if run.control.halt is None:
            # This also frees any signal that was delivered too late for the caller to see it.
            run.finish(record, outcomes.raised(run, cancellation) | {"cancelled": True})
        raise


def _settled(scope: Scope, record: Record, entry: Wait, prepare: Callable[[str], object] | None) -> Procedure[Any]:
    run, waiter = scope.run, scope.run.control.waiter
    with while_waiting(scope, record):
        yield from blocking(partial(run.save, scope))
        run.boundary("before-wait", record)
        if prepare:
            yield from blocking(partial(prepare, entry.key))
        result = yield from blocking(partial(waiter.take_ready, run.job, entry))
        if result is None and (entry.due_at is None or entry.due_at > time.time()):
            yield from waiter.wait(scope, entry)
            result = yield from blocking(partial(waiter.result_of, run.job.id, entry.key))
    # The next call syncs this. Until then, replay comes to the same outcome from the store.
    run.finish(record, {"result": codec.encode(result)})
    run.boundary("after-wait", record)
    scope.turns.note_return(scope, record)
    return result


def _matcher(arguments: codec.Tree) -> Callable[[Record], Match]:
    """Waits replay in order, since a duration may be computed anew. Arguments only tell concurrent waits apart."""
    earliest: list[Record] = []

    def match(record: Record) -> Match:
        earliest[:] = earliest or [record]
        concurrent = record.began < (earliest[0].ended or math.inf)
        return Match.SAME if concurrent and record.body.get("arguments") == arguments else Match.LIKE

    return match


def _failed_the_job(scope: Scope, record: Record) -> bool:
    """If its timeout ended the job and no later call was built on that, a resume waits again."""
    with scope.run.lock:
        beside = scope.run.journal.children[scope.key].values()
        return record.body.get("failed_job", False) and all(other.began < (record.ended or 0) for other in beside)
