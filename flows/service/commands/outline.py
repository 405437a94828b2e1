"""Reading a timeline in parts."""

from __future__ import annotations

from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.principal import OPERATORS, Principal
from crewledger.flows.service.commands.base import Commands, command
from crewledger.flows.service.reports import outline
from crewledger.flows.service.reports.timeline import TimelineEntry


class Outlines(Commands):
    @command(OPERATORS)
    def outline(self, who: Principal, action_id: str, cursor: str = "") -> outline.Outline:
        self._require_own(who, action_id=action_id)
        return outline.outline(self._jobs, self._jobs.states.brief(action_id), cursor)

    @command(OPERATORS)
    def timeline_entry(self, who: Principal, action_id: str, row_id: int) -> TimelineEntry:
        self._require_own(who, action_id=action_id)
        if not (entry := outline.entry(self._jobs, self._jobs.states.brief(action_id), row_id)):
            raise UnknownId(f"the timeline of job {action_id!r} has no row with the id {row_id}")
        return entry
