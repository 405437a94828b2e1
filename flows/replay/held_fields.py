"""What a tool, or an object that a callback holds, keeps in its fields: a counter, a cart, a task's description.

Unlike a Flow, it may outlive its job and serve others. So a write is put back only where it finds what it found.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from functools import cache
from itertools import takewhile
from math import inf
from typing import Any

from crewledger.flows.replay import dispensable, patches
from crewledger.flows.replay.control import review
from crewledger.flows.replay.patches import Patch
from crewledger.flows.replay.reencoding import Allowance, Reencoder
from crewledger.flows.replay.run import note_held
from crewledger.flows.replay.scope import Scope, current_scope
from crewledger.flows.replay.writes import Holder, Snapshot, by_identity
from crewledger.receipts import codec

FieldsOf = Callable[[Any], dict[str, Any]]
IsSteered = Callable[[Any], bool]

_FIRST_USER = "_crewledger_first_user"
_UNSTORED, _REMADE = '{"$":"opaque"', codec.dumps(dispensable.REMADE)
#: A field that holds more values than this before a job has written to it is reference data, and is not watched.
_MOST_AT_FIRST = 20_000
#: Objects that all refer to each other would be encoded without end.
_MOST_LATER = 1_000_000


def attributes(subject: Any) -> dict[str, Any]:
    return {name: value for home in _homes(subject) for name, value in home.copy().items()}


def holders_for(scope: Scope, subjects: dict[str, Any], fields_of: FieldsOf, steered: IsSteered) -> tuple[Holder, ...]:
    """One holder for these objects, by their labels, that lasts as long as the run."""
    if not subjects:
        return ()
    key = tuple((label, id(subject)) for label, subject in subjects.items())
    with scope.run.lock:
        if key not in scope.run.field_holders:
            scope.run.field_holders[key] = _FieldHolder(scope, _Fields(subjects, fields_of), steered)
        return (scope.run.field_holders[key],)


def _homes(subject: Any) -> list[dict[str, Any]]:
    """Where an object keeps its attributes: its own, and pydantic's extra and private ones."""
    homes: list[dict[str, Any]] = [{}, {}, {}]
    for index, name in enumerate(("__dict__", "__pydantic_extra__", "__pydantic_private__")):
        # Not `getattr`, which would run the user's `__getattr__`.
        with suppress(AttributeError):
            homes[index] = home if type(home := object.__getattribute__(subject, name)) is dict else {}
    return homes


class _Fields(MutableMapping[str, Any]):
    """The fields of several objects, each under `label.field`."""

    def __init__(self, subjects: dict[str, Any], fields_of: FieldsOf) -> None:
        self.subjects, self._fields_of = subjects, fields_of

    def __iter__(self) -> Iterator[str]:
        return (f"{label}.{name}" for label, subject in self.subjects.items() for name in self._fields_of(subject))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> Any:
        home, name = self._home(key)
        return home[name]

    def __setitem__(self, key: str, value: Any) -> None:
        home, name = self._home(key)
        home[name] = value

    def __delitem__(self, key: str) -> None:
        home, name = self._home(key)
        del home[name]

    def _home(self, key: str) -> tuple[dict[str, Any], str]:
        label, _, name = key.rpartition(".")
        own, extra, private = _homes(subject := self.subjects[label])
        if name in private or name in getattr(type(subject), "__private_attributes__", ()):
            return private, name
        return extra if name in extra else own, name


class _Unwatched(list[Any]):
    """Takes the place of a field's value that is too large to look into, or that fails when looked at."""


