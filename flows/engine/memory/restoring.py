"""Putting back what a record says that its work wrote, and leaving a gap for each thing that it lost."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

from crewledger.flows.engine.memory import callers, credentials, edits, process, source
from crewledger.flows.engine.memory.code_shapes import PROCESS
from crewledger.flows.engine.memory.decoding import Decoder
from crewledger.flows.engine.memory.edits import ABSENT, Edit
from crewledger.flows.engine.memory.heap import Node
from crewledger.flows.engine.memory.missing import Missing
from crewledger.flows.engine.memory.paths import STATE, Path, as_key, describe, resolve
from crewledger.flows.engine.memory.recording import Writes
from crewledger.flows.engine.memory.watch import Code, Gap, Memory
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.engine.users_code import code_of
from crewledger.receipts import UnstorableValue, codec

Lost = dict[str, Any]


class _Change(NamedTuple):
    node: Node
    edits: list[Edit]
    in_state: bool


class Restoration:
    """All paths are followed and all values made before anything is changed, so that the work can still be run."""

    def __init__(self, scope: Scope, code: Code, writes: Writes) -> None:
        self._scope, self.writes, self._tick = scope, writes, writes["tick"]
        memory: Memory = scope.run.memory
        self._memory = memory
        self._changes: list[_Change] = []
        #: The result, in a list, if the record keeps it here.
        self.result: list[Any] = []
        #: Whether this process already holds some of the work's changes, which running it again would repeat.
        self.has_run_here = False
        with memory.lock:
            self._values = code.values_in(scope, memory.reach(code))
            self.lost = [entry for entry in writes.get("lost", ()) if not self._is_still_there(entry)]
            #: The names of generated values that the work used, and that this attempt has made differently.
            self.different = self._compare_first_values()
            try:
                self._prepare()
            except UnstorableValue as refusal:
                self._changes = []
                self.lost.append({"name": "what it wrote", "why": f"cannot be made again, as {refusal}"})

    def apply(self, only: Callable[[Edit], bool] = lambda _: True) -> None:
        memory = self._memory
        with memory.lock:
            for node, changes, in_state in self._changes:
                if changes := list(filter(only, changes)):
                    self._make(node, changes)
                    if not in_state and self._lasts(node):
                        process.note_restored(self.writes["stamp"], process.address_of(node.identity))
                        process.note_changed(node.identity, node.value, self._scope.run.job.id)

    def leave_gap(self, lost: Lost, stop: Callable[[], None]) -> None:
        """Arrange for `stop` to be called before any code comes upon what is lost."""
        memory = self._memory
        with memory.lock:
            found = []
            with suppress(LookupError):
                for value in resolve(memory.heap, self._values, lost["at"]):
                    found.append(value)
            if str(lost.get("at", "?")[0]).startswith("argument ") and found and self._is_left_behind(found[0]):
                return
            # Where the path breaks off, the gap is in the last object along it.
            node = next(filter(None, map(self._node, reversed(found))), None)
            if node and lost["names"]:
                is_whole = node.value is found[-1] and len(found) == len(lost["at"])
                key = as_key(lost["key"]) if "key" in lost and is_whole else ABSENT
                guarded = key is not ABSENT and not self._lasts(node)
                if guarded:
                    self._make(node, [Edit("set", key, Missing(stop))])
                memory.gaps.append(Gap(node, key, [str(key)] if guarded else lost["names"], stop, guarded))
        if not (node and lost["names"]):
            stop()
        for watch in memory.watches.copy():
            watch.stop_at_gaps()

    def _is_left_behind(self, argument: Any) -> bool:
        """Whether an argument was made for this one call, like a message that is built and sent."""
        around = [watch for watch in self._memory.watches if watch.encloses(self._scope)]
        if not around:
            return False
        for watch in around:
            watch.look()
        is_kept = id(argument) in self._memory.heap.nodes and self._memory.heap.nodes[id(argument)].reaches
        return not is_kept and callers.is_done_with(argument, code_of(around[-1].code.function))

    def _prepare(self) -> None:
        decoder = Decoder(self._find)
        for change in self.writes.get("changes", ()):
            decoded = [_decoded(decoder, *edit) for edit in change["edits"]]
            try:
                node = self._node(self._find(change["at"]))
            except LookupError:
                node = None
            if node and self._has_received(change, node, decoded):
                self.has_run_here = True
            elif node and _fits(change, node, decoded):
                self._changes.append(_Change(node, decoded, change["at"][:2] == STATE))
            else:
                names = [step for step in change["at"] if type(step) is str][1:]
                why = "is no longer as the work found it"
                self.lost.append({"at": change["at"], "name": describe(change["at"]), "why": why, "names": names})
        self.result = [decoder.decode(tree) for tree in self.writes.get("result", ())]

    def _make(self, node: Node, changes: list[Edit]) -> None:
        memory = self._memory
        if node.reaches:
            memory.heap.look([node])
        old = node.shot
        for edit in changes:
            # Work that ran side by side need not replay in the order in which it wrote.
            if memory.restored.get((node, edit.key), 0) <= self._tick:
                memory.restored[node, edit.key] = self._tick
                memory.gaps = [gap for gap in memory.gaps if not (gap.node is node and gap.key == edit.key != ABSENT)]
                edits.apply(node.shape, node.value, edit)
            elif edit.key is ABSENT:
                edits.apply(
                    node.shape,
                    node.value,
                    edit._replace(where=[edit.found] * 2 if edit.verb == "extend" else edit.where),
                )
        if node.reaches:
            memory.heap.look([node])
        if node.reaches and memory.watches:
            made = edits.diff(node.shape, node.value, old.members, node.shot.members)
            memory.hand_over(self._scope, node, old, made)

    def _find(self, path: Path) -> Any:
        *_, value = resolve(self._memory.heap, self._values, path)
        return value

    def _node(self, value: Any) -> Node | None:
        return self._memory.heap.node(value) if type(value) is not Missing else None

    def _lasts(self, node: Node) -> bool:
        return node.is_global or node.value is PROCESS or self._memory.outlives_job(node)

    def _has_received(self, change: dict[str, Any], node: Node, decoded: list[Edit]) -> bool:
        """Whether the object is the very one that the change went to, and has not been reset since."""
        received = process.has_received(self.writes["stamp"], change["address"], process.address_of(node.identity))
        if not received or change["at"][:2] == STATE or node.value is PROCESS or not self._lasts(node):
            return False
        return not (all(_finds_the_same(node, edit) for edit in decoded) and self._may_reset(node))

    def _may_reset(self, node: Node) -> bool:
        lasting = self._memory.lasting
        if (counterpart := lasting.heap.nodes.get(node.identity)) is None:
            return True
        writes = (write for code in lasting.codes() if code.co_name != "__init__" for write in source.writes_in(code))
        members = counterpart.shot.members if node.shape.kind in ("variable", "attribute") else ()
        return any(not write.adds and (write.receiver in counterpart.names or write.key in members) for write in writes)

    def _is_still_there(self, lost: Lost) -> bool:
        if not ("at" in lost and process.was_here(self.writes["stamp"])):
            return False
        with suppress(LookupError):
            node = self._node(self._find(lost["at"]))
            same = node and node.value is not PROCESS and process.address_of(node.identity) == lost["address"]
            if node and same and self._lasts(node):
                self.has_run_here = True
                return True
        return False

    def _compare_first_values(self) -> list[str]:
        """Put back the ids that the work knew, and with them any text that was made from one."""
        differing = []
        for entry in self.writes.get("first", ()):
            with suppress(LookupError):
                node = self._node(self._find(entry["at"]))
                if node and not (entry.get("lasting") and process.was_here(self.writes["stamp"])):
                    now = node.shape.members(node.value)[entry["key"]]
                    if credentials.short_digest(str(now)) != entry["digest"]:
                        differing.append((entry, node, now))
        earlier = {str(now): codec.decode(entry["value"]) for entry, _, now in differing if "value" in entry}
        names = []
        for entry, node, now in differing:
            value = earlier[str(now)] if "value" in entry else _with_earlier_ids(now, earlier)
            if credentials.short_digest(str(value)) == entry["digest"] and not node.shape.sealed:
                self._make(node, [Edit("set", entry["key"], value)])
            elif entry["used"]:
                names.append(entry["name"])
        return names


def _decoded(decoder: Decoder, verb: str, where: Any, tree: Any, found: Any) -> Edit:
    return Edit(verb, as_key(where), codec.decode(tree) if verb in edits.OF_LEAVES else decoder.decode(tree), found)


def _fits(change: dict[str, Any], node: Node, decoded: list[Edit]) -> bool:
    kinds = {"extend": "sequence", "insert": "sequence", "splice": "sequence", "add": "set", "discard": "set"}
    if node.shape.sealed or ("row" in change and edits.row_mark(node.shape.members(node.value)) != change["row"]):
        return False
    for edit in decoded:
        if edit.verb in ("splice", "append") and not _finds_the_same(node, edit):
            return False
        wanted = (kinds[edit.verb],) if edit.verb in kinds else ("item", "attribute", "variable")
        if node.shape.kind not in (("whole",) if edit.verb == "whole" else wanted):
            return False
    return True


def _finds_the_same(node: Node, edit: Edit) -> bool:
    if edit.key is not ABSENT:
        members = node.value if type(node.value) is dict else node.shape.members(node.value)
        return type(members) is dict and edits.mark(members.get(edit.key, ABSENT)) == edit.found
    return edit.found is None or (node.shape.kind == "sequence" and len(node.value) == edit.found)


def _with_earlier_ids(value: Any, earlier: dict[str, Any]) -> Any:
    if not isinstance(value, str | PurePath):
        return value
    text = str(value)
    for new, old in earlier.items():
        text = text.replace(new, str(old))
    return type(value)(text)
