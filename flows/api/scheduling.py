"""Reading the schedules."""

from __future__ import annotations

from crewledger.flows.api.base import Base
from crewledger.flows.api.endpoint import get
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.service.job_service import JobService
from crewledger.flows.store.schedules import SchedulesPage, ScheduleView


class Scheduling(Base):
    def schedules(self) -> list[ScheduleView]:
        """Each schedule, with its last run and the time of its next."""
        return self._ask(SchedulesPage, JobService.schedules, get("schedules")).schedules

    schedules_async = async_method(schedules)
