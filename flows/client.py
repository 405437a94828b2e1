"""The jobs of a running server, with the methods, results and errors of `Runtime`."""

from __future__ import annotations

import asyncio
import os
import ssl
import tarfile
import tempfile
import time
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from httpx_sse import EventSource, ServerSentEvent
from pydantic import RootModel, ValidationError

from crewledger.flows.api.base import Answer, LocalCall, deadline_after, given_id
from crewledger.flows.api.connection import Connection
from crewledger.flows.api.endpoint import Endpoint, get, post
from crewledger.flows.api.following import JobEvent, checked_cursor, has_more, poll_pause, waiting_family
from crewledger.flows.api.job_api import JobApi
from crewledger.flows.api.server_errors import ServerUnavailable, not_ours
from crewledger.flows.model.errors import Forbidden, UnknownId
from crewledger.flows.model.phases import WAITING
from crewledger.flows.model.principal import Principal
from crewledger.flows.model.views import Job
from crewledger.flows.runner.async_methods import async_method, sleep
from crewledger.flows.service.maintenance.backup import Backup, filling, read_archive

_LARGEST_PAGE = 1000
_Document = RootModel[dict[str, Any]]


class Client(JobApi):
    """Asks the server at `url` as the holder of `token`. Threads and event loops may share one.

    While the server cannot be reached, a request is retried for `retry_seconds`, if it never arrived or may safely
    arrive twice. A call that follows a job rides out `reconnect_seconds`. Then each raises `ServerUnavailable`.
    Plain http:// to another machine needs `allow_http`. `tls` can name a private CA or a client certificate.
    """

    def __init__(
        self,
        url: str,
        token: str | bytes | None = None,
        *,
        retry_seconds: float = 30,
        reconnect_seconds: float = 600,
        tls: ssl.SSLContext | None = None,
        allow_http: bool = False,
    ) -> None:
        for seconds in (retry_seconds, reconnect_seconds):
            deadline_after(seconds)
        self._retry_seconds, self._reconnect_seconds = retry_seconds, reconnect_seconds
        self._connection = Connection(url, token, tls, allow_http)

    def get(self, job_id: str) -> Job:
        return self._find(job_id, deadline_after(self._retry_seconds))

    def events(self, job_id: str, *, cursor: int = 0) -> Generator[JobEvent, None, None]:
        stream = _Stream(self._look(job_id, inf), cursor, self._reconnect_seconds)
        while has_more(stream.job, stream.cursor):
            with stream.connected(), self._connection.open(stream.endpoint()) as response:
                yield from filter(None, map(stream.take, EventSource(response).iter_sse()))
            if stream.ended:
                return
            sleep(stream.pause())
            stream.job = self._look(stream.job.action_id, inf)

    async def events_async(self, job_id: str, *, cursor: int = 0) -> AsyncGenerator[JobEvent, None]:
        look = async_method(self._look)
        stream = _Stream(await look(job_id, inf), cursor, self._reconnect_seconds)
        while has_more(stream.job, stream.cursor):
            with stream.connected():
                async with self._connection.open_async(stream.endpoint()) as response:
                    async for frame in EventSource(response).aiter_sse():
                        if event := stream.take(frame):
                            yield event
            if stream.ended:
                return
            await asyncio.sleep(stream.pause())
            stream.job = await look(stream.job.action_id, inf)

    def back_up(self, destination: str | os.PathLike[str]) -> Backup:
        with filling(Path(destination)) as scratch, tempfile.TemporaryFile(dir=scratch) as download:
            with self._connection.open(post("backup", body={})) as response:
                download.writelines(response.iter_bytes())
            download.seek(0)
            try:
                return read_archive(download, scratch)
            except (tarfile.TarError, KeyError, ValueError):
                raise ServerUnavailable(f"what {self._connection.url} sent is not a whole backup") from None

    def whoami(self) -> Principal:
        """The name, roles and crews of the token."""
        return self._send(Principal, get("whoami"))

    def health(self) -> dict[str, Any]:
        """The server's crews and operations. Raises `ServerUnavailable` if it cannot take work."""
        return self._send(_Document, get("health")).root

    whoami_async = async_method(whoami)
    health_async = async_method(health)

    def close(self) -> None:
        self._connection.close()

    def _ask(self, answer: type[Answer], local: LocalCall[Answer], remote: Endpoint) -> Answer:
        limit = remote.query.get("limit")
        if type(limit) is not int or limit <= _LARGEST_PAGE:
            return self._send(answer, remote)
        # A long listing is fetched in pages.
        [name] = answer.model_fields.keys() - {"next_cursor"}
        items: list[Any] = []
        query = dict(remote.query)
        while True:
            query["limit"] = min(limit - len(items), _LARGEST_PAGE)
            page = dict(self._send(answer, replace(remote, query=query)))
            items += page[name]
            if not page["next_cursor"] or len(items) >= limit:
                return answer.model_validate(page | {name: items})
            query |= {"cursor": page["next_cursor"], "before": None}

    def _send(
        self, answer: type[Answer], endpoint: Endpoint, deadline: float | None = None, seconds: float | None = None
    ) -> Answer:
        deadline = deadline_after(self._retry_seconds) if deadline is None else deadline
        body = self._connection.send(endpoint, deadline, seconds=seconds)
        try:
            return answer.model_validate_json(body)
        except ValidationError:
            raise not_ours(self._connection.url) from None

    def _find(self, job_id: str, deadline: float, seconds: float | None = None) -> Job:
        job_id = given_id(job_id, "a job's id")
        try:
            return self._send(Job, get("jobs", job_id), deadline, seconds)
        except UnknownId:
            with suppress(UnknownId, Forbidden):
                state = self._send(_Document, get("flows", job_id), deadline, seconds)
                return self._send(Job, get("jobs", state.root["action_id"]), deadline, seconds)
            raise

    def _go_on(self, job: Job, wait: bool) -> Job:
        return self._poll(job.action_id, inf, self._is_at_rest) if wait else job

    def _is_at_rest(self, job: Job) -> bool:
        """Whether it has ended, or will not move on without a person, a signal, a timer or the end of a pause."""
        kinds = {wait["kind"] for wait in job.waiting_for}
        if job.status != "running" or (job.phase in WAITING and kinds not in ({"jobs"}, {"retry"})):
            return True
        family = waiting_family(self, job, self._is_paused)
        return family is not None and not any(map(_is_retried_for_its_caller, family))

    def _is_paused(self, job: Job) -> bool:
        with suppress(ServerUnavailable):
            return job.phase == "queued" and any(pause.crew_id in (None, job.crew_id) for pause in self.pauses())
        return False

    def _look(self, job_id: str, deadline: float) -> Job:
        give_up = min(deadline, deadline_after(self._reconnect_seconds))
        try:
            return self._find(job_id, give_up, max(deadline - time.monotonic(), 1))
        except ServerUnavailable as error:
            if time.monotonic() < deadline:
                raise
            raise TimeoutError(f"the time is up, and job {job_id!r} could not be read: {error}") from error

    def _require_approver(self, name: str) -> None:
        if name != (own := self.whoami().name):
            raise Forbidden(f"on a server the token says who decides, and this one is {own!r}")


