"""How many jobs each crew has had lately, how they ended, how long they took and what they cost."""

from __future__ import annotations

import time
from datetime import datetime

from pydantic import BaseModel

from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.views import moment
from crewledger.flows.store import index
from crewledger.receipts.db.database import Database, Row

MAX_HOURS = 24 * 366
#: Round lengths of a period, in minutes. The shortest is taken that gives at most `_MOST_PERIODS`.
_PERIODS = (2, 5, 15, 60, 6 * 60, 24 * 60, 14 * 24 * 60)
_MOST_PERIODS = 31


class Figures(BaseModel):
    """Of the jobs that were created in a span of time."""

    jobs: int
    completed: int
    failed: int
    cancelled: int
    #: From creation to the end, for those that have ended.
    mean_seconds: float | None
    #: Of the jobs whose cost is known; `unpriced` counts the others.
    cost: float
    unpriced: int


class CrewOverview(BaseModel):
    crew_id: str
    total: Figures
    #: One for each of the overview's `starts`.
    periods: list[Figures]


class Overview(BaseModel):
    period_seconds: int
    starts: list[datetime]
    crews: list[CrewOverview]


def overview(database: Database, crews: tuple[str, ...] | None, hours: int) -> Overview:
    if type(hours) is not int or not 1 <= hours <= MAX_HOURS:
        raise InvalidRequest(f"hours must be a whole number from 1 to {MAX_HOURS}, not {hours!r}")
    seconds = 60 * next(minutes for minutes in _PERIODS if hours * 60 / minutes <= _MOST_PERIODS)
    now = int(time.time())
    periods = range((now - hours * 3600) // seconds, now // seconds + 1)
    by_crew: dict[str, list[Row]] = {}
    for row in index.totals(database, crews, periods.start * seconds, seconds):
        by_crew.setdefault(row["crew_id"], []).append(row)
    return Overview(
        period_seconds=seconds,
        starts=[moment(period * seconds) for period in periods],
        crews=[
            CrewOverview(
                crew_id=crew_id,
                total=_figures(rows),
                periods=[_figures([row for row in rows if row["period"] == period]) for period in periods],
            )
            for crew_id, rows in sorted(by_crew.items())
        ],
    )


def _figures(rows: list[Row]) -> Figures:
    def total(column: str, status: str | None = None) -> float:
        return sum(float(row[column] or 0) for row in rows if status in (None, row["status"]))

    return Figures(
        jobs=int(total("jobs")),
        completed=int(total("jobs", "completed")),
        failed=int(total("jobs", "failed")),
        cancelled=int(total("jobs", "cancelled")),
        mean_seconds=total("milliseconds") / 1000 / total("ended") if total("ended") else None,
        cost=round(total("cost"), 9),
        unpriced=int(total("jobs") - total("priced")),
    )
