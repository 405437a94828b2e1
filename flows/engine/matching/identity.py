"""What makes one call of a tool or an effect the same as another.

Arguments that can be stored count by their payload's hash. The receiver of a method, and each argument that cannot be
stored, count field by field: a field that calls are seen to change, such as a counter, may then be left out.
"""

from __future__ import annotations

import json
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from crewledger.flows.engine.journal.index import Journal, Match
from crewledger.flows.engine.matching import contents
from crewledger.flows.engine.matching.current_time import is_current_timestamp, mentions_current_time
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record
from crewledger.receipts import Receipt, codec

_RECEIVER = "receiver"
#: What else a payload's hash leaves out: the names of classes, and the attributes of dataclasses that are no fields.
_CLASSES, _UNDECLARED = "classes", "undeclared"
#: How many values are read for one field. A receiver's larger field is left out, and a larger argument matches nothing.
_BUDGET = {True: 2_000, False: 1_000_000}
_NUMBER = "n"

#: By class: the fields that a call has changed in this process.
_changing: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()
#: The same, by the name of the class, for the calls in a journal.
_changed_earlier: WeakKeyDictionary[Journal, dict[str, set[str]]] = WeakKeyDictionary()


@dataclass
class _Object:
    """A receiver, or an argument that cannot be stored."""

    value: Any
    is_receiver: bool
    since: float
    credentials: list[Any] = field(default_factory=list)
    #: Digests of its fields when the call began, and when it ended.
    before: dict[str, str] = field(default_factory=dict)
    after: dict[str, str] | None = None
    readable: bool = True

    def read(self) -> dict[str, str]:
        reader = contents.Reader(_BUDGET[self.is_receiver], thorough=not self.is_receiver)
        digests = {}
        for name, part in reader.without_credentials(self._fields()).items():
            try:
                digest = reader.digest(part, self.value if name else None)
                digests[name] = _NUMBER + digest if type(part) in (int, float) else digest
            except contents.Unknowable:
                if not self.is_receiver:
                    digests[name], self.readable = uuid.uuid4().hex, False
        self.credentials = self.credentials or reader.credentials
        return digests

    def agrees(self, other: dict[str, str], changing: set[str]) -> bool:
        """Whether the fields are equal, apart from `changing` ones. Of an argument, only numbers may change."""
        names = self.before.keys() & other.keys() if self.is_receiver else self.before.keys() | other.keys()
        return all(
            self.before.get(name) == other.get(name)
            or (name in changing and (self.is_receiver or other.get(name, _NUMBER).startswith(_NUMBER)))
            for name in names
        )

    def repeats(self, other: _Object) -> bool:
        """Whether this is the object of an earlier call in the same attempt, or an equal one."""
        if self.value is other.value and (not self.readable or self.agrees(other.before, self.changing)):
            return True
        alike = self.before in (other.before, other.after) or self.after == other.before
        return alike and (self.value is other.value or self.credentials == other.credentials)

    @property
    def changing(self) -> set[str]:
        return _changing.get(type(self.value), set())

    def _fields(self) -> dict[str, Any]:
        value = self.value
        if self.is_receiver:
            return {name: part for name, part in own_fields(value).items() if not self._is_time_of_creation(part)}
        if hasattr(type(value), "get_secret_value"):
            return {"": contents.secret_digest(value.get_secret_value())}
        own = None if contents.is_resource(value) else contents.attributes(value)
        return {"": value} if own is None else own

    def _is_time_of_creation(self, part: Any) -> bool:
        with suppress(ValueError, OverflowError, OSError):
            seconds = part.timestamp() if type(part) is datetime else part
            return type(seconds) is float and is_current_timestamp(seconds, self.since)
        return False


class _Encoder(codec.Encoder):
    """Also collects what a payload's hash leaves out."""

    def __init__(self) -> None:
        super().__init__(finite=False, stand_in=self._keep)
        self.unstorable: list[Any] = []
        self.classes: set[str] = set()
        self.undeclared: list[codec.Tree] = []

    def instance(self, value: Any, kind: type) -> codec.Tree:
        tree = super().instance(value, kind)
        if type(tree) is dict and "class" in tree and tree[codec.FORM] in ("model", "dataclass", "enum", "namedtuple"):
            self.classes.add(kind.__name__)
            # A cached property follows from the fields, and may or may not have been read yet.
            names = [name for name in tree.get("undeclared", ()) if not hasattr(getattr(kind, name, None), "__get__")]
            self.undeclared += [tree["v"][name] for name in names]
        return tree

    def _keep(self, value: Any) -> codec.Tree:
        self.unstorable.append(value)
        return codec.opaque(value)


