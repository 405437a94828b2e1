"""What a tool, or an object that a callback holds, keeps in its fields: a counter, a cart, a task's description.

Unlike a Flow, it may outlive its job and serve others. So a write is put back only where it finds what it found.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydantic import SecretBytes, SecretStr

from crewledger.flows.replay import patches
from crewledger.flows.replay.control import review
from crewledger.flows.replay.patches import Patch
from crewledger.flows.replay.scope import Scope, current_scope
from crewledger.flows.replay.writes import Holder, Snapshot
from crewledger.receipts import codec

FieldsOf = Callable[[Any], dict[str, Any]]

_FIRST_USER = "_crewledger_first_user"
_UNSTORED, _CONNECTION = '{"$":"opaque"', "<connection>"


def attributes(subject: Any) -> dict[str, Any]:
    return {name: value for home in _homes(subject) for name, value in home.copy().items()}


def holders_for(scope: Scope, subjects: dict[str, Any], fields_of: FieldsOf) -> tuple[Holder, ...]:
    """One holder for these objects, by their labels, that lasts as long as the run."""
    if not subjects:
        return ()
    key = tuple((label, id(subject)) for label, subject in subjects.items())
    with scope.run.lock:
        if key not in scope.run.field_holders:
            scope.run.field_holders[key] = _FieldHolder(scope, _Fields(subjects, fields_of))
        return (scope.run.field_holders[key],)


def _homes(subject: Any) -> list[dict[str, Any]]:
    """Where an object keeps its attributes: its own, and pydantic's extra and private ones."""
    homes = (getattr(subject, name, None) for name in ("__dict__", "__pydantic_extra__", "__pydantic_private__"))
    return [home if type(home) is dict else {} for home in homes]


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
        if name in private or name in getattr(subject, "__private_attributes__", ()):
            return private, name
        return extra if name in extra else own, name


class _FieldHolder(Holder):
    def __init__(self, scope: Scope, fields: _Fields) -> None:
        super().__init__(fields, next(iter(fields.subjects.values())))
        self._scope, self._subjects = scope, fields.subjects
        attempt = (scope.run.job.id, scope.run.job.attempt)
        #: The objects that are known not to have served another attempt.
        self._unused = {
            label
            for label, subject in fields.subjects.items()
            if (private := _homes(subject)[-1]) and private.setdefault(_FIRST_USER, attempt) == attempt
        }
        #: Places that replay may write to. Calls that ran side by side each saw them at another moment.
        self._in_step: set[tuple[str, ...]] = set()

    def stand_in(self, value: Any) -> codec.Tree:
        return super().stand_in(value) | ({"v": _CONNECTION} if _is_connection(value) else {})

    def to_record(self, since: Snapshot, patch: Patch) -> dict[str, Any]:
        scrub = self._scope.run.scrub
        # A provider key is never stored. The tool is left to fetch it again, as it does a connection.
        key = codec.opaque(None) | {"v": _CONNECTION}
        patch = [op if scrub(text := codec.dumps(op)) == text else [*op[:-1], key] for op in patch]
        found = _digests(since, patch)
        return {"patch": patch, "found": [found[_place(op)] for op in patch]}

    def to_put_back(self, part: dict[str, Any]) -> Patch:
        recorded = [
            pair for pair in zip(part["patch"], part["found"], strict=True) if _label(pair[0]) in self._subjects
        ]
        if unsure := [(op, found) for op, found in recorded if not self._is_in_step(op)]:
            now = _digests(self.snapshot(), [op for op, _ in unsure])
            fitting = (op for op, found in unsure if now[_place(op)] == found or self._harms_no_other_job(op))
            self._in_step.update(map(_place, fitting))
        patch = [op for op, _ in recorded if self._is_in_step(op)]
        lost = [op for op in patch if _UNSTORED in codec.dumps(op)]
        for op in lost:
            self._stop_unless_dispensable(op)
        # A private flag that was raised along with such a value says that the tool has it.
        bereft = set(map(_label, lost))
        return [op for op in patch if op not in lost and not (_label(op) in bereft and _raises_private_flag(op))]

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
        if text.count(_UNSTORED) > text.count(_CONNECTION) and waiver not in self._scope.run.job.waived:
            message = (
                f"skipped work left a value in the field {field} that cannot be stored; "
                "resume the job to go on without it, or fork from before that work"
            )
            (current_scope.get() or self._scope).abort(review("UnstorableValue", message, waiver=waiver))


def _is_connection(value: Any) -> bool:
    kind = type(value)
    if hasattr(kind, "__next__") or hasattr(kind, "__anext__"):
        # A generator or a cursor can be closed too, but a new one would start from the beginning.
        return False
    closes = any(hasattr(kind, name) for name in ("close", "aclose", "__exit__", "__aexit__"))
    return closes or kind.__name__.endswith("Client") or kind in (SecretStr, SecretBytes)


def _place(op: list[Any]) -> tuple[str, ...]:
    """Where an operation writes. The items of a list are one place."""
    path: patches.Path = op[1]
    return tuple(map(str, takewhile(lambda part: isinstance(part, str), path)))


def _digests(snapshot: Snapshot, patch: Patch) -> dict[tuple[str, ...], str]:
    return {place: snapshot.digest(list(place)) for place in set(map(_place, patch))}


def _label(op: list[Any]) -> str:
    return str(op[1][0]).rpartition(".")[0]


def _raises_private_flag(op: list[Any]) -> bool:
    return op[0] == "set" and op[2] is True and str(op[1][-1]).rpartition(".")[2].startswith("_")
