"""Makes a model call wait for its turn under `requests_per_minute` and CrewAI's `max_rpm`."""

from __future__ import annotations

import hashlib
import json
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

from crewledger.flows.engine.scopes.control import TAKEN
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model.policy import bare_model_name
from crewledger.flows.store import model_requests
from crewledger.receipts import StoreError
from crewledger.receipts.support.procedure import Procedure, blocking

T = TypeVar("T")

#: How often a waiting call looks whether its job has been stopped, and at most how long it goes without a read.
_CHECK_SECONDS = 0.05
_READ_SECONDS = 1.0

_in_unrecorded_call: ContextVar[bool] = ContextVar("crewledger_in_unrecorded_call", default=False)


class MaxRpm(NamedTuple):
    #: Which agent or crew of the registry entry has the limit, in words that are the same in every job.
    owner: str
    requests: int


class RateLimit:
    """The limits on one call. Without any, it never touches the store."""

    def __init__(self, scope: Scope, model: str, max_rpm: MaxRpm | None) -> None:
        self._scope, run = scope, scope.run
        self._limits: dict[str, int] = {}
        self._request_id: str | None = None
        if requests := run.limits.requests_per_minute.get(name := bare_model_name(model)):
            self._limits[_bucket(name)] = requests
        if max_rpm:
            self._limits[_bucket(run.job.crew_id, *max_rpm)] = max(1, max_rpm.requests)

    def wait(self) -> Procedure[None]:
        """Return once the request is counted. The call is not in the journal yet, so a kill here loses nothing."""
        if not self._limits:
            return
        scope, request_id = self._scope, uuid.uuid4().hex
        reserve = partial(model_requests.reserve, scope.run.recorder.database, self._limits, request_id)
        try:
            while seconds := (yield from self._in_store(reserve)):
                yield from self._wait_for_room(request_id, seconds)
        finally:
            scope.run.control.waiter.throttle.end(request_id)
        self._request_id = request_id
        scope.check()

    def _wait_for_room(self, request_id: str, seconds: float) -> Procedure[None]:
        """Return with a slot, so that a request is sent as soon as it has been counted."""
        scope, run = self._scope, self._scope.run
        throttle = run.control.waiter.throttle
        look = partial(model_requests.seconds_to_wait, run.recorder.database.read, self._limits)
        read_at = time.monotonic() + min(seconds, _READ_SECONDS)
        while seconds or not throttle.has_slot:
            yield _CHECK_SECONDS
            scope.check()
            scope.check_expiry()
            # Replayed calls that wait for this one must not take the job for stuck.
            scope.turns.pauses.note_progress()
            if seconds and time.monotonic() >= read_at:
                seconds = yield from self._in_store(look)
                read_at = time.monotonic() + min(seconds, _READ_SECONDS)
            throttle.note(request_id, scope, has_room=not seconds)

    def counted(self, call: Procedure[T]) -> Procedure[T]:
        """Make the call that has been waited for."""
        result = yield from call
        if self._request_id:
            # Without this write, the request only counts for a few seconds longer.
            with suppress(StoreError):
                database = self._scope.run.recorder.database
                yield from blocking(partial(model_requests.note_answer, database, self._limits, self._request_id))
        return result

    def unrecorded(self, call: Callable[[], Any]) -> Procedure[Any]:
        """Wait for and make a call that has no record. Its own call of a base class is part of it."""
        if not self._limits or _in_unrecorded_call.get():
            return (yield call)
        yield from self.wait()
        token = _in_unrecorded_call.set(True)
        try:
            return (yield call)
        finally:
            _in_unrecorded_call.reset(token)

    def _in_store(self, change: Callable[[], T]) -> Procedure[T]:
        try:
            return (yield from blocking(change))
        except StoreError:
            self._scope.abort(TAKEN)


def _bucket(*parts: str | int) -> str:
    """Hashed, because an agent's role may hold a job's input."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
