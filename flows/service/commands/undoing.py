"""Commands about taking effects back, and about doing them again."""

from __future__ import annotations

from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import OPERATORS, Principal
from crewledger.flows.model.request import checked_id
from crewledger.flows.service import compensation, forks
from crewledger.flows.service.commands.base import Commands, command


class Undoing(Commands):
    @command(OPERATORS)
    def undo(self, who: Principal, action_id: str) -> JobState:
        """Give up a failed job and have its effects undone, or try its failed undos again."""
        return compensation.undo(self._jobs, self._runnable(who, action_id).action_id)

    @command(OPERATORS)
    def preview_fork(
        self, who: Principal, action_id: str, from_step: str | None = None, from_row: int | None = None
    ) -> forks.ForkPreview:
        """What a fork would do to the world a second time. Changes nothing."""
        start = forks.checked_start(None if from_step is None else checked_id(from_step, "from_step"), from_row)
        source = self.get(who, action_id, to_continue=True)
        if source.status == "running" or not source.replayable:
            raise Conflict(f"job {action_id!r} cannot be forked, since it is running or its journal is gone")
        return forks.preview(self._jobs, source, start)
