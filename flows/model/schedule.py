"""A schedule of a registry entry, and the times at which it fires."""

from __future__ import annotations

import heapq
import re
import time
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta, timezone
from math import inf
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from crewledger.flows.model.errors import InvalidRequest, RegistryError
from crewledger.flows.model.request import Request


@dataclass(frozen=True)
class Schedule:
    """Starts a job with `inputs` at each time that `cron` names. A sixth field, in front, is the second."""

    name: str
    cron: str
    _: KW_ONLY
    timezone: str = "UTC"
    inputs: dict[str, Any] = field(default_factory=dict, hash=False)
    #: For each run. Only the time that it executes counts.
    timeout_ms: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.:-]{0,99}", self.name):
            raise RegistryError(f"a schedule's name is 1 to 100 letters, digits and _ . : -, not {self.name!r}")
        if problem := self._problem():
            raise RegistryError(f"the schedule {self.name!r} is not valid: {problem}")

    def next_after(self, moment: float) -> float:
        """The first of its times that is later than `moment`, or infinity."""
        return next((at for at in self._times_from(moment) if at > moment), inf)

    def latest(self, first: float, now: float) -> float:
        """The last of its times up to `now`, given an earlier one. There may be millions, so it bisects."""
        end = now
        while (following := self.next_after(first)) <= now:
            middle = (following + max(following, end)) / 2
            if (later := self.next_after(middle)) <= now:
                first = later
            else:
                first, end = following, middle
        return first

    def _times_from(self, moment: float) -> Iterator[float]:
        """A line for every hour goes by elapsed time. Any other names times on the clock, and each fires once."""
        zone = ZoneInfo(self.timezone)
        start = datetime.fromtimestamp(moment, zone)
        on_clock = CronSim(self.cron, start.replace(tzinfo=None))
        if self.cron.split()[-4] not in ("*", "*/1"):
            return (_first_showing(each, zone) for each in on_clock)
        # Given the zone, cronsim finds the hour that is repeated, but can step over a time after a half-hour change.
        shown = (_first_showing(each, zone) for each in on_clock if _is_shown(each, zone))
        return heapq.merge(shown, (each.timestamp() for each in CronSim(self.cron, start)))

    def _problem(self) -> str | None:
        try:
            ZoneInfo(self.timezone)
        except (LookupError, OSError, TypeError, ValueError):
            return f"its timezone {self.timezone!r} is unknown; give a name such as 'Europe/Paris'"
        try:
            CronSim(self.cron if isinstance(self.cron, str) else "", datetime.now(timezone.utc))
        except (CronSimError, ValueError) as error:
            fields = "minute, hour, day of the month, month and day of the week"
            return f"its cron line {self.cron!r} is wrong ({error}); the fields are {fields}"
        try:
            Request("", "", self.inputs, timeout_ms=self.timeout_ms)
        except InvalidRequest as refusal:
            return str(refusal)
        if self.next_after(time.time()) == inf:
            return f"its cron line {self.cron!r} names no time that will come"
        return None


def _first_showing(on_clock: datetime, zone: ZoneInfo) -> float:
    """When the clock first shows this time, or jumps past it."""
    while not _is_shown(on_clock, zone):
        on_clock = on_clock.replace(second=0) + timedelta(minutes=1)
    return on_clock.replace(tzinfo=zone).timestamp()


def _is_shown(on_clock: datetime, zone: ZoneInfo) -> bool:
    return datetime.fromtimestamp(on_clock.replace(tzinfo=zone).timestamp(), zone).replace(tzinfo=None) == on_clock