class Identity:
    """A call's arguments and receiver. Two identities are equal if one call repeats the other in an attempt."""

    def __init__(self, journal: Journal, arguments: Any, receiver: Any = None, context: Any = None) -> None:
        self._journal, self._arguments = journal, arguments
        #: Digests of the receiver's credentials and of the function's closure. The record keeps them.
        self.context: dict[str, str] = context or {}
        encoder = _Encoder()
        tree = encoder.tree(arguments)
        self.payload_hash = codec.digest(tree)
        self._objects = {str(n): _Object(each, False, journal.opened_at) for n, each in enumerate(encoder.unstorable)}
        if receiver is not None and not is_known_by_its_scope(receiver):
            self._objects[_RECEIVER] = _Object(receiver, True, journal.opened_at)
        self._stored: dict[str, Any] = {_CLASSES: sorted(encoder.classes)} if encoder.classes else {}
        if encoder.undeclared:
            self._stored[_UNDECLARED] = codec.digest(encoder.undeclared)[:16]
        for label, each in list(self._objects.items()):
            each.before = each.read()
            if each.is_receiver and not (each.before or each.credentials) and _crewai_base(type(each.value)):
                del self._objects[label]
                continue
            name = each.value.__name__ if isinstance(each.value, type) else type(each.value).__name__
            self._stored[label] = {"type": name, "fields": each.before, "changing": sorted(each.changing)}
        #: What the record and the receipt keep. It reads, and hashes, as the arguments alone.
        self.payload: codec.Tree = {codec.FORM: "call", "v": tree, "objects": self._stored} if self._stored else tree

    def body(self) -> RecordBody:
        """What a record of this call begins with."""
        return {"arguments": self.payload, "context": self.context} if self.context else {"arguments": self.payload}

    def __hash__(self) -> int:
        return hash(self.payload_hash)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Identity)
            and (self.payload_hash, self._stored.get(_CLASSES)) == (other.payload_hash, other._stored.get(_CLASSES))
            and self._objects.keys() == other._objects.keys()
            and all(each.repeats(other._objects[label]) for label, each in self._objects.items())
        )

    def note_if_unmatchable(self, scope: str, record: Record) -> None:
        """If another attempt might not recognise this call, note that, so that the job waits in place."""
        if not all(each.readable for each in self._objects.values()):
            why = "an argument that replay could not recognise"
        elif record.kind == "effect" and mentions_current_time(codec.dumps(self.payload), self._journal.opened_at):
            why = "the current time, which replay might read anew"
        else:
            return
        self._journal.unmatchable.setdefault(scope, f"{record.kind} {record.name!r} took {why}")

    def text(self) -> str:
        """The whole identity as text, so that a kickoff's inputs can be compared as a prompt is."""
        rest = [*map(self._stored.get, (_CLASSES, _UNDECLARED)), *(each.before for each in self._objects.values())]
        return codec.canonical(self.payload) + (codec.digest(rest) if self._stored else "")

    def hash_in_format_1(self) -> str:
        return codec.digest(codec.encode_as_format_1(self._arguments))

    def note_changes(self) -> None:
        """The call has ended. Its record, which holds `payload`, is yet to be saved."""
        for label, each in self._objects.items():
            each.after = after = each.read()
            changed = {name for name in each.before.keys() | after.keys() if each.before.get(name) != after.get(name)}
            if changed and each.readable:
                _changing[type(each.value)] = each.changing | changed
                self._stored[label]["changing"] = sorted(each.changing)

    def match(self, record: Record) -> Match:
        """For a record that has this call's name and payload hash."""
        match = self._compare(record.body.get("arguments"), whole=True)
        return min(match, Match.LIKE) if self.differs_in_context(record) else match

    @staticmethod
    def changed_receiver(record: Record) -> bool:
        """Whether calls were seen to change the object that the recorded call was made on."""
        return bool((_objects_in(record.body.get("arguments")) or {}).get(_RECEIVER, {}).get("changing"))

    def differs_in_context(self, record: Record) -> str | None:
        """What may have been renewed since the record was made, or may show that it is another call's."""
        recorded = record.body.get("context") or {}
        return next((name for name, digest in self.context.items() if recorded.get(name, digest) != digest), None)

    def difference(self, record: Record) -> str:
        """Which arguments are not those of a record, by name alone."""
        ours, theirs = (_named_in(payload) for payload in (self.payload, record.body.get("arguments")))
        names = [name for name in ours | theirs if codec.digest(ours.get(name)) != codec.digest(theirs.get(name))]
        differing = [f"the argument {name[:60]!r} differs" for name in names[:5]]
        return ", ".join(differing) or "its object, or an argument that cannot be stored, differs"

    def owns(self, receipt: Receipt, job_id: str, *, repeats: bool) -> bool:
        """Whether a receipt is this call's. For another job's receipt the receiver is not compared."""
        stored = json.loads(receipt.payload_json or "null")
        if receipt.payload_hash != self.payload_hash:
            return _objects_in(stored) is None and receipt.payload_hash == self.hash_in_format_1()
        return repeats or self._compare(stored, whole=receipt.state_id == job_id) is not Match.NO

    def _compare(self, payload: codec.Tree, *, whole: bool) -> Match:
        # A payload without objects has none, or is of format 1, which knew them by their types alone.
        if (stored := _objects_in(payload)) is None:
            return Match.SAME
        if whole and any(stored.get(label) != self._stored.get(label) for label in (_CLASSES, _UNDECLARED)):
            return Match.NO
        match = Match.SAME
        for label, each in self._objects.items():
            if label not in stored or (each.is_receiver and not whole):
                continue
            name, fields = stored[label]["type"], stored[label]["fields"]
            if name != self._stored[label]["type"]:
                return Match.NO
            if not each.agrees(fields, set()):
                if not each.agrees(
                    fields, each.changing | {*stored[label]["changing"]} | self._changed_in_journal(name)
                ):
                    return Match.NO
                match = Match.LIKE
        return match

    def _changed_in_journal(self, type_name: str) -> set[str]:
        if self._journal not in _changed_earlier:
            changed = defaultdict(set)
            for record in list(self._journal.records.values()):
                for label, each in (_objects_in(record.body.get("arguments")) or {}).items():
                    if label not in (_CLASSES, _UNDECLARED):
                        changed[each["type"]].update(each["changing"])
            _changed_earlier[self._journal] = changed
        return _changed_earlier[self._journal].get(type_name, set())


