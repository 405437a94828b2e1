"""The crews and Flows that can be run, by id. Each job gets objects of its own."""

from __future__ import annotations

import copy
import inspect
import os
import pkgutil
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from crewledger.flows.model.errors import InvalidRequest, RegistryError, UnknownId
from crewledger.flows.model.operation_inputs import ARTIFACT_NAME
from crewledger.flows.model.plans import ConcurrencyLimits, CrewPlan
from crewledger.flows.model.policy import DEFAULT_POLICY, Policy, bare_model_name
from crewledger.flows.model.request import checked_id
from crewledger.flows.model.schedule import Schedule
from crewledger.flows.registry.crew_copy import fresh_copy, unshared
from crewledger.flows.store.directory import private_directory

if TYPE_CHECKING:
    from crewledger.flows.engine.scopes.scope import Scope

_lock = threading.Lock()
_flows_given: WeakValueDictionary[int, Any] = WeakValueDictionary()


@dataclass(frozen=True)
class Entry:
    """A registry value with options. `target` is anything that a registry takes without them."""

    target: Any
    _: KW_ONLY
    #: Names of tools, or of tool classes, that change nothing.
    read_only: Collection[str] = ()
    #: The training artifact whose guidance its agents follow.
    artifact: str | None = None
    #: Gives training its feedback in place of a person. It takes a task and the agent's answer.
    feedback: Callable[[Any, str], str] | None = None
    policy: Policy = DEFAULT_POLICY
    #: Kept on each job that begins on this code.
    version: str | None = None
    #: By version, the code on which older jobs finish: an `Entry`, or a target that takes this entry's options.
    previous: Mapping[str, Any] = field(default_factory=dict, hash=False)
    schedules: Sequence[Schedule] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.policy, Policy):
            raise RegistryError(f"policy must be a Policy, not a {type(self.policy).__name__}")
        if isinstance(self.read_only, str):
            raise RegistryError(f"read_only is a list of names; write [{self.read_only!r}]")
        if self.artifact is not None and not re.fullmatch(ARTIFACT_NAME, str(self.artifact)):
            raise RegistryError(f"artifact is the name of a file in the training directory, not {self.artifact!r}")
        if self.feedback is not None and not callable(self.feedback):
            raise RegistryError("feedback is a function that takes a task and its answer, and returns text")
        if not isinstance(self.previous, Mapping):
            raise RegistryError("previous is a mapping from versions to crews, Flows or their factories")
        if self.previous and (self.version is None or self.version in self.previous):
            raise RegistryError("an entry with previous versions needs a version of its own that is none of them")
        for version in [*self.previous, *([] if self.version is None else [self.version])]:
            if not (isinstance(version, str) and version.isprintable() and 0 < len(version) <= 100):
                raise RegistryError(f"a version is a text of 1 to 100 characters, such as '2', not {version!r}")
        if not isinstance(self.schedules, list | tuple) or not all(isinstance(s, Schedule) for s in self.schedules):
            raise RegistryError("schedules is a list of Schedule, such as [Schedule('nightly', '0 2 * * *')]")
        names = [schedule.name for schedule in self.schedules]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise RegistryError(f"an entry has two schedules named {twice!r}; give each a name of its own")

    def at_version(self, version: str | None) -> Entry | None:
        """The code for a job of this version. A job that has none yet gets the current code."""
        if version is None or version == self.version:
            return self
        if (old := self.previous.get(version)) is None:
            return None
        options = old if isinstance(old, Entry) else replace(self, target=old)
        return replace(options, version=version, previous={})