class _FieldHolder(Holder):
    def __init__(self, scope: Scope, fields: _Fields, steered: IsSteered) -> None:
        super().__init__(fields, next(iter(fields.subjects.values())))
        self._scope, self._subjects, self._steered = scope, fields.subjects, steered
        note_held(
            scope.run, [*fields.subjects.values(), *(value for value in fields.values() if type(value) is not str)]
        )
        self._unwatched: dict[str, _Unwatched] = {}
        self._most, self._allowance = _MOST_AT_FIRST, Allowance()
        self._encoder = Reencoder(self._allowance)
        attempt = (scope.run.job.id, scope.run.job.attempt)
        #: The objects that are known not to have served another attempt.
        self._unused = {
            label
            for label, subject in fields.subjects.items()
            if (private := _homes(subject)[-1]) and private.setdefault(_FIRST_USER, attempt) == attempt
        }
        #: Places that replay may write to. Calls that ran side by side each saw them at another moment.
        self._in_step: set[tuple[str, ...]] = set()

    def snapshot(self) -> Snapshot:
        values, most, self._most = dict(self.values), self._most, _MOST_LATER
        values |= {name: mark for name, mark in self._unwatched.items() if values.get(name) is mark[0]}
        self._allowance.left = most
        with suppress(Exception):
            return self.snapshot_of(values)
        for name, value in values.items():
            self._allowance.left = most
            try:
                self._encode(value, self.stand_in)
            except Exception:
                values[name] = self._unwatched[name] = _Unwatched([value])
        self._allowance.left = inf
        return self.snapshot_of(values)

    def stand_in(self, value: Any) -> codec.Tree:
        tree = by_identity(value, self.home, self._encode)
        return tree | dispensable.REMADE if dispensable.is_remade(value, self.home) else tree

    def _encode(self, value: Any, stand_in: Callable[[Any], codec.Tree]) -> codec.Tree:
        return Reencoder(self._allowance).encode(value, stand_in).tree

    def to_record(self, since: Snapshot, patch: Patch) -> dict[str, Any]:
        patch = list(dispensable.without_credentials(list(filter(self._is_this_jobs, patch)), self._scope.run.scrub))
        return {"patch": patch, "found": _digests(since, patch)}

    def to_put_back(self, part: dict[str, Any]) -> Patch:
        recorded = [
            (op, found)
            for op, found in zip(part["patch"], part["found"], strict=True)
            if self._has_a_place(op) and self._is_this_jobs(op)
        ]
        if unsure := [(op, found) for op, found in recorded if not self._is_in_step(op)]:
            now = _digests(self.snapshot(), [op for op, _ in unsure])
            for (op, found), digest in zip(unsure, now, strict=True):
                if digest == found or self._harms_no_other_job(op):
                    self._in_step.add(_place(op))
        patch = [op for op, _ in recorded if self._is_in_step(op)]
        lost = [op for op in patch if _UNSTORED in codec.dumps(op)]
        for op in lost:
            self._stop_unless_dispensable(op)
        bereft = set(map(_label, lost))
        return [op for op in patch if op not in lost and not (_label(op) in bereft and dispensable.vouches_for_one(op))]

    def _has_a_place(self, op: list[Any]) -> bool:
        """What it wrote into may be missing here: a client that was not put back, or a cache that another job began."""
        with suppress(LookupError, AttributeError, TypeError):
            written = self.at(op[1][:-1] if op[0] in ("set", "del") else op[1])
            return written is not None and _label(op) in self._subjects
        return False

    def _is_this_jobs(self, op: list[Any]) -> bool:
        """There is no telling which of the jobs that hold an object at the same time has changed it."""
        shared = self._scope.run.shared
        replaces_field = op[0] in ("set", "del") and len(op[1]) == 1
        return id(self._subjects[_label(op)]) not in shared and (
            replaces_field or id(self.values.get(op[1][0])) not in shared
        )

    def _is_in_step(self, op: list[Any]) -> bool:
        place = _place(op)
        return any(place[: depth + 1] in self._in_step for depth in range(len(place)))

    def _harms_no_other_job(self, op: list[Any]) -> bool:
        """A new object's fields are this job's, but the objects in them may still be shared."""
        if _label(op) not in self._unused:
            return False
        if op[0] == "tail":
            with suppress(LookupError, AttributeError, TypeError):
                return bool(len(self.at(op[1])) <= op[2])
        return op[0] in ("set", "del") and len(op[1]) == 1

    def _stop_unless_dispensable(self, op: list[Any]) -> None:
        """A tool that finds its connection missing opens another. Any other value may have been its data."""
        text, field = codec.dumps(op), op[1][0]
        waiver = f"field {field}"
        remade = 0 if self._steered(self._subjects[_label(op)]) else text.count(_REMADE)
        if text.count(_UNSTORED) > remade and waiver not in self._scope.run.job.waived:
            message = (
                f"skipped work left a value in the field {field} that cannot be stored; "
                "resume the job to go on without it, or fork from before that work"
            )
            (current_scope.get() or self._scope).abort(review("UnstorableValue", message, waiver=waiver))


def _place(op: list[Any]) -> tuple[str, ...]:
    """Where an operation writes. The items of a list are one place."""
    path: patches.Path = op[1]
    return tuple(map(str, takewhile(lambda part: isinstance(part, str), path)))


def _digests(snapshot: Snapshot, patch: Patch) -> list[str]:
    """Of what each operation finds. A list that is only added to is known by its length and its last item."""

    @cache
    def digest(place: tuple[str, ...], grows: bool) -> str:
        tree = snapshot.part(list(place))
        return codec.digest(patches.unwatched([len(tree), tree[-1:]] if grows and type(tree) is list else tree))

    return [digest(_place(op), op[0] == "tail" and len(_place(op)) == len(op[1])) for op in patch]


def _label(op: list[Any]) -> str:
    return str(op[1][0]).rpartition(".")[0]