def _objects_in(payload: codec.Tree) -> dict[str, Any] | None:
    return payload["objects"] if type(payload) is dict and payload.get(codec.FORM) == "call" else None


def _named_in(payload: Any) -> dict[str, Any]:
    arguments = payload["v"] if _objects_in(payload) is not None else payload
    return arguments if type(arguments) is dict else {}


def _is_crewai(kind: type) -> bool:
    return str(kind.__module__).startswith(("crewai.", "crewledger."))


def _crewai_base(kind: type) -> type | None:
    return next(filter(_is_crewai, kind.__mro__), None)


def is_known_by_its_scope(receiver: Any) -> bool:
    """A Flow or a @CrewBase object holds all that its job does, and its calls are inside its own record."""
    is_flow = any(kind.__name__ == "Flow" and _is_crewai(kind) for kind in type(receiver).__mro__)
    return is_flow or getattr(type(receiver), "is_crew_class", False)


def own_fields(receiver: Any) -> dict[str, Any]:
    """A receiver's fields, less CrewAI's own and less ids that a default factory makes anew each time."""
    if isinstance(receiver, type):
        return {}
    if not isinstance(receiver, BaseModel):
        own = None if contents.is_resource(receiver) else contents.attributes(receiver)
        return {"": receiver, **getattr(receiver, "__dict__", {})} if own is None else own
    kind = type(receiver)
    base = _crewai_base(kind)
    inherited = {*getattr(base, "__pydantic_fields__", ()), *getattr(base, "__private_attributes__", ())}
    declared: dict[str, Any] = {**kind.__pydantic_fields__, **kind.__private_attributes__}

    def is_generated(name: str, part: Any) -> bool:
        by_factory = name not in receiver.model_fields_set and getattr(declared.get(name), "default_factory", None)
        return bool(by_factory) and issubclass(type(part), str | int | float | uuid.UUID | PurePath | datetime)

    fields = {name: part for name, part in codec.members(receiver).items() if "crewledger" not in name}
    return {name: part for name, part in fields.items() if name not in inherited and not is_generated(name, part)}
