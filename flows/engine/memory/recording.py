"""What a record keeps of its work's writes.

changes   for each changed object, its path and its edits
lost      each change that could not be stored, and why
first     generated values that the work found in place
result    the result, if it shares objects with what is in reach or has no other stored form
beside    keys of work whose changes could not be told from these, or that these were made on top of
again     whether the work may be run again to make what is lost
tick      when they were seen, on the journal's clock
stamp     which process wrote the record
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from types import CodeType
from typing import Any

from crewledger.flows.engine.memory import credentials, edits, first_values, process, source, unseen
from crewledger.flows.engine.memory.authors import Contested
from crewledger.flows.engine.memory.code_shapes import PROCESS
from crewledger.flows.engine.memory.digests import digest
from crewledger.flows.engine.memory.edits import ABSENT, Edit
from crewledger.flows.engine.memory.encoding import Encoder, NoStoredForm
from crewledger.flows.engine.memory.ending import Ending
from crewledger.flows.engine.memory.heap import Node, Shot
from crewledger.flows.engine.memory.kinds import CACHE, SCALARS, shape_of
from crewledger.flows.engine.memory.paths import STATE, Path, as_step
from crewledger.flows.engine.memory.shapes import FIELDS_SET
from crewledger.flows.engine.memory.transient import is_transient
from crewledger.flows.engine.memory.watch import Code, Memory, Watch
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.users_code import code_of
from crewledger.receipts import UnstorableValue, codec

Writes = dict[str, Any]


def finish(watch: Watch, result: Any = None, *, may_run_again: bool = False) -> Writes | None:
    """End the watch, and return what its record must keep."""
    with watch.memory.lock:
        try:
            watch.look()
            writes = _Recording(watch).of(result)
        except Exception as error:
            # Whatever the user's objects do when they are looked at, the live job goes on.
            writes = {"lost": [{"name": "its memory", "why": f"could not be looked at ({type(error).__name__})"}]}
        finally:
            watch.close()
        with watch.scope.run.lock:
            tick = watch.scope.run.journal.tick()
    if not (writes := {name: part for name, part in writes.items() if part}):
        return None
    for lost in writes.get("lost", ()):
        if not (lost.get("remade") or (lost.get("result") and watch.scope.kind != "step" and may_run_again)):
            watch.memory.unfaithful = f"{watch.scope.place()} left {lost['name']}, which {lost['why']}"
    return writes | {"tick": tick, "stamp": process.stamp(), **({"again": True} if may_run_again else {})}


def of_work_cut_short(scope: Scope, code: Code) -> Writes | None:
    """For an effect that never returned: all that its code could have changed is lost."""
    watch = Watch(scope, code)
    with watch.memory.lock:
        unseen.note_all_written(ending := Ending(watch))
        watch.close()
    with scope.run.lock:
        # No process holds these writes, so the stamp is no process's.
        return {"lost": ending.lost, "tick": scope.run.journal.tick(), "stamp": ["", 0]} if ending.lost else None


def unfaithful(memory: Memory) -> str | None:
    """Why a replay could not be counted on to leave memory as it is now."""
    with memory.lock:
        for watch in memory.watches:
            watch.look()
            ending = _Recording(watch)
            usage = ending.authors.usage
            # If a `finally` block runs on the way out, what it has yet to write counts too.
            cleans_up = any(map(source.cleans_up, usage.codes))
            written = [
                node for node in usage.nodes if node.shape is CACHE or (cleans_up and usage.writes_by_name(node))
            ]
            for node in (*watch.before, *written):
                is_changed = node.shape is not CACHE or usage.writes_to_results_of(node)
                if is_changed and (chain := ending.paths.chain(node)) and (path := ending.path(chain[:1])):
                    ending.note_if_lasting(chain, ending.path(chain) or path)
        if (factory := code_of(memory.entry)) and _keeps_count(memory, factory):
            return "its factory changes a value that outlives the job"
        return memory.unfaithful


def _keeps_count(memory: Memory, factory: CodeType) -> bool:
    names = {name for node in memory.lasting.changeable for name in node.names}
    return any(write.kind == "variable" or write.receiver in names for write in source.writes_in(factory))


def lost_result(refusal: str) -> dict[str, Any]:
    name, _, what = refusal.partition(" is ")
    if not what:
        return {"name": "a result", "why": f"is gone ({refusal})", "result": True}
    return {"name": name, "why": "is " + what.replace(", which", " that"), "result": True}


class _Recording(Ending):
    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        #: The names that code tests before it makes a value that is lost.
        self._tested: set[str] = set()

    @cached_property
    def _encoder(self) -> Encoder:
        watch, secrets = self.watch, credentials.in_environment()
        # A variable that this work has set will be missing on replay, so no text can be made from it then.
        old = next((shot.members for node, shot in watch.before.items() if node.value is PROCESS), secrets)
        fresh = [secrets.pop(name) for name, value in list(secrets.items()) if old.get(name) != value]
        withheld = [*watch.scope.run.secrets, *fresh]
        return Encoder(self.memory.heap, self.paths, watch.began, watch.before, withheld, secrets)

    def of(self, result: Any) -> Writes:
        changes = [change for node, old in list(self.watch.before.items()) if (change := self._change(node, old))]
        for change in changes if (tested := tuple(self._tested)) else ():
            # Put back, a flag or an expiry time would tell the code that it has what it lacks.
            change["edits"] = [
                edit for edit in change["edits"] if edit[1] not in tested or type(edit[2]) not in SCALARS
            ]
        writes = {"changes": changes, "result": self._result(result), "first": first_values.used(self)}
        unseen.note(self)
        self.lost += [{"name": f"the hook {name!r}", "why": "cannot be stored"} for name in self.watch.scope.hooks]
        return writes | {"lost": self.lost, "beside": sorted(self.watch.beside)}

    def _change(self, node: Node, old: Shot) -> dict[str, Any] | None:
        found = edits.diff(node.shape, node.value, old.members, node.shot.members)
        if not found or not (chain := self.paths.chain(node)):
            return None
        if node.shape is CACHE:
            unseen.note_new_results(self, chain, old)
            return None
        try:
            # The order of keys and the fields that count as set go with any other edit, and may be made twice.
            incidental = [edit for edit in found if edit.verb == "order" or edit.where == FIELDS_SET]
            main = [edit for edit in found if not any(edit is other for other in incidental)] or found
            if (own := [edit for edit in main if self.authors.is_own(node, edit)]) and main is not found:
                own += incidental
        except Contested as rival:
            self.authors.announce(node)
            if not _is_counter(chain):
                self.lose(chain, f"was changed while {rival} could have changed it too")
            return None
        if not own:
            return None
        # A value that replaces another step's may be made from it, and a fork may leave that step out.
        places = ((node, edit.key) for edit in own if edit.key is not ABSENT and edit.key != FIELDS_SET)
        self.watch.beside.update(filter(None, map(self.watch.written_by_steps.get, places)))
        self.authors.announce(node)
        self.memory.hand_over(self.watch.scope, node, old, own)
        if node.shape.sealed or not (path := self.path(chain)):
            self.lose(chain, "was changed in a way that cannot be stored", content=node.value)
            return None
        self.note_if_lasting(chain, path)
        change = {"at": path, "address": process.address_of(node.identity), "edits": self._edits(chain, path, own)}
        if _is_counter(chain):
            change["counter"] = True
        if type(path[-1]) is int:
            change["row"] = edits.row_mark(old.members)
        return change if change["edits"] else None

    def _edits(self, chain: list[Node], path: Path, own: list[Edit]) -> list[list[Any]]:
        stored: list[list[Any]] = []
        for edit in own:
            try:
                if not (edit.verb == "set" and is_transient(edit.value)):
                    stored.append(self._edit(chain[-1], edit, of_a_flow=path[0] == "flow"))
            except NoStoredForm as refusal:
                content = chain[-1].value if edit.verb == "whole" else edit.value
                entry = self.lose(chain, f"holds {refusal.what} that cannot be stored", edit.key, content=content)
                if (tested := self._tested_before_making(chain[-1], edit)) is not None:
                    entry["remade"] = refusal.remakeable and _only_connects(edit.value)
                    self._tested |= tested
        return stored

    def _edit(self, node: Node, edit: Edit, *, of_a_flow: bool) -> list[Any]:
        verb, where, value, found = edit
        shape: Any = node.shape
        try:
            where = where if edit.key is ABSENT else as_step(where)
            if verb in edits.OF_LEAVES:
                return [verb, None, codec.encode(shape.content(node.value) if verb == "whole" else value), None]
        except UnstorableValue:
            raise NoStoredForm("a value") from None
        if edit.key is ABSENT:
            return [verb, where, self._encoder.encode(value, of_a_flow=of_a_flow), found]
        if node.value is PROCESS and verb == "set" and credentials.is_secret_variable(where, value):
            raise NoStoredForm("a credential", remakeable=True)
        if where == FIELDS_SET:
            value = tuple(sorted(node.value.__pydantic_fields_set__))
        elif (added := edits.appended_text(edit)) is not None:
            verb, value = "append", added
        return [
            verb,
            where,
            self._encoder.encode(value, key=where, replaces=found, of_a_flow=of_a_flow),
            edits.mark(found),
        ]

    def _tested_before_making(self, node: Node, edit: Edit) -> set[str] | None:
        """If code that is still to run makes this value when it finds it missing, the names that it tests."""
        if type(key := edit.key) is not str:
            return None
        if isinstance(getattr(type(node.value), key, None), cached_property):
            return set()
        is_step = self.watch.scope.kind == "step"
        codes = [code for code in self.watch.reach.codes() if not (is_step and code in self.memory.bodies)]
        return source.made_on_demand(codes, key)

    def note_if_lasting(self, chain: list[Node], path: Path) -> None:
        if _is_counter(chain):
            return
        node = chain[-1]
        if path[:2] != STATE and (type(path[0]) is dict or node.value is PROCESS or self.memory.outlives_job(node)):
            process.note_changed(node.identity, node.value, self.watch.scope.run.job.id)
            name = self.describe(chain, [*path, node.value.name] if node.shape.kind == "variable" else path)
            self.memory.unfaithful = f"{self.watch.scope.place()} changes {name}, which outlives the job"

    def _result(self, result: Any) -> list[Any] | None:
        if type(result) in SCALARS:
            return None
        encoder, refusal = self._encoder, _refusal(result)
        known, encoder.shares = encoder.count, False
        with suppress(NoStoredForm):
            tree = encoder.encode(result, of_a_flow=True)
            if encoder.shares or refusal:
                return [tree]
            encoder.forget_from(known)
        if refusal:
            self.lost.append(lost_result(refusal) | {"digest": digest(result)})
        return None


def _is_counter(chain: list[Node]) -> bool:
    return len(chain) > 1 and any(map(chain[-2].shape.is_counter, chain[-1].names))


def _refusal(value: Any) -> str | None:
    try:
        codec.encode(value, "its result")
    except UnstorableValue as refusal:
        return str(refusal)
    return None


def _only_connects(value: Any) -> bool:
    """Whether a new value holds no data that would be missed along with its client or credential."""
    shape = shape_of(value)
    if shape is None or shape.sealed or shape.remakeable or shape.kind in ("fixed", "whole"):
        return True
    if shape.kind != "attribute":
        return shape.kind == "item" and all(shape_of(each) is None for each in value.values())
    methods = [each for kind in type(value).__mro__[:-1] for each in vars(kind).values() if hasattr(each, "__code__")]
    return not any(source.writes_in(each.__code__) for each in methods if each.__name__ != "__init__")
