"""Which registry a command runs: the one that is named, the project in the working directory, or else the demo."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import click

from crewledger.flows import demo
from crewledger.flows.model.errors import RegistryError
from crewledger.flows.registry.project import crew_ids_in_sources, find_project, search_project
from crewledger.receipts.db.database import set_meta_once
from crewledger.server.cli.options import Callback
from crewledger.server.settings import BadSetting
from crewledger.server.settings.flags import setting_option

if TYPE_CHECKING:
    from crewledger.flows.model.job import JobState
    from crewledger.flows.service.jobs import Jobs

DEMO_REGISTRY = "crewledger.flows.demo:registry"


def registry_to_serve(named: str | None, *, demo: bool) -> str:
    return DEMO_REGISTRY if demo else named or _searched("is required")


def registry_options(command: Callback) -> Callback:
    """Gives the command `registry`: a reference, or None."""

    @setting_option("registry")
    @click.option("--demo", "use_demo", is_flag=True, help="Use the bundled demo, which needs no model key.")
    @functools.wraps(command)
    def with_registry(*, registry: str | None, use_demo: bool, **others: Any) -> Any:
        return command(registry=DEMO_REGISTRY if use_demo else registry or find_project(), **others)

    return with_registry


def unused_registry_options(command: Callback) -> Callback:
    """Accepts and ignores --registry and --demo, so that a script can give every command the same flags."""
    command = click.option("--registry", hidden=True, expose_value=False)(command)
    return click.option("--demo", is_flag=True, hidden=True, expose_value=False)(command)


def for_new_job(registry: str | None, crew_id: str | None) -> str:
    """The demo runs only where it cannot be taken for the project's own crew or Flow."""
    if registry:
        return registry
    if crew_id is None:
        return _searched("is required") if crew_ids_in_sources() else DEMO_REGISTRY
    if crew_id in demo.NAMES and crew_id not in crew_ids_in_sources():
        return DEMO_REGISTRY
    return _searched(f"is required to run {crew_id!r}")


def for_job(registry: str | None, jobs: Jobs, job: JobState) -> str:
    """A job of the user's may have the same crew id as one of the demo's, and must never be given the demo's code."""
    if registry:
        return registry
    if job.crew_id in demo.NAMES:
        roots = {record.name for record in jobs.records(job) if not record.scope and record.kind != "note"}
        if roots == {demo.NAMES[job.crew_id]} or _demo_mark(job.id) in jobs.database.meta():
            return DEMO_REGISTRY
    return _searched(f"is required to run {job.crew_id!r}")


def mark_as_demo(jobs: Jobs, state_id: str) -> None:
    """Without the mark, a job that is killed before its first record is synced could not be told from a user's."""
    set_meta_once(jobs.database, _demo_mark(state_id), "yes")


def _demo_mark(state_id: str) -> str:
    return f"demo job: {state_id}"


def default_crew(reference: str, crew_ids: list[str]) -> str:
    if reference == DEMO_REGISTRY:
        return "publish"
    if crew_ids[1:]:
        raise click.UsageError(f"name the crew or Flow to run: {', '.join(crew_ids)}")
    return crew_ids[0]


def _searched(problem: str) -> str:
    try:
        return search_project()
    except RegistryError as refusal:
        raise BadSetting("REGISTRY", f"{problem}, as module:attribute: {refusal}") from None
