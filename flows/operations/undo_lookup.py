"""Finding an effect's undo, and the object that it is a method of, in a process that did not perform the effect."""

from __future__ import annotations

import contextvars
import gc
import importlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import dropwhile
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.engine.calls.undo_plans import UndoPlan, class_name, name_of
from crewledger.flows.engine.contact.facts import contact_of
from crewledger.flows.engine.journal.index import Journal, Match
from crewledger.flows.engine.matching.identity import Identity, is_known_by_its_scope, own_fields
from crewledger.flows.engine.scopes.control import TAKEN, UNCHECKED
from crewledger.flows.engine.users_code import is_users_function, is_users_module, names_in
from crewledger.flows.model.job import JobState
from crewledger.flows.model.views import JobError
from crewledger.flows.operations import batch, replay, run
from crewledger.flows.operations.work import Work, perform
from crewledger.flows.registry.entries import Registry
from crewledger.flows.service import redo
from crewledger.flows.store.records import PLAIN_CODE, Record, enclosing
from crewledger.flows.store.stores import Stores
from crewledger.receipts import NotApplied, Receipt, codec

_MOST_OBJECTS = 500_000
_REPLAY_SECONDS = 60.0
_HOLDERS = (
    dict,
    list,
    tuple,
    set,
    frozenset,
    deque,
    partial,
    MethodType,
    CellType,
    staticmethod,
    classmethod,
    property,
)
_REPLAYABLE = {"run": run.run, "batch_run": batch.batch_run, "replay": replay.replay}


class Lookup:
    """Looks among what the job's crew or Flow can reach. Raises `NotApplied` where it would have to guess."""

    def __init__(self, job: JobState, stores: Stores, registry: Registry) -> None:
        self._job, self._stores, self._crew_id = job, stores, job.crew_id
        current = registry.entry(self._crew_id)
        self.entry = current.at_version(job.version) or current
        self._registry = registry.with_entry(self._crew_id, self.entry)
        self._reach: dict[int, tuple[Any, list[Any]]] = {}
        #: The crews and Flows that the replay has kicked off, by the keys of their records.
        self._kicked_off: dict[str, Any] = {}
        self._functions: dict[tuple[str, str], Callable[..., Any]] = {}

    def function(self, name: str, plan: UndoPlan, effect: Receipt) -> Callable[..., Any]:
        if (name, effect.name) not in self._functions:
            self._functions[name, effect.name] = self._find_function(name, plan, effect)
        return self._functions[name, effect.name]

    def receiver(self, plan: UndoPlan, effect: Receipt, payload: codec.Tree, arguments: dict[str, Any]) -> Any:
        """The object as replay leaves it, or else a copy from its stored fields."""
        wanted = plan.receiver
        assert wanted
        target, around = self._replayed, list(enclosing(effect.call_key or ""))
        kicked_off = [self._kicked_off[key] for key in around if key in self._kicked_off]
        # A Flow or a @CrewBase object has no identity of its own, so it is known by the kickoff that the effect was in.
        for subject in kicked_off:
            owners = (x for x in self._reachable(subject) if class_name(type(x)) == wanted.class_name)
            if len(found := _distinct(filter(is_known_by_its_scope, owners))) == 1 and not wanted.is_class:
                return found[0]
            if class_name(type(subject)) == wanted.class_name and is_known_by_its_scope(subject):
                return subject
        reach = [each for root in (*kicked_off, target, *self._module(plan)) for each in self._reachable(root)]
        classes = _distinct(x for x in reach if issubclass(type(x), type) and class_name(x) == wanted.class_name)
        if wanted.is_class and len(classes) == 1:
            return classes[0]
        # The journal knows which fields the effect changed. A crash may have left only the receipt.
        recorded = self._journal.records.get(effect.call_key or "")
        recorded = recorded or Record(0, "", "effect", effect.name, 0, 0, body={"arguments": payload})
        fits: dict[Match, list[Any]] = {fit: [] for fit in Match}
        for each in _distinct(x for x in reach if class_name(type(x)) == wanted.class_name):
            if not is_known_by_its_scope(each):
                fits[Identity(self._journal, arguments, each).match(recorded)].append(each)
        best = fits[Match.SAME] or fits[Match.LIKE]
        if len(best) == 1 or (fits[Match.SAME] and wanted.fields is not None):
            return best[0]
        if wanted.fields is not None and not best:
            fields = {name: codec.decode(tree) for name, tree in wanted.fields.items()}
            filled = [name for name, value in fields.items() if type(value) not in (list, dict, set) or value]
            # Other code may have filled the lists and tables that were empty then.
            alike = [x for x in fits[Match.NO] if all(own_fields(x).get(name) == fields[name] for name in filled)]
            if len(alike) == 1:
                return alike[0]
            if len(classes) == 1 and not Identity.changed_receiver(recorded):
                return _rebuilt(classes[0], fields)
        raise NotApplied(
            f"{plan.name!r} takes the {wanted.class_name} that {effect.name!r} was called on, which cannot be found "
            "or made again; let it take only the effect's arguments and result"
        )

    def _find_function(self, name: str, plan: UndoPlan, effect: Receipt) -> Callable[..., Any]:
        for root in self._roots(plan, name):
            found = self._named(root, name)
            if len(found) > 1:
                # One definition may serve several tools.
                tools = (x for x in self._reachable(root) if issubclass(type(x), BaseModel))
                own = (tool for tool in tools if vars(tool).get("name") == effect.name)
                found = _distinct(each for tool in own for each in self._named(tool, name)) or found
            if len(found) > 1:
                raise NotApplied(f"several functions are {name}, and nothing says which undoes {effect.name!r}")
            if found:
                return found[0]  # type: ignore[no-any-return]
        raise NotApplied(f"the code of {self._crew_id!r} no longer has the function {name}; put it back")

    def _roots(self, plan: UndoPlan, name: str) -> Iterator[Any]:
        """The crew is built only if it has to be, since its factory may be what fails."""
        if "<locals>" not in name:
            yield from self._module(plan)
        yield self._replayed if plan.receiver else self._built
        yield self.entry.target
        yield from self._module(plan)

    def _module(self, plan: UndoPlan) -> list[ModuleType]:
        with suppress(ImportError):
            return [importlib.import_module(plan.module)] if plan.module else []
        return []

    def _named(self, root: Any, name: str) -> list[Any]:
        reach = self._reachable(root)
        declared = (x.compensate for x in reach if type(x) is CallPolicy and x.compensate)
        if found := _distinct(each for each in declared if name_of(each) == name):
            return found
        functions = _distinct(x for x in reach if type(x) is FunctionType and name_of(x) == name)
        wrapped = {id(getattr(each, "__wrapped__", None)) for each in functions}
        return [each for each in functions if id(each) not in wrapped]

    def _reachable(self, root: Any) -> list[Any]:
        if id(root) not in self._reach:
            seen, found = {id(root)}, [root]
            for value in found:
                inside = vars(value).values() if value is root and type(value) is ModuleType else _inside(value)
                for each in list(inside):
                    if id(each) not in seen and type(each) not in (str, int, float, bytes):
                        seen.add(id(each))
                        found.append(each)
                if len(found) > _MOST_OBJECTS:
                    break
            self._reach[id(root)] = root, found
        return self._reach[id(root)][1]

    def _reopen_outer_work(self, journal: Journal) -> None:
        """Replay skips a finished step or item, and so would not make the crew or Flow that was kicked off in it."""
        for effect in self._stores.ledger.undoable(self._job.id):
            if effect.undo_json and UndoPlan.model_validate_json(effect.undo_json).receiver:
                around = filter(None, map(journal.records.get, enclosing(effect.call_key or "")))
                for outer in dropwhile(lambda record: record.kind not in ("flow", "crew"), around):
                    if outer.kind in ("item", *PLAIN_CODE) and outer.finished and not contact_of(outer):
                        redo.reopen(outer)

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._stores.records(self._job), [])

    @cached_property
    def _built(self) -> Any:
        return self._registry.build(self._crew_id)

    @cached_property
    def _replayed(self) -> Any:
        """The crew or Flow after a dry run, which puts back what the job had written to it and does nothing new."""
        if not (operation := _REPLAYABLE.get(self._job.operation)):
            return self._built
        targets: list[Any] = []
        errors: list[JobError | None] = []
        dry = Attempt(self._stores, self._job.action_id)

        def keep_target(work: Work) -> dict[str, Any]:
            targets.append(work.target)
            work.scope.run.kicked_off = self._kicked_off
            self._reopen_outer_work(work.scope.run.journal)
            return operation(work)

        def replay_job() -> None:
            job = self._job.model_copy(update={"version": self.entry.version})
            errors.append(
                dry.dry_run(job, lambda scope, given: perform(keep_target, scope, given, dry, self._registry))
            )

        thread = threading.Thread(target=contextvars.Context().run, args=(replay_job,), daemon=True)
        thread.start()
        thread.join(_REPLAY_SECONDS)
        dry.control.stop(TAKEN)
        error = errors[0] if errors else JobError(type=UNCHECKED, message="its replay did not end")
        if error and (not targets or error.type == UNCHECKED or error.failure_class == "incompatible_state"):
            raise NotApplied(f"the undo takes `self`, and the job's objects cannot be made again: {error.message}")
        return targets[0]


