"""Crews that no other job has run.

A run writes its inputs and results into its agents and tasks, and a factory may hand out the same ones again. So each
keeps a snapshot of itself from before its first job, and later jobs get copies of that snapshot.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

_OF_ONE_RUN = frozenset({"id", "usage_metrics", "token_usage", "execution_logs"})
_PLAIN = (str, int, float, bool, type(None), list, set, dict, tuple)
_lock = threading.Lock()


class _Unused:
    """A snapshot. It is kept on its original, which it may refer to, so that both are garbage collected together."""

    KEY = "_crewledger_unused"

    def __init__(self, part: Any) -> None:
        self.original = part
        self.snapshot = _detached(part)
        #: The job that last borrowed the part, and the fields that it left there. None while a job may be running it.
        self.borrower: str | None = None
        self.left: dict[str, Any] | None = None
        part.__pydantic_private__[self.KEY] = self

    @classmethod
    def of(cls, part: Any) -> _Unused | None:
        unused: _Unused | None = part.__pydantic_private__.get(cls.KEY)
        return unused if unused and unused.original is part else None

    @classmethod
    def snapshot_of(cls, part: Any) -> Any:
        return unused.snapshot if (unused := cls.of(part)) else None

    def take_edits(self) -> None:
        """What has changed since the last job gave the part back is its owner's doing."""
        if self.left is not None:
            now = vars(_detached(self.original))
            edits = {name: value for name, value in now.items() if not _is_same(value, self.left.get(name))}
            # A result is put on the crew after it has been given back.
            for name in (*_OF_ONE_RUN, "output"):
                edits.pop(name, None)
            vars(self.snapshot).update(edits)
            self.snapshot.model_fields_set.update(edits)


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is type(other) is dict:
        return one.keys() == other.keys() and all(one[key] is other[key] for key in one)
    if type(one) is type(other) is list:
        return [*map(id, one)] == [*map(id, other)]
    return one is other or (type(one) is set and one == other)


@contextmanager
def borrowed(crew: Any, job_id: str) -> Iterator[Any]:
    """The crew itself, as plain CrewAI would run it. A copy, if it is in use or has run an attempt of this job."""
    with _lock:
        parts = [crew, *_agents(crew), *crew.tasks]
        known = [unused for part in parts if (unused := _Unused.of(part))]
        is_free = all(unused.left is not None and unused.borrower != job_id for unused in known)
        for unused in known:
            unused.take_edits()
        lent = [_Unused.of(part) or _Unused(part) for part in parts] if is_free else []
        for unused in lent:
            unused.borrower, unused.left = job_id, None
    try:
        yield crew if is_free else fresh_copy(crew)
    finally:
        for unused in lent:
            unused.left = vars(_detached(unused.original))


def unshared(crew: Any) -> Any:
    """The crew itself if no job has been given any part of it, and otherwise a copy."""
    with _lock:
        parts = [crew, *_agents(crew), *crew.tasks]
        if not any(map(_Unused.snapshot_of, parts)):
            for part in parts:
                _Unused(part)
            return crew
    return fresh_copy(crew)


def fresh_copy(crew: Any) -> Any:
    """A copy of the crew as it was before any job."""
    with _lock:
        source = _as_unused(crew)
        agents = {id(agent): _as_unused(agent) for agent in _agents(source)}
        tasks = {id(task): _as_unused(task) for task in source.tasks}
    # CrewAI links a copy's parts by role and by description, which need not be unique, so that is done here.
    links = {name: (task.agent, task.context) for name, task in tasks.items()}
    for task in tasks.values():
        vars(task)["context"] = None
    members = [id(agent) for agent in source.agents]
    twins = {name: _copy_agent(agent) for name, agent in agents.items()}
    copies = {name: _rebuilt(task, lambda part: part.copy([], {})) for name, task in tasks.items()}
    for name, (agent, context) in links.items():
        copies[name].agent = twins.get(id(agent))
        copies[name].context = [copies.get(id(task), task) for task in context] if type(context) is list else context
    _own_limited_tools([*twins.values(), *copies.values()])
    fields = {name: getattr(source, name) for name in source.model_fields_set - _OF_ONE_RUN} | {
        "agents": [twins[name] for name in members],
        "tasks": [copies[id(task)] for task in source.tasks],
        "manager_agent": twins.get(id(source.manager_agent)),
        "manager_llm": copy(source.manager_llm),
    }
    if source.knowledge is not None:
        # Its sources have been embedded already.
        fields["knowledge_sources"] = None
    twin = _rebuilt(source, lambda part: type(part)(**{name: fields[name] for name in fields.keys() & vars(part)}))
    twin.knowledge_sources = source.knowledge_sources
    # @CrewBase appends to these lists after the crew is made, which pydantic does not count as setting them.
    twin.before_kickoff_callbacks = source.before_kickoff_callbacks
    twin.after_kickoff_callbacks = source.after_kickoff_callbacks
    return twin