def _is_retried_for_its_caller(job: Job) -> bool:
    return any(wait["kind"] == "retry" and (job.parent or wait["attended"]) for wait in job.waiting_for)


class _Stream:
    """How far a reader has got in a job's events, across connections."""

    def __init__(self, job: Job, cursor: int, reconnect_seconds: float) -> None:
        self.job, self.cursor, self.ended = job, checked_cursor(cursor, job), False
        self._reconnect_seconds = reconnect_seconds
        self._failing_since: float | None = None

    def endpoint(self) -> Endpoint:
        events = get("jobs", self.job.action_id, "events", cursor=self.cursor)
        return replace(events, headers={"Accept": "text/event-stream"})

    def take(self, frame: ServerSentEvent) -> JobEvent | None:
        """None for a keep-alive."""
        self._failing_since = None
        if not frame.data:
            return None
        event = JobEvent.model_validate_json(frame.data)
        self.cursor, self.ended = event.sequence + 1, event.is_last
        return event

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Lets a lost connection pass, unless none has worked for too long."""
        try:
            yield
        except ServerUnavailable as error:
            self._failing_since = self._failing_since or time.monotonic()
            if not error.temporary or time.monotonic() - self._failing_since > self._reconnect_seconds:
                raise

    def pause(self) -> float:
        return max(0.1, poll_pause(time.monotonic() - (self._failing_since or inf)))
