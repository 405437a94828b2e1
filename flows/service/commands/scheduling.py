"""Reading the schedules. They are declared in the registry, so no command changes one."""

from __future__ import annotations

from crewledger.flows.model.principal import ANY_ROLE, Principal
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.store.schedules import SchedulesPage, list_schedules


class Scheduling(Commands):
    @command(ANY_ROLE)
    def schedules(self, who: Principal) -> SchedulesPage:
        offered = self.offer.crews
        listed = (each for each in list_schedules(self._jobs.database) if offered is None or each.crew_id in offered)
        return SchedulesPage(schedules=[each for each in listed if who.reaches(each.crew_id)])
