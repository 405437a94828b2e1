"""Before a deploy: replay each open job against new code, up to its first new call, and report what would stop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from unittest.mock import patch

from pydantic import BaseModel

from crewledger.flows import seams
from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.contact.facts import contact_of, needs_remedy, remedy
from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.engine.scopes.control import UNCHECKED
from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.views import JobError
from crewledger.flows.registry.entries import Registry
from crewledger.flows.store import index
from crewledger.flows.store.records import Record
from crewledger.flows.store.state_json import DamagedState
from crewledger.flows.store.stores import Stores

#: How many of the latest jobs are searched for steps and tools that need a declaration.
_LATEST_JOBS = 500
_WAIT_REMEDY = "move its contact into an @effect, or into a @read_only function if that changes nothing"


class CheckedJob(BaseModel):
    action_id: str
    crew_id: str
    version: str | None
    verdict: Literal["goes on", "would stop", "not checked"]
    cause: str | None = None


class Advice(BaseModel):
    crew_id: str
    #: Such as "step 'publish'".
    work: str
    problem: Literal["stopped", "waited in place"]
    jobs: int
    remedy: str


class CheckReport(BaseModel):
    jobs: list[CheckedJob]
    advice: list[Advice]


def check(stores: Stores, registry: Registry) -> CheckReport:
    """Replay puts back what jobs wrote to modules and the environment, so give this a process of its own."""
    seams.install()
    with _without_crewais_writes():
        jobs = [each for action_id in index.running(stores.database) for each in _check(stores, registry, action_id)]
    return CheckReport(jobs=jobs, advice=_advice(stores))


def _check(stores: Stores, registry: Registry, action_id: str) -> Iterator[CheckedJob]:
    """Nothing for a job that has been removed meanwhile."""
    try:
        job = stores.states.get(action_id)
    except UnknownId:
        return
    except DamagedState as damage:
        yield CheckedJob(action_id=action_id, crew_id="", version=None, verdict="would stop", cause=str(damage))
        return
    checked = CheckedJob(action_id=action_id, crew_id=job.crew_id, version=job.version, verdict="goes on")
    if error := _first_stop(stores, registry, job):
        checked.verdict = "not checked" if error.type == UNCHECKED else "would stop"
        checked.cause = error.message if error.type == UNCHECKED else f"{error.type}: {error.message}"
    yield checked


def _first_stop(stores: Stores, registry: Registry, job: JobState) -> JobError | None:
    from crewledger.flows.operations import batch, replay, run
    from crewledger.flows.operations.work import perform

    if job.crew_id not in registry.entries:
        return JobError(type="UnknownId", message=f"the registry no longer has {job.crew_id!r}")
    if not job.attempt and not job.forked_from:
        return None
    # A job that waits in memory loses that memory in a deploy, and is then judged as after a crash.
    is_held = job.owner and job.phase != "executing"
    if is_held and (error := uncertainty.assess(stores.records(job), stores.ledger.of_job(job.id)).error()):
        return error
    if not (operation := {"run": run.run, "batch_run": batch.batch_run, "replay": replay.replay}.get(job.operation)):
        return JobError(type=UNCHECKED, message=f"its operation is {job.operation}")
    attempt = Attempt(stores, job.action_id)
    return attempt.dry_run(job, lambda scope, given: perform(operation, scope, given, attempt, registry))


@contextmanager
def _without_crewais_writes() -> Iterator[None]:
    """CrewAI saves a Flow under `@persist`, and writes a crew's `output_log_file`, for replayed work too."""
    with (
        patch("crewai.flow.persistence.decorators.PersistenceDecorator.persist_state"),
        patch("crewai.utilities.file_handler.FileHandler.log"),
    ):
        yield


def _advice(stores: Stores) -> list[Advice]:
    counts: Counter[tuple[str, str, Literal["stopped", "waited in place"], str]] = Counter()
    for job in stores.states.page(limit=_LATEST_JOBS):
        records = stores.records(job)
        # The calls of an executing job's own attempt are unfinished because they are running.
        past = [record for record in records if job.status != "running" or record.attempt < job.attempt]
        stopped = (record for record in past if needs_remedy(record) and job.status != "cancelled")
        counts.update({(job.crew_id, _work(each), "stopped", remedy(each)) for each in stopped})
        held = (record for record in records if record.body.get("held"))
        counts.update({(job.crew_id, _work(each), "waited in place", _WAIT_REMEDY) for each in held})
    return [
        Advice(crew_id=crew_id, work=work, problem=problem, jobs=jobs, remedy=how)
        for (crew_id, work, problem, how), jobs in counts.most_common()
    ]


def _work(record: Record) -> str:
    contact = contact_of(record)
    return f"{record.kind} {record.name!r}" + (f" ({contact})" if contact else "")