def _agents(crew: Any) -> list[Any]:
    named = (*crew.agents, crew.manager_agent, *(task.agent for task in crew.tasks))
    return list({id(agent): agent for agent in named if agent is not None}.values())


def _as_unused(part: Any) -> Any:
    twin = _detached(_Unused.snapshot_of(part) or part)
    # Plain CrewAI may have run it before any job, and put that run's inputs into its texts.
    private = twin.__pydantic_private__
    vars(twin).update({name: text for name in vars(twin) if (text := private.get(f"_original_{name}"))})
    if private.get("_original_description") and "_input_description" in private:
        private["_input_description"] = None
    return twin


def _detached(part: Any) -> Any:
    """A shallow copy whose lists, sets and dicts are its own."""
    twin = part.model_copy()
    for attributes in (vars(twin), twin.__pydantic_private__):
        attributes.update({name: copy(value) for name, value in attributes.items() if type(value) in (list, set, dict)})
    return twin


def _rebuilt(part: Any, build: Callable[[Any], Any]) -> Any:
    """`build` passes the part's fields to its class, which loses or repeats what a subclass sets up for itself."""
    kind = type(part)
    stock: Any = next((each for each in kind.__mro__ if each.__module__.startswith("crewai.")), kind)
    if kind is stock:
        return build(part)
    fields, private = dict(vars(part)), dict(part.__pydantic_private__)
    try:
        twin = build(part)
    except TypeError:
        if inspect.isabstract(stock):
            raise
        # Its constructor takes other arguments.
        for name in fields.keys() - stock.model_fields.keys():
            del vars(part)[name]
        object.__setattr__(part, "__class__", stock)
        twin = build(part)
        object.__setattr__(twin, "__class__", kind)
    own_fields = {name for name in fields if name not in stock.model_fields and not inspect.ismethod(fields[name])}
    own_private = private.keys() - stock.__private_attributes__.keys() - {_Unused.KEY}
    _carry_over(fields, own_fields, vars(twin))
    _carry_over(private, own_private, twin.__pydantic_private__)
    vars(twin).update({name: value for name, value in fields.items() if type(value) is str})
    return twin


def _carry_over(source: dict[str, Any], names: Iterable[str], twin: dict[str, Any]) -> None:
    """An object that the copy has made for itself is kept, so that jobs do not share it."""
    for name in names:
        if twin.get(name) is None or type(source[name]) in _PLAIN:
            twin[name] = source[name]


def _copy_agent(agent: Any) -> Any:
    # CrewAI's copy would drop the first two, and build a memory anew from a dump of it.
    kept = {name: getattr(agent, name) for name in ("apps", "mcps", "memory")}
    vars(agent).update(crew=None, memory=None)
    twin = _rebuilt(agent, lambda part: part.copy())
    vars(twin).update(kept)
    return twin


def _own_limited_tools(holders: list[Any]) -> None:
    """CrewAI's copies share their tools, and with them how often each has been used."""
    tools: dict[int, Any] = {}
    for holder in holders:
        holder.tools = [
            tools.setdefault(id(tool), tool.model_copy(update={"current_usage_count": 0}))
            if tool.max_usage_count
            else tool
            for tool in holder.tools or []
        ]