class Registry:
    def __init__(self, targets: Mapping[str, Any], training_dir: str | os.PathLike[str] | None = None) -> None:
        self._training_dir = training_dir or os.environ.get("AIP_CREWAI_TRAINING_DIR")
        if not isinstance(targets, Mapping):
            raise RegistryError("a registry is a mapping from crew ids to crews, Flows or their factories")
        self.entries = {name: value if isinstance(value, Entry) else Entry(value) for name, value in targets.items()}
        self.requests_per_minute = _lowest_rate_limits(self.entries.values())
        versions = [(n, each.at_version(v)) for n, each in self.entries.items() for v in (None, *each.previous)]
        for name, entry in versions:
            if entry is None:
                raise RegistryError(f"a previous version of the registry entry {name!r} is None")
            try:
                checked_id(name, f"the registry id {name!r}")
            except InvalidRequest as refusal:
                raise RegistryError(str(refusal)) from None
            if entry.artifact:
                self.artifact_path(entry.artifact)
            if not callable(entry.target) and not is_a(entry.target, "Crew"):
                raise RegistryError(
                    f"the registry entry {name!r} is a {type(entry.target).__name__}; give a Crew, a @CrewBase class, "
                    "a Flow class, or a function that returns a crew or a Flow"
                )

    @classmethod
    def load(cls, reference: str) -> Registry:
        """From `module:attribute`, which names a mapping or a function that returns one."""
        if not all(reference.partition(":")):
            raise RegistryError(f"the registry {reference!r} is not of the form module:attribute")
        try:
            found = pkgutil.resolve_name(reference)
            targets = found() if callable(found) else found
        except (Exception, SystemExit) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise RegistryError(f"cannot load the registry {reference!r}: {cause}") from error
        if not (registry := cls(targets)).entries:
            raise RegistryError(f"the registry {reference!r} is empty; give it a crew or a Flow")
        return registry

    def entry(self, crew_id: str) -> Entry:
        if crew_id not in self.entries:
            raise UnknownId(f"no crew has the id {crew_id!r}; the registry has {', '.join(self.entries) or 'none'}")
        return self.entries[crew_id]

    def limits_of(self, crew_id: str) -> ConcurrencyLimits | None:
        """Those of the current version, which count the jobs of all versions."""
        return self.entries[crew_id].policy.concurrency_limits if crew_id in self.entries else None

    def plans(self) -> dict[str, CrewPlan]:
        return {
            name: CrewPlan(limits=each.policy.concurrency_limits, schedules=tuple(each.schedules))
            for name, each in self.entries.items()
        }

    def with_entry(self, crew_id: str, entry: Entry) -> Registry:
        other = copy.copy(self)
        other.entries = self.entries | {crew_id: entry}
        return other

    def artifact_path(self, name: str) -> Path:
        if not self._training_dir:
            raise RegistryError(f"the artifact {name!r} needs a training directory; set AIP_CREWAI_TRAINING_DIR")
        return private_directory(Path(self._training_dir).expanduser().absolute(), "training directory") / name

    def build(self, crew_id: str) -> Any:
        """A crew or a Flow that no other job has run."""
        target = self.entry(crew_id).target
        if is_a(target, "Crew"):
            return fresh_copy(target)
        built = target()
        if inspect.iscoroutine(built):
            built.close()
            raise RegistryError(f"the factory of {crew_id!r} is async; make it a plain function")
        if getattr(built, "is_crew_class", False):
            built = (built() if isinstance(built, type) else built).crew()
        if is_a(built, "Crew"):
            return unshared(built)
        if not is_a(built, "Flow"):
            raise RegistryError(f"the factory of {crew_id!r} returned a {type(built).__name__}, not a crew or a Flow")
        with _lock:
            if id(built) in _flows_given:
                raise RegistryError(f"the factory of {crew_id!r} returned the same Flow twice; build one each time")
            _flows_given[id(built)] = built
        return built

    def around_kickoff(
        self, scope: Scope, target: Any, inputs: dict[str, Any], kick_off: Callable[[Any, dict[str, Any]], Any]
    ) -> Any:
        """Where the `run` operation kicks off what `build` gave, for a subclass that needs the result itself."""
        return kick_off(target, inputs)


def _lowest_rate_limits(entries: Collection[Entry]) -> dict[str, int]:
    """By bare model name. A provider counts the requests of all crews together, so one limit holds for them all."""
    limits = [(limit, model) for entry in entries for model, limit in entry.policy.requests_per_minute.items()]
    return {bare_model_name(model): limit for limit, model in sorted(limits, reverse=True)}


def is_a(value: Any, name: str) -> bool:
    """`isinstance` for a class of CrewAI, without importing that."""
    return any(kind.__name__ == name and kind.__module__.startswith("crewai.") for kind in type(value).__mro__)
