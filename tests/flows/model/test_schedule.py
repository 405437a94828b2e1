"""The times of a schedule, against a clock that is read minute by minute."""

import random
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from crewledger.flows import Entry, RegistryError, Schedule

#: Both changes of a year. Santiago and Havana change at midnight, Lord Howe by half an hour, and Troll by two.
CHANGES = {
    "Europe/Paris": ("2027-03-28", "2027-10-31"),
    "America/New_York": ("2027-03-14", "2027-11-07"),
    "America/Santiago": ("2027-04-04", "2027-09-05"),
    "America/Havana": ("2027-03-14", "2027-11-07"),
    "Australia/Lord_Howe": ("2027-04-04", "2027-10-03"),
    "Antarctica/Troll": ("2027-03-28", "2027-10-31"),
}
MINUTES = {"0": {0}, "30": {30}, "10,45": {10, 45}, "*/20": {0, 20, 40}}
HOURS = {"*": None, "0": {0}, "1": {1}, "2": {2}, "23": {23}, "1-3": {1, 2, 3}, "*/2": set(range(0, 24, 2))}


def at(text):
    return datetime.fromisoformat(text).timestamp()


def times_by_watching(clock, minutes, hours, weekday):
    """A time of day fires when the clock first reaches or passes it. A line for every hour fires whenever it shows."""
    reached = clock[0][1]
    for moment, shown in clock[1:]:
        passed = [reached + timedelta(minutes=n + 1) for n in range((shown - reached) // timedelta(minutes=1))]
        reached = max(reached, shown)
        for each in passed if hours else [shown]:
            if each.minute in minutes and each.hour in (hours or [each.hour]) and weekday in (None, each.isoweekday()):
                yield moment
                break


@pytest.mark.parametrize(("zone", "day"), [(zone, day) for zone, days in CHANGES.items() for day in days])
def test_each_time_fires_once_through_a_change_of_daylight_saving_time(zone, day):
    chance, start = random.Random(f"{zone} {day}"), at(f"{day}T00:00+00:00") - 86_400 * 1.5
    moments = [start + 60 * n for n in range(3 * 24 * 60)]
    clock = [(moment, datetime.fromtimestamp(moment, ZoneInfo(zone)).replace(tzinfo=None)) for moment in moments]
    assert clock[-1][1] - clock[0][1] != timedelta(seconds=moments[-1] - start)
    for hour, hours in HOURS.items():
        for minute in chance.sample(sorted(MINUTES), 2):
            weekday = chance.choice([None, None, 7])
            cron = f"{chance.choice(['', '0 '])}{minute} {hour} * * {weekday or '*'}"
            schedule = Schedule("it", cron, timezone=zone)
            expected = list(times_by_watching(clock, MINUTES[minute], hours, weekday))
            assert [schedule.next_after(each) for each in [start, *expected[:-1]]] == expected, cron
            for now in (chance.uniform(expected[0], moments[-1]) for _ in range(10)):
                assert schedule.latest(expected[0], now) == max(each for each in expected if each <= now), cron
                assert schedule.next_after(now) == next((each for each in expected if each > now), None) or (
                    now >= expected[-1]
                )


def test_half_past_two_in_paris():
    schedule = Schedule("it", "30 2 * * *", timezone="Europe/Paris")
    assert schedule.next_after(at("2027-03-28T00:00+01:00")) == at("2027-03-28T03:00+02:00")
    assert schedule.next_after(at("2027-10-31T00:00+02:00")) == at("2027-10-31T02:30+02:00")
    assert schedule.next_after(at("2027-10-31T02:10+01:00")) == at("2027-11-01T02:30+01:00")


def test_the_latest_of_many_years_of_seconds():
    first = datetime(2020, 1, 1, tzinfo=timezone.utc).timestamp()
    assert Schedule("it", "* * * * 1 *").latest(first, at("2027-06-01T00:00+00:00")) == at("2027-01-31T23:59:59+00:00")


@pytest.mark.parametrize(
    ("given", "named"),
    [
        *(({"cron": cron}, "cron line") for cron in ("", "@daily", "61 * * * *", "* * * *", "0 0 30 2 *", None, 5)),
        *(({"cron": cron}, "cron line") for cron in ("0 0 */20 2 1#2", "* * L-3 * *", "*/0 * * * *", "* * * * ²L")),
        *(({"timezone": zone}, "timezone") for zone in ("Europe/Pariss", "", "Europe", "../x", None, "a\0")),
        *(({"name": name}, "name") for name in ("", "a/b", "x" * 101, None, "a\n")),
        *(({"inputs": inputs}, "input") for inputs in ([], {"a": object()}, {"a": "x" * 2_000_000})),
        ({"timeout_ms": 0}, "timeout_ms"),
    ],
    ids=lambda value: ascii(value)[:30] if "object" not in str(value) else "object",
)
def test_a_bad_schedule_is_refused_by_name(given, named):
    with pytest.raises(RegistryError, match=named):
        Schedule(**{"name": "nightly", "cron": "0 2 * * *"} | given)


def test_an_entry_refuses_a_name_twice_and_what_is_no_schedule():
    nightly = Schedule("nightly", "0 2 * * *")
    with pytest.raises(RegistryError, match="two schedules named 'nightly'"):
        Entry(dict, schedules=[nightly, Schedule("nightly", "0 3 * * *")])
    for wrong in (nightly, ["0 2 * * *"], None):
        with pytest.raises(RegistryError, match="list of Schedule"):
            Entry(dict, schedules=wrong)
