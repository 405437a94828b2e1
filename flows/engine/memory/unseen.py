"""Changes that comparing an object with its earlier copy cannot show. Work that may have made one has lost it."""

from __future__ import annotations

import sys

from crewledger.flows.engine.memory import edits, process, source
from crewledger.flows.engine.memory.edits import ABSENT, Edit
from crewledger.flows.engine.memory.ending import Ending
from crewledger.flows.engine.memory.first_values import GENERATE
from crewledger.flows.engine.memory.heap import Node, Shot
from crewledger.flows.engine.users_code import code_of, names_in

#: These change how a library behaves for the rest of the process.
_SETTINGS = frozenset({"set_option", "tzset", "setlocale", "set_printoptions", "seterr", "manual_seed", "set_seed"})
_FETCHES = frozenset({"fetchone", "fetchmany"})


def note(ending: Ending) -> None:
    _in_blind_objects(ending)
    if not _SETTINGS.isdisjoint(ending.watch.reach.mentioned | ending.watch.given.mentioned):
        settings = sorted(_SETTINGS & ending.authors.with_calls.mentioned)
        ending.lost += [{"name": f"a library's setting ({name})", "why": "cannot be stored"} for name in settings]
    if not _FETCHES.isdisjoint(ending.watch.reach.mentioned):
        _in_cursors(ending)
    if process.changed_by_jobs:
        _equal_to_what_was_there(ending)
    if len(sys.modules) != ending.watch.modules:
        _in_new_modules(ending)


def note_new_results(ending: Ending, chain: list[Node], old: Shot) -> None:
    """A cached function is called again in another process, which is harmless if it gives the same, untouched."""
    cache = chain[-1]
    code = code_of(cache.value)
    has_grown = len(cache.shot.members) > len(old.members)
    if has_grown and code and not GENERATE.isdisjoint(code.co_names):
        ending.lose(chain, "caches a generated value", content=cache.shot.members)
    elif has_grown and code in ending.watch.scope.run.work.made_contact:
        ending.lose(chain, "caches the result of a call that changed the world")
    elif set(cache.shot.children) - set(old.children) and ending.authors.with_calls.writes_to_results_of(cache):
        ending.lose(chain, "caches a value that was then changed")


def note_all_written(ending: Ending) -> None:
    usage = ending.authors.usage
    for node in usage.nodes:
        if node.shape.kind == "attribute" and type(members := node.shot.members) is dict:
            keys = [key for key in node.shape.own_keys(node.value, members) if usage.assigns(node, key)]
        else:
            keys = [node.value.name if node.shape.kind == "variable" else None] * bool(usage.writes_by_name(node))
        needed = [key for key in keys if key is None or source.made_on_demand(usage.codes, key) is None]
        if needed and (chain := ending.paths.chain(node)):
            entry = ending.lose(chain, "it may have changed before it was cut short")
            if node.shape.kind == "attribute":
                entry |= {"names": needed, "name": f"{entry['name']}.{needed[0]}"}


def _in_cursors(ending: Ending) -> None:
    """Nothing shows how far a cursor has got. One that the same work executes a query on starts afresh."""
    usage = ending.authors.usage
    if not _FETCHES.isdisjoint(usage.mentioned) and (
        "fetchmany" in usage.mentioned or "execute" not in usage.mentioned
    ):
        for node in usage.nodes:
            if hasattr(type(node.value), "fetchmany") and (chain := ending.paths.chain(node)):
                ending.lose(chain, "is a cursor that may have moved on")


def _in_blind_objects(ending: Ending) -> None:
    watch = ending.watch
    for node in [node for node in ending.memory.heap.blind if watch.reaches(node) and node.born < watch.began]:
        if chain := ending.paths.chain(node):
            usage = ending.authors.usage
            names = ending.names(chain)
            if (node, ABSENT) in watch.nested_edits or (node in usage.nodes and (not names or usage.reads(names))):
                ending.memory.hand_over(watch.scope, node, node.shot, [Edit("whole")])
                ending.lose(chain, "cannot be looked into")


def _equal_to_what_was_there(ending: Ending) -> None:
    """An earlier job may have left the very value that this one wrote, and another process lacks it."""
    nodes = ending.memory.heap.nodes
    for identity in process.changed_by_jobs.keys() & nodes.keys():
        node, (_, job) = nodes[identity], process.changed_by_jobs.get(identity, (None, ""))
        suspect = job != ending.watch.scope.run.job.id and ending.watch.reaches(node) and _overwrites(ending, node)
        if suspect and (chain := ending.paths.chain(node)):
            ending.lose(chain, "may have been given a value that an earlier job had already left in it")


def _overwrites(ending: Ending, node: Node) -> bool:
    if node.shape.kind == "sequence":
        return False
    usage, old = ending.authors.usage, ending.watch.before.get(node)
    seen = {edit.key for edit in edits.diff(node.shape, node.value, old.members, node.shot.members)} if old else set()
    for write in usage.writes_by_name(node):
        if write.kind == "sequence" or (write.adds and write.kind not in ("set", "any", "operator")):
            continue
        if write.key not in seen if write.key else not seen or (write.kind == "any" and node.shape.kind == "item"):
            # A tool that looks before it writes will look again. A skipped step will not.
            return ending.watch.scope.kind == "step" or not source.is_tested(usage.codes, (*node.names, write.key))
    return False


def _in_new_modules(ending: Ending) -> None:
    """Nothing says what a module's variables held before the function that first imported it wrote to them."""
    watch, heap = ending.watch, ending.memory.heap
    known = watch.reach.nodes | watch.given.nodes
    for function in watch.reach.functions + watch.given.functions:
        if names_in(function.value.__code__).imports:
            heap.relink(function)
    for node in (watch.reach.nodes | watch.given.nodes) - known:
        usage = ending.authors.with_calls
        named = usage.writes_by_name(node) or (node.shape.kind == "attribute" and usage.could_write(node, ABSENT))
        if named and (chain := ending.paths.chain(node)):
            ending.lose(chain, "belongs to a module that was first imported while the work ran")
