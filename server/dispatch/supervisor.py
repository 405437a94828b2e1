"""Supervises attempts on this machine's workers: gives each a slot, stops it, and recovers its job if it dies."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from typing_extensions import Self

from crewledger.flows.engine.scopes.control import GRACE_SECONDS
from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.seams import keep_crewai_offline
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import StoreError
from crewledger.server.changes import Changes
from crewledger.server.dispatch.job_slots import JobSlots
from crewledger.server.dispatch.workers.messages import Ending
from crewledger.server.dispatch.workers.pool import Assignment, Pool
from crewledger.server.logs import current_action
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")


class Supervisor:
    def __init__(self, settings: Settings, jobs: Jobs, changes: Changes) -> None:
        self.crews: list[str] = []
        self.running: dict[str, Assignment] = {}
        #: The jobs whose attempts have given up a slot to wait for a rate limit, until those end or are held.
        self.throttled: set[str] = set()
        #: Told of a job that was held here, and now needs another attempt.
        self.on_queued: Callable[[str], None] = lambda _: None
        self._settings, self._jobs, self._changes = settings, jobs, changes
        self._pool = Pool(settings)
        self.plans = self._pool.plans
        self._stopping: set[Assignment] = set()
        #: Shared by attempts and by the further items of batches.
        self._slots = asyncio.Semaphore(settings.max_concurrency)
        self._draining = False
        #: The attempts that wait in place, oldest first.
        self._held: dict[Assignment, None] = {}
        self._tasks: set[asyncio.Task[tuple[Ending, JobState]]] = set()

    async def __aenter__(self) -> Self:
        keep_crewai_offline()
        await self._pool.start()
        self.crews = list(self.plans)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def supervise(self, action_id: str) -> tuple[Ending, JobState]:
        """Run a queued job's next attempt. Returns when that has ended, or gives up its slot and goes on in memory."""
        current_action.set(action_id)
        await self._slots.acquire()
        if self._draining or action_id in self.running:
            self._slots.release()
            return "held" if action_id in self.running else "ended", await asyncio.to_thread(
                self._jobs.states.get, action_id
            )
        assignment = self._pool.assign(action_id, partial(self._changes.notify, action_id, only_events=True))
        self.running[action_id] = assignment
        slots, held = JobSlots(self._slots, assignment.order), asyncio.get_running_loop().create_future()
        assignment.on_slots = partial(self._on_report, assignment, slots, held)
        self._tasks.add(task := asyncio.create_task(self._await_ending(assignment, slots)))
        task.add_done_callback(self._tasks.discard)
        await asyncio.wait([task, held], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        task.add_done_callback(self._after_hold)
        return "held", await asyncio.to_thread(self._jobs.states.get, action_id)

    def nudge(self, action_id: str) -> bool:
        """Tell a job that is held here to look at the store. False if there is no such job."""
        if (assignment := self.running.get(action_id)) is None or assignment not in self._held:
            return False
        assignment.order("nudge")
        return True

    def _on_report(self, assignment: Assignment, slots: JobSlots, held: asyncio.Future[None], report: str) -> None:
        slots.on_report(report)
        if report in ("held", "throttled") and not held.done():
            held.set_result(None)
        if report == "throttled":
            self.throttled.add(assignment.action_id)
        elif report == "woken":
            assignment.held = False
            self._held.pop(assignment, None)
        elif report == "held":
            assignment.held, self._held[assignment] = True, None
            self.throttled.discard(assignment.action_id)
            if len(self._held) > self._settings.max_held_jobs:
                del self._held[oldest := next(iter(self._held))]
                log.warning("job %r leaves memory, as %d others are held", oldest.action_id, len(self._held))
                oldest.order("release")
            if assignment.worker.retired:
                assignment.worker.retire()
            self._changes.notify(assignment.action_id)

    def _after_hold(self, task: asyncio.Task[tuple[Ending, JobState]]) -> None:
        try:
            if not task.cancelled() and (job := task.result()[1]).phase == "queued":
                self.on_queued(job.action_id)
        except UnknownId:
            pass
        except StoreError as error:
            # The dispatcher's next poll of the store recovers the job.
            log.error("%s", error)

    async def _await_ending(self, assignment: Assignment, slots: JobSlots) -> tuple[Ending, JobState]:
        action_id = assignment.action_id
        try:
            ending = await assignment.ending
            if ending == "abandoned":
                if self._draining or not assignment.worker.assignments:
                    await assignment.worker.life
                job = await asyncio.to_thread(self._jobs.finish_stop, action_id, cut_off=False, owner=assignment.owner)
                if not self._draining:
                    return ending, job
            elif ending == "died":
                log.warning("the worker of job %r is gone", action_id)
            return ending, await asyncio.to_thread(self._recover, action_id, ending)
        finally:
            slots.close()
            del self.running[action_id]
            self._held.pop(assignment, None)
            self.throttled.discard(action_id)
            self._stopping.discard(assignment)
            self._changes.notify(action_id)

    def _recover(self, action_id: str, ending: Ending) -> JobState:
        if (job := self._jobs.states.brief(action_id)).status != "running":
            return job
        auto_resume = self._settings.auto_resume or ending == "abandoned"
        return self._jobs.recover(action_id, auto_resume=auto_resume, planned=self._draining)

    def stop(self, action_id: str) -> None:
        """Stop the work of a job that has been fenced. If it does not stop in time, its worker is killed."""
        if (assignment := self.running.get(action_id)) and assignment not in self._stopping:
            self._stopping.add(assignment)
            assignment.order("stop")
            timer = asyncio.get_running_loop().call_later(GRACE_SECONDS, _give_up_on, assignment)
            assignment.ending.add_done_callback(lambda _: timer.cancel())

    async def drain(self) -> None:
        """Queue each job again at its next safe point. Work that is in flight after the drain time is killed."""
        self._draining = True
        for assignment in self.running.values():
            assignment.order("park")
        if endings := [assignment.ending for assignment in self.running.values()]:
            await asyncio.wait(endings, timeout=self._settings.drain_seconds)
        await self._pool.close()


def _give_up_on(assignment: Assignment) -> None:
    assignment.overstayed = True
    assignment.worker.retire()
