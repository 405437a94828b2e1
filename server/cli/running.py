"""Running a job in the command's own process, and reporting how it ended."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from crewledger.flows import Job, Runtime
from crewledger.flows.engine.scopes.boundary import Boundary
from crewledger.flows.model.errors import Forbidden
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.preload import load_for_command
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.reports.inspection import inspect_job
from crewledger.server.cli import job_text, registries
from crewledger.server.cli.crashing import Crash, crash_option
from crewledger.server.cli.display import Document, Exit, document, exit_for, print_json, reserve_stdout, say
from crewledger.server.cli.options import Callback, json_option, store_options
from crewledger.server.cli.progress import live_progress
from crewledger.server.cli.store import Store
from crewledger.server.settings import PREFIX

if TYPE_CHECKING:
    from crewledger.flows import Client
    from crewledger.flows.service.commands.bulk import BulkReport
    from crewledger.server.cli.bulk import Chosen


@dataclass(frozen=True)
class Runner:
    store: Store
    registry: str | None
    crash_at: str | None
    verbose: bool
    as_json: bool

    def start(self, crew_id: str | None, inputs: dict[str, Any], **options: Any) -> Exit:
        reference = registries.for_new_job(self.registry, crew_id)

        def prepare(registry: Registry) -> Callable[[Runtime], Job]:
            name = crew_id or registries.default_crew(reference, list(registry.entries))
            registry.entry(name)
            return lambda runtime: runtime.start(name, inputs, **options)

        return self._run(reference, prepare)

    def go_on(self, job_id: str, act: Callable[[Runtime], Job]) -> Exit:
        """Do something with a stored job. An unknown one is refused before any of the user's code is imported."""
        jobs = self.store.open(wanted=job_id)
        reference = registries.for_job(self.registry, jobs, jobs.find(job_id, to_continue=True))
        jobs.close()
        return self._run(reference, lambda _: act)

    def finish_undoing(self, job: Job) -> Job:
        """Undo a cancelled job here, if its code is at hand."""
        if self.as_json:
            reserve_stdout()
        if not self.registry or job.crew_id not in (registry := self._load(self.registry)).entries:
            return job
        with Runtime(registry, self.store.open(), max_held_jobs=0, background=False) as runtime:
            return runtime.recover(job.action_id)

    def resume_many(self, chosen: Chosen) -> BulkReport:
        """With a registry the jobs are run here. Without one they are only queued."""
        if self.as_json:
            reserve_stdout()
        jobs = self.store.open()
        report = chosen.apply("resume", Runtime({}, jobs).resume_many)
        if report.dry_run or not report.done:
            return report
        if not self.registry:
            say("The jobs are queued, and run once a server on this store has their crews.", err=True)
            return report
        registry = self._load(self.registry)
        with Runtime(registry, jobs, max_held_jobs=0) as runtime:
            report.done = [runtime.recover(j.action_id) if j.crew_id in registry.entries else j for j in report.done]
        return report

    def elsewhere(self, client: Client, run: Callable[[], Job]) -> Exit:
        """Report on a job that a server runs."""
        if self.crash_at:
            raise click.UsageError("--crash-at kills this command's own process, so it cannot be used with --url")
        job = run()
        try:
            self._print(document(client.inspect(job.action_id)))
        except Forbidden:
            # Only an operator may see a job's history.
            self._print(document(job) | {"interrupted": False, "state": None, "timeline": [], "receipts": []})
        return exit_for(job.status)

    def _run(self, reference: str, prepare: Callable[[Registry], Callable[[Runtime], Job]]) -> Exit:
        if self.as_json:
            reserve_stdout()
        crash = Crash(self.crash_at) if self.crash_at else None
        if crash and (killed := crash.split()):
            self._report(self.store.open(), killed[1], crashed_at=killed[0])
            return Exit.CRASHED
        registry = self._load(reference)
        act = prepare(registry)
        jobs, state_ids = self.store.open(create=True), set()
        try:
            with live_progress() as progress:

                def observe(boundary: Boundary) -> None:
                    if reference == registries.DEMO_REGISTRY and boundary.state_id not in state_ids:
                        registries.mark_as_demo(jobs, boundary.state_id)
                    state_ids.add(boundary.state_id)
                    if progress:
                        progress(boundary)
                    if crash:
                        crash(boundary)

                # This process is about to end, so no job can wait in it.
                job = act(Runtime(registry, jobs, observer=observe, max_held_jobs=0, background=False))
        except KeyboardInterrupt:
            for state_id in state_ids:
                self._report(jobs, state_id)
            return Exit.INTERRUPTED
        if crash:
            say(f"crewledger: the job never reached {self.crash_at}, so nothing was killed", err=True)
        self._report(jobs, job.state_id)
        return exit_for(job.status)

    def _load(self, reference: str) -> Registry:
        os.environ[f"{PREFIX}STATE_DIR"] = str(self.store.directory)
        load_for_command()
        if not self.verbose:
            silence_crewai()
        return Registry.load(reference)

    def _report(self, jobs: Jobs, state_id: str, crashed_at: str | None = None) -> None:
        self._print(document(inspect_job(jobs, jobs.find(state_id))), crashed_at)

    def _print(self, job: Document, crashed_at: str | None = None) -> None:
        if crashed_at:
            say(f"Killed the job's process at {crashed_at}.", err=self.as_json)
        if self.as_json:
            view = {name: job[name] for name in Job.model_fields}
            print_json(view | {"effects": job_text.effects(job), "crashed_at": crashed_at})
            return
        job_text.print_job(job)
        job_text.print_state(job)
        job_text.print_effects(job)
        job_text.print_failure(job, traceback=False)
        job_text.print_output(job)
        job_text.print_next_steps(job)


def silence_crewai() -> None:
    """Keep CrewAI's panels and log lines out of a command's own report."""
    from crewledger.flows.seams.required.console import silence

    silence()
    for name in ("crewai", "crewledger"):
        logging.getLogger(name).addHandler(logging.NullHandler())


def runner_options(command: Callback) -> Callback:
    """Gives the command `runner`."""

    @registries.registry_options
    @store_options
    @crash_option
    @click.option("--verbose", "-v", is_flag=True, help="Let CrewAI print its own account of the run.")
    @json_option
    @functools.wraps(command)
    def with_runner(**given: Any) -> Any:
        own = {name: given.pop(name) for name in ("store", "registry", "crash_at", "verbose", "as_json")}
        return command(runner=Runner(**own), **given)

    return with_runner
