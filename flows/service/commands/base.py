"""What every group of commands shares: the stores, and the check of who is asking."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import (
    ANY_ROLE,
    Principal,
    Role,
    acting_as,
)
from crewledger.flows.model.request import require_text
from crewledger.flows.service.access.rules import Offer, require_own, require_role
from crewledger.flows.service.jobs import Jobs

P = ParamSpec("P")
R = TypeVar("R")
Group = TypeVar("Group", bound="Commands")
Command = Callable[Concatenate[Group, Principal, P], R]


def command(
    roles: tuple[Role, ...], *, all_crews: bool = False
) -> Callable[[Command[Group, P, R]], Command[Group, P, R]]:
    """Any one of `roles` is enough. A command on `all_crews` is refused to a principal who is limited to some."""

    def declare(method: Command[Group, P, R]) -> Command[Group, P, R]:
        @functools.wraps(method)
        def checked(service: Group, who: Principal, /, *args: P.args, **kwargs: P.kwargs) -> R:
            require_role(who, roles, all_crews=all_crews)
            with acting_as(who.name):
                return method(service, who, *args, **kwargs)

        return checked

    return declare


class Commands:
    def __init__(self, jobs: Jobs, offer: Offer | None = None) -> None:
        self._jobs, self.offer = jobs, offer or Offer()

    @command(ANY_ROLE)
    def get(self, who: Principal, action_id: str, *, to_continue: bool = False) -> JobState:
        """An archived job is unknown, or a conflict if the caller wants `to_continue` it."""
        self._require_own(who, action_id=action_id)
        return self._jobs.states.get(action_id, to_continue=to_continue)

    @command(ANY_ROLE)
    def find(self, who: Principal, job_id: str, *, to_continue: bool = False) -> JobState:
        """As `get`, by either id."""
        job_id = require_text(job_id, "a job's id").strip()
        if who.crews is not None:
            with suppress(UnknownId):
                return self.get(who, job_id, to_continue=to_continue)
            self._require_own(who, state_id=job_id)
        return self._jobs.find(job_id, to_continue=to_continue)

    def _require_own(self, who: Principal, **ids: str) -> None:
        require_own(self._jobs, who, **{kind: require_text(value, kind) for kind, value in ids.items()})

    def _runnable(self, who: Principal, action_id: str) -> JobState:
        self.offer.require_runnable(who, job := self.get(who, action_id, to_continue=True))
        return job
