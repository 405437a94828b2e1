"""What `Runtime` and `Client` each implement, and all the shared methods are built on."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf
from typing import TypeVar

from pydantic import BaseModel
from typing_extensions import Self

from crewledger.flows.api.endpoint import Endpoint
from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import InvalidRequest, UnknownId
from crewledger.flows.model.principal import Principal
from crewledger.flows.model.request import require_text, trimmed_id
from crewledger.flows.model.views import Job
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.service.job_service import JobService

Answer = TypeVar("Answer", bound=BaseModel)
LocalCall = Callable[[JobService, Principal], Answer]


class Base(ABC):
    @abstractmethod
    def get(self, job_id: str) -> Job:
        """The job as it stands."""

    async def get_async(self, job_id: str) -> Job:
        return await async_method(self.get)(job_id)

    @abstractmethod
    def close(self) -> None: ...

    async def close_async(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    @abstractmethod
    def _ask(self, answer: type[Answer], local: LocalCall[Answer], remote: Endpoint) -> Answer:
        """Give one command: `Runtime` calls `local`, and `Client` sends `remote`."""

    @abstractmethod
    def _go_on(self, job: Job, wait: bool) -> Job:
        """See that a job which a command has changed runs. With `wait`, return it once it has ended or waits."""

    @abstractmethod
    def _look(self, job_id: str, deadline: float) -> Job:
        """The job, for a caller who waits for it until this time of the monotonic clock."""

    def _action_id(self, job_id: str) -> str:
        """The action id of the job with either id. An unknown id comes back as it is, for the command to refuse."""
        try:
            return self.get(job_id).action_id
        except UnknownId:
            return job_id.strip()

    def _to_continue(self, job_id: str, wait: bool, *, at_rest: bool = False) -> str:
        """As `_action_id`, before a command that makes the job run. `at_rest` first lets any stop finish."""
        return self._action_id(job_id)

    def _require_crew(self, crew_id: str, wait: bool) -> None:  # noqa: B027
        """Refuse a crew that nothing here can run. A server does that for itself."""

    def _require_approver(self, name: str) -> None:  # noqa: B027
        """Refuse to decide under a name that is not the caller's to use."""

    def _while_stopping(self, action_id: str, deadline: float) -> None:  # noqa: B027
        """Return when a cancelled job may have changed. A server waits by itself."""


def given_id(value: str, name: str) -> str:
    """The id of something that should exist. A person may have pasted it with space around it."""
    gateway_json.require_json(require_text(value, name), name)
    if not value.strip():
        raise UnknownId(f"nothing has the id {value!r}: {name} cannot be blank")
    return value.strip()


def given_cursor(cursor: str | None) -> str | None:
    return None if cursor is None or cursor == "" else trimmed_id(cursor, "cursor")


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return inf
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise InvalidRequest("timeout must be None, or a number of seconds that is at least 0")
    return time.monotonic() + timeout


def require_flag(value: bool, name: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequest(f"{name} must be True or False")
    return value
