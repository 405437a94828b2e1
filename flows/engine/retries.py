"""Whether a job that has failed is tried again by itself, and when."""

from __future__ import annotations

import time

from crewledger.flows.engine import failures
from crewledger.flows.engine.journal.index import succeeded
from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.engine.scopes.run import Run
from crewledger.flows.model.retry import DEFAULT_RETRY
from crewledger.flows.model.views import JobError, moment
from crewledger.flows.model.waits import Wait
from crewledger.flows.store.records import SKIPPED, enclosing
from crewledger.flows.store.stores import Stores


def plan(stores: Stores, run: Run, raised: BaseException, error: JobError) -> Wait | JobError:
    """The wait for the next try, or else the error to fail with, which says why there is none."""
    job = run.job
    retry = run.limits.policy.retry or (None if job.attended else DEFAULT_RETRY)
    if error.failure_class != "transient" or retry is None or retry.max_attempts == 1:
        return error

    def refused(why: str) -> JobError:
        return error.model_copy(update={"message": f"{error.message}. It was not retried, as {why}"})

    # A retry is a recovery, so it is judged as one: from the stored journal and the ledger.
    run.recorder.save()
    found = uncertainty.assess(stores.records(job), stores.ledger.of_job(job.id))
    if reason := found.reason():
        return refused(reason)
    cause = failures.deciding(raised)
    with run.lock:
        if (progress := _progress(run)) > job.furthest_progress:
            job.furthest_progress, job.failed_tries = progress, 0
        job.failed_tries += 1
        # Later work was built on a replayed error, so every attempt would be given it again.
        job.retries_spent = job.failed_tries >= retry.max_attempts or failures.is_replayed(cause)
    if job.retries_spent:
        message = f"{error.message}. It was tried {job.failed_tries} times without getting further"
        return error.model_copy(update={"message": message})
    due = time.time() + retry.delay(job.failed_tries, failures.retry_after(raised))
    if job.clock == "wall" and job.deadline is not None and due >= job.deadline:
        return refused("its timeout would pass before the next try")
    facts = {"due_at": moment(due), "failures": job.failed_tries, "max_attempts": retry.max_attempts}
    wait = Wait.of("retry", f"retry_{job.attempt}", **facts, attended=job.attended, error=error.model_dump())
    run.note("retry", arguments={name: wait.details[name] for name in facts})
    return wait


def _progress(run: Run) -> int:
    """How much finished work this attempt has passed or done.

    Work that the code no longer comes to does not count, so making a different call in each attempt is no progress.
    """
    done = {key for key, record in run.journal.records.items() if succeeded(record) and record.kind != "memo"}
    skipped = {key for key in done & run.reached if run.journal.records[key].kind in SKIPPED}
    return sum(key in run.reached or not skipped.isdisjoint(enclosing(key)) for key in done)
