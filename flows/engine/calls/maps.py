"""`map`: a call that stores inputs for child jobs, waits for those, and records their outputs.

The call itself starts nothing. `service.children` does, for as long as the job lists the wait.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

from crewledger.flows.engine.calls import outcomes, recorded
from crewledger.flows.engine.calls.waits import while_waiting
from crewledger.flows.engine.matching.current_time import mentions_current_time
from crewledger.flows.engine.recovery.fresh_values import hold_if_replay_would_differ
from crewledger.flows.engine.scopes.control import Halt
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model import children, gateway_json
from crewledger.flows.model.children import IN_LINE, ChildFailed, Item, Map
from crewledger.flows.model.errors import InvalidRequest, TooLarge, UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.request import checked_id, checked_input
from crewledger.flows.model.views import JobError
from crewledger.flows.model.waits import Wait
from crewledger.flows.store import family_changes
from crewledger.flows.store.family import Family, outputs
from crewledger.flows.store.records import PLAIN_CODE, Record
from crewledger.receipts import codec
from crewledger.receipts.db.database import Transaction
from crewledger.receipts.support.errors import Fenced
from crewledger.receipts.support.procedure import Procedure, blocking

Output = dict[str, Any]
_NAMED_FAILURES = 5
_RANDOM_ID = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}")


@dataclass
class _Ending:
    map: Map
    failed: list[Item]
    #: Why children were left unstarted.
    overspent: JobError | None


def map_call(scope: Scope, crew_id: str, inputs: Iterable[Output], concurrency: int) -> Procedure[list[Output]]:
    run = scope.run
    _check(run, crew_id, concurrency)
    if not (texts := _checked_inputs(run, inputs)):
        return []
    whole, name = "\n".join([crew_id, *texts]), f"map {crew_id}"
    stem = f"{recorded.slug(name)}.{hashlib.sha256(whole.encode()).hexdigest()[:20]}"
    key, record = yield from scope.locate("wait", stem, name)
    if _RANDOM_ID.search(whole) or mentions_current_time(whole, run.journal.opened_at):
        why = f"the inputs of {name!r} hold an id or a time that replay might make anew"
        run.journal.unmatchable.setdefault(scope.key, why)
    if record and run.journal.replays(record):
        replayed: list[Output] = outcomes.replay(scope, record)
        return replayed
    hold_if_replay_would_differ(scope, "jobs")
    map_id = children.map_id_of(run.job, key)
    if record is None or record.finished or not record.attempt:
        # As it has `happened`, a replay that comes here with other inputs stops, and starts no second set of children.
        arguments = {"inputs": len(texts), "concurrency": concurrency}
        record = run.begin(key, "wait", name, ref=map_id, arguments=arguments, happened=True)
    wanted = Map(map_id=map_id, crew_id=crew_id, concurrency=concurrency, budget=run.limits.for_children())
    with while_waiting(scope, record):
        ending = yield from _wait(scope, record, wanted, texts)
        if ending.overspent:
            scope.abort(Halt("failed", error=ending.overspent))
        return (yield from _conclude(scope, record, ending, len(texts)))


def _wait(scope: Scope, record: Record, wanted: Map, texts: list[str]) -> Procedure[_Ending]:
    run = scope.run
    step = next((outer.record.name for outer in scope.lineage() if outer.record and outer.kind in PLAIN_CODE), None)
    yield from blocking(partial(run.save, scope))
    run.boundary("before-wait", record)
    rounds = count()
    while not (ending := (yield from blocking(partial(_look, run, wanted, texts)))):
        key = f"{wanted.map_id}_{run.job.attempt}_{next(rounds)}"
        entry = Wait.of("jobs", key, step=step, crew_id=wanted.crew_id, count=len(texts), due_at=None)
        yield from run.control.waiter.wait(scope, entry)
    return ending


def _look(run: Run, wanted: Map, texts: list[str]) -> _Ending | None:
    """Store the map if it is new, take in what its children have spent, and say how it has ended, if it has."""
    ending = None

    def look(job: JobState, transaction: Transaction) -> None:
        nonlocal ending
        if job.fence != run.job.fence:
            raise Fenced(f"job {job.id} has been stopped or taken over")
        family = Family(transaction, job)
        if wanted.map_id not in family.maps:
            family.add(wanted.model_copy(deep=True), texts)
        own = family.maps[wanted.map_id]
        own.budget, own.concurrency = wanted.budget, wanted.concurrency
        family.catch_up()
        family.save()
        family_changes.note(transaction, job.action_id)
        overspent = family.overspent(own) if own.count(*IN_LINE) else None
        ending = _Ending(own, family.items(own.map_id, "failed"), overspent) if family.is_over(own) else None

    # Calls beside this one look in turn, so that an older count never replaces a newer.
    with run.work.counting_children:
        if total := run.states.change(run.job.action_id, "children", look).children:
            with run.lock:
                run.job.count_children(total)
    return ending


def _conclude(scope: Scope, record: Record, ending: _Ending, size: int) -> Procedure[list[Output]]:
    run, own = scope.run, ending.map
    if own.output_bytes > children.MAX_OUTPUTS_BYTES:
        message = f"the outputs of {record.name!r} are over {children.MAX_OUTPUTS_BYTES} bytes; its children hold them"
        scope.abort(Halt("failed", error=JobError(type=TooLarge.__name__, message=message)))
    found = yield from blocking(partial(outputs, run.states.database, own.map_id))
    ordered = [found.get(position) for position in range(size)]
    error = _failure(own, ending.failed, ordered) if ending.failed else None
    if error:
        run.finish(record, outcomes.raised(run, error))
    else:
        # A fork counts what its records have used.
        cost = None if own.spent.has_unknown_cost else own.spent.cost
        run.finish(record, {"result": codec.encode(ordered), "usage": own.spent.usage.model_dump(), "cost": cost})
    run.boundary("after-wait", record)
    scope.turns.note_return(scope, record)
    if error:
        raise error
    return [found[position] for position in range(size)]


def _failure(own: Map, failed: list[Item], ordered: list[Output | None]) -> ChildFailed:
    errors = [item.error for item in failed if item.error]
    named = [f"{item.action_id!r} (input {item.position}: {item.error and item.error.message})" for item in failed]
    more = f" and {len(failed) - _NAMED_FAILURES} more" if len(failed) > _NAMED_FAILURES else ""
    resumable = all(error.resumable for error in errors)
    advice = "resume this job to run only those again" if resumable else "fork this job to go on with new ones"
    classes = {error.failure_class for error in errors}
    return ChildFailed(
        f"{len(failed)} of {len(ordered)} child jobs of {own.crew_id!r} did not complete: "
        f"{', '.join(named[:_NAMED_FAILURES])}{more}; {advice}",
        [item.action_id for item in failed],
        ordered,
        classes.pop() if len(classes) == 1 else "permanent",
        resumable,
    )


def _check(run: Run, crew_id: str, concurrency: int) -> None:
    job = run.job
    # A crew that the caller may not reach is refused in the same words as one that does not exist.
    known = [each for each in run.crew_ids if job.may_reach(each)]
    if checked_id(crew_id, "the crew_id of map()") not in known:
        raise UnknownId(f"map() found no crew with the id {crew_id!r}; this job can start {', '.join(known)}")
    if type(concurrency) is not int or concurrency < 1:
        raise InvalidRequest(f"the concurrency of map() must be a whole number of at least 1, not {concurrency!r}")


def _checked_inputs(run: Run, inputs: Iterable[Output]) -> list[str]:
    """As JSON, so that later changes to the caller's objects reach no child."""
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        raise InvalidRequest(
            f"the inputs of map() are a list with one dict for each child, not a {type(inputs).__name__}"
        )
    given = list(islice(inputs, children.MAX_CHILDREN + 1))
    if len(given) > children.MAX_CHILDREN:
        raise TooLarge(f"map() takes at most {children.MAX_CHILDREN} inputs; split them over several calls")
    if given and run.job.depth >= children.MAX_DEPTH:
        raise InvalidRequest(f"child jobs nest at most {children.MAX_DEPTH} deep, so this one cannot call map()")
    texts, size = [], 0
    for position, each in enumerate(given):
        try:
            texts.append(gateway_json.dumps(checked_input(each)))
        except InvalidRequest as refusal:
            raise type(refusal)(f"map() cannot take inputs[{position}]: {refusal}") from None
        if (size := size + len(texts[-1])) > children.MAX_INPUTS_BYTES:
            raise TooLarge(f"the inputs of map() are over {children.MAX_INPUTS_BYTES} bytes; pass references instead")
        # A Flow loads the state that its input `id` names.
        if run.job.caller_crews is not None and "id" in each:
            owner = run.states.crew_of("state_id", str(each["id"]))
            if owner and not run.job.may_reach(owner):
                raise UnknownId(f"map() cannot take inputs[{position}]: no Flow state has its id")
    return texts
