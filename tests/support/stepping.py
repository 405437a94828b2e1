"""Runs jobs one attempt at a time, so that a test sees each state between two attempts."""

from __future__ import annotations

from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.model.principal import local_principal
from crewledger.flows.model.request import Request
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.execution import execute
from crewledger.flows.service.job_service import JobService
from support.waiting import wait_until


class Stepper:
    def __init__(self, jobs, registry):
        self.jobs, self.registry, self.service = jobs, Registry(registry), JobService(jobs)
        self.who = local_principal()

    def submit(self, crew_id, action_id, inputs=None, *, who=None, attended=False, **more):
        request = Request(crew_id, action_id, inputs or {}, attended=attended, **more)
        return self.service.admit(who or self.who, request)

    def get(self, action_id):
        return self.jobs.states.get(action_id)

    def queued(self):
        self.jobs.settle_all_due_waits()
        return self.jobs.states.in_phase("queued", list(self.registry.entries))

    def attempt(self, action_id):
        # A job that waited in place would block the only thread that can run its children.
        attempt = Attempt(self.jobs, action_id, on_held=lambda: attempt.waiter.release())
        attempt.waiter.may_hold = False
        execute(attempt, self.registry)
        return self.get(action_id)

    def finish(self, action_id):
        """Run all jobs until this one has ended."""

        def step():
            for queued in self.queued():
                self.attempt(queued)
            return self.get(action_id).status != "running"

        wait_until(step, pause=0.002)
        return self.get(action_id)
