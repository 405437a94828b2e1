"""Starts the jobs of schedules. One transaction admits a job and moves its schedule on, so each time fires once."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from math import inf

from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.plans import CrewPlan
from crewledger.flows.model.principal import SYSTEM, acting_as
from crewledger.flows.model.request import Request
from crewledger.flows.model.schedule import Schedule
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store import schedules
from crewledger.receipts.db.database import Row, Transaction

log = logging.getLogger("crewledger")

#: How often the stored schedules are compared with the registry's, which another process may not share.
_COMPARE_SECONDS = 30.0
#: How often a schedule that is due looks whether its crew is still paused.
_PAUSED_SECONDS = 0.5


class _Overtaken(Exception):
    """Another process has dealt with this time."""


class Scheduler:
    def __init__(self, jobs: Jobs, plans: Mapping[str, CrewPlan]) -> None:
        self._jobs, self._plans = jobs, plans
        #: The schedules as this process last stored them.
        self._known: dict[tuple[str, str], Schedule] = {}
        #: The span of time in which there is nothing to do. It has a beginning, since clocks can be set back.
        self._idle = (inf, inf)

    def register(self) -> None:
        """Make the stored schedules of this process's crews match its registry."""
        database, declared = self._jobs.database, self._declared()
        stored = schedules.read_schedules(database)
        for key, schedule in declared.items():
            row = stored.get(key)
            # An edit or a removal counts when a process first has it. A process that was running before, as in a
            # rolling deployment, follows the stored line, and keeps a removed schedule going until it stops.
            is_edit = row and (row["removed"] or (row["cron"], row["timezone"]) != (schedule.cron, schedule.timezone))
            if not row or row["next_at"] is None or (is_edit and self._known.get(key) != schedule):
                schedules.declare(database, key[0], schedule, schedule.next_after(time.time()), row)
            elif row["removed"]:
                schedules.declare(database, key[0], _stored_line(row), row["next_at"], row)
        if gone := [
            key for key, row in stored.items() if key[0] in self._plans and not (key in declared or row["removed"])
        ]:
            schedules.mark_removed(database, gone)
        self._known = declared

    def fire_due(self) -> None:
        """Between the times of the schedules this reads nothing."""
        if not self._plans or self._idle[0] <= (now := time.time()) < self._idle[1]:
            return
        self.register()
        look_at = now + _COMPARE_SECONDS
        for key, row in schedules.read_schedules(self._jobs.database).items():
            if key not in self._known or row["next_at"] is None:
                continue
            if row["next_at"] > now:
                look_at = min(look_at, row["next_at"])
            elif self._jobs.pauses.holds(row["crew_id"]):
                # A pause is like downtime: the latest time that it has missed fires when it ends.
                look_at = min(look_at, now + _PAUSED_SECONDS)
            else:
                look_at = min(look_at, self._fire(self._known[key], row, now))
        self._idle = (now, look_at)

    def _fire(self, schedule: Schedule, row: Row, now: float) -> float:
        """Start or skip the latest time that is due, and return the next."""
        line, crew_id = _stored_line(row), row["crew_id"]
        due_at = line.latest(row["next_at"], now)
        advance = partial(schedules.advance, seen=row, due_at=due_at, next_at=(next_at := line.next_after(now)))
        request, started = _request(crew_id, schedule, due_at), False

        def move_on(transaction: Transaction) -> None:
            nonlocal started
            if not (started := advance(transaction, action_id=request.action_id)):
                raise _Overtaken

        if row["status"] != "running":
            # A conflict means that the time has had its job, which has been archived or erased, or had other inputs.
            with acting_as(SYSTEM), suppress(_Overtaken, Conflict):
                self._jobs.admit(request, move_on)
        if not started and self._jobs.database.write(partial(advance, action_id=None), lock_key="schedules"):
            log.warning("schedule %r of %r skips a run; its last is %r", schedule.name, crew_id, row["last_action_id"])
        return next_at

    def _declared(self) -> dict[tuple[str, str], Schedule]:
        plans = list(self._plans.items())
        return {(crew_id, schedule.name): schedule for crew_id, plan in plans for schedule in plan.schedules}


def _stored_line(row: Row) -> Schedule:
    return Schedule(row["name"], row["cron"], timezone=row["timezone"])


def _request(crew_id: str, schedule: Schedule, due_at: float) -> Request:
    """Its action id is the same in every process. A crew's id may hold what an action id may not, so it is hashed."""
    due, crew = datetime.fromtimestamp(due_at, timezone.utc), hashlib.sha256(crew_id.encode()).hexdigest()[:8]
    return Request(
        crew_id,
        f"{schedule.name}-{due:%Y%m%dT%H%M%SZ}-{crew}",
        schedule.inputs,
        timeout_ms=schedule.timeout_ms,
        clock="executing",
        options=StartOptions(tags={"schedule": schedule.name, "scheduled_for": f"{due:%Y-%m-%dT%H:%M:%SZ}"}),
        attended=False,
    )