def _inside(value: Any) -> Iterable[Any]:
    """What an object refers to, without running any of its code. Libraries other than CrewAI are not entered."""
    kind = type(value)
    if kind is FunctionType:
        named = names_in(value.__code__).mentioned if is_users_function(value) else ()
        defaults = (value.__defaults__, value.__kwdefaults__)
        return (*(value.__closure__ or ()), *vars(value).values(), *defaults, *map(value.__globals__.get, named))
    if kind is ModuleType:
        return vars(value).values() if is_users_module(value.__name__) else ()
    if issubclass(kind, type):
        return (*vars(value).values(), *value.__bases__) if is_users_module(str(value.__module__)) else ()
    module = str(kind.__module__)
    if issubclass(kind, (*_HOLDERS, CallPolicy)) or module.startswith(("crewai.", "crewai_tools.")):
        return (*gc.get_referents(value), kind)
    return (*gc.get_referents(value), kind) if is_users_module(module) else ()


def _distinct(values: Iterable[Any]) -> list[Any]:
    """Each look-up of a method makes a new object, so those are told apart by what they are bound to."""
    by_identity = {(id(x.__func__), id(x.__self__)) if type(x) is MethodType else id(x): x for x in values}
    return list(by_identity.values())


def _rebuilt(kind: type, fields: dict[str, Any]) -> Any:
    if issubclass(kind, BaseModel):
        made: Any = kind.model_construct(**{name: fields[name] for name in fields if name in kind.model_fields})
    else:
        made = object.__new__(kind)
    for name, value in fields.items():
        codec.set_member(made, name, value)
    return made
