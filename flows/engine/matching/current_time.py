"""Whether a date or a time in a prompt is the current one, and not a piece of data."""

from __future__ import annotations

import re
import time
from datetime import date, datetime, timedelta, timezone
from functools import lru_cache
from itertools import product
from typing import NamedTuple

#: Code may read the clock a little before its job begins, or while its module is imported.
_SLACK_SECONDS = 60.0
_IMPORTED_AT = time.time()
_DAY_SECONDS = 86_400
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_EPOCH = re.compile(r"\d{10}\.\d+")
_COMPACT = re.compile(r"(\d{4})(\d\d)(\d\d)[T_-]?(\d\d)(\d\d)(\d\d)")
_MOMENT = re.compile(r"\b(?:1\d{9}\.\d+|20\d\d-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)?)")
_CLOCK = re.compile(r"T?(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)? ?([AP]M)?(?:(Z)|([+-])(\d\d):?(\d\d))?$")


class _Reading(NamedTuple):
    """What a text says of a moment. A part that it leaves out is None, or empty."""

    month: int | None
    weekday: int | None
    #: The numbers of its date, in the order in which they are written.
    numbers: tuple[int, ...]
    #: The span of the day that its clock covers, in seconds.
    seconds: tuple[int, int] | None
    zone: timezone | None

    def names(self, day: date) -> bool:
        if self.month not in (None, day.month) or self.weekday not in (None, day.weekday()):
            return False
        if self.month or not self.numbers:
            return {day.day, day.year}.issuperset(self.numbers)
        years = (day.year, day.year % 100)
        orders = [((y, day.month, day.day), (day.day, day.month, y), (day.month, day.day, y)) for y in years]
        return self.numbers in (*orders[0], *orders[1])


def is_current_timestamp(seconds: float, since: float) -> bool:
    return any(first <= seconds <= last for first, last in _periods(since, time.time()))


def is_current(text: str, since: float) -> bool:
    """Whether the clock has shown `text` since then: in local time, in UTC, or in the zone that the text names."""
    if _EPOCH.fullmatch(text):
        return is_current_timestamp(float(text), since)
    reading = _read(text)
    first_second, last_second = reading.seconds or (0, _DAY_SECONDS)
    spans = _spans(since, int(time.time()), reading.zone)
    return any(first < last_second and first_second <= last and reading.names(day) for day, first, last in spans)


def mentions_current_time(text: str, since: float) -> bool:
    return any(is_current(found[0], since) for found in _MOMENT.finditer(text))


def has_clock(text: str) -> bool:
    return bool(_EPOCH.fullmatch(text) or _read(text).seconds)


def _periods(since: float, now: float) -> list[tuple[float, float]]:
    return [(since - _SLACK_SECONDS, now), (_IMPORTED_AT - _SLACK_SECONDS, _IMPORTED_AT + _SLACK_SECONDS)]


@lru_cache(maxsize=64)
def _spans(since: float, now: int, named_zone: timezone | None) -> list[tuple[date, float, float]]:
    """Each day that the periods touch, with the seconds from its midnight at which they begin and end."""
    spans = []
    for period, zone in product(_periods(since, now), [named_zone] if named_zone else [None, timezone.utc]):
        first, last = (datetime.fromtimestamp(moment, zone).replace(tzinfo=None) for moment in period)
        midnight = datetime(first.year, first.month, first.day)
        while midnight <= last:
            spans.append((midnight.date(), (first - midnight).total_seconds(), (last - midnight).total_seconds()))
            midnight += timedelta(days=1)
    return spans


@lru_cache(maxsize=4096)
def _read(text: str) -> _Reading:
    if compact := _COMPACT.fullmatch(text):
        text = "{}-{}-{}T{}:{}:{}".format(*compact.groups())
    seconds = zone = None
    if clock := _CLOCK.search(text):
        hour, minute, second, half, utc, sign, zone_hours, zone_minutes = clock.groups()
        hour = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
        start = hour * 3600 + int(minute) * 60 + int(second or 0)
        seconds, text = (start, start + (1 if second else 60)), text[: clock.start()]
        if utc or sign:
            offset = timedelta(hours=int(zone_hours or 0) % 24, minutes=int(zone_minutes or 0) % 60)
            zone = timezone(-offset if sign == "-" else offset)
    month = next((number for number, name in enumerate(_MONTHS, 1) if name in text), None)
    weekday = next((number for number, name in enumerate(_WEEKDAYS) if name in text), None)
    return _Reading(month, weekday, tuple(map(int, re.findall(r"\d+", text))), seconds, zone)
