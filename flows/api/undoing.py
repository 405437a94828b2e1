"""Taking a job's effects back, and seeing which of them a fork would repeat."""

from __future__ import annotations

from crewledger.flows.api.base import Base, require_flag
from crewledger.flows.api.endpoint import get, post
from crewledger.flows.model.request import trimmed_id
from crewledger.flows.model.views import Job
from crewledger.flows.runner.async_methods import async_method
from crewledger.flows.service.forks import ForkPreview, Repeat


class Undoing(Base):
    def undo(self, job_id: str, *, wait: bool = True) -> Job:
        """Give up a failed job and undo its effects, or try again the undos that have failed."""
        action_id = self._to_continue(job_id, require_flag(wait, "wait"), at_rest=True)
        job = self._ask(
            Job, lambda service, who: service.undo(who, action_id).view(), post("jobs", action_id, "undo", body={})
        )
        return self._go_on(job, wait)

    def preview_fork(self, job_id: str, *, from_step: str | None = None, from_row: int | None = None) -> list[Repeat]:
        """What a fork from this place would do to the world a second time."""
        action_id = self._action_id(job_id)
        from_step = None if from_step is None else trimmed_id(from_step, "from_step")
        return self._ask(
            ForkPreview,
            lambda service, who: service.preview_fork(who, action_id, from_step, from_row),
            get("jobs", action_id, "fork", from_step=from_step, from_row=from_row),
        ).repeats

    undo_async = async_method(undo)
    preview_fork_async = async_method(preview_fork)
