"""A copy of a live state directory, which is itself a state directory."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from crewledger.flows import doubt
from crewledger.flows.errors import Conflict
from crewledger.flows.job import Event, JobError, JobState
from crewledger.flows.jobs import Jobs
from crewledger.flows.store.directory import LEDGER_FILE, STATE_FILE
from crewledger.receipts import StoreError
from crewledger.receipts.database import Transaction
from crewledger.receipts.sqlite import sync_to_disk


class Backup(BaseModel):
    path: Path
    taken_at: datetime
    jobs: int
    #: Jobs that had not ended. In the copy they wait for review.
    unfinished: list[str]


def back_up(jobs: Jobs, destination: Path) -> Backup:
    """Copy both databases into a new or empty folder. Until the copy is whole, the folder has no ledger."""
    taken_at = datetime.now(UTC)
    try:
        destination.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(destination.iterdir()):
            raise Conflict(f"{destination} is not empty; back up into a new folder")
        destination.chmod(0o700)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination) as name:
            scratch = Path(name)
            # A receipt is written before the progress that rests on it. Copied last, the ledger has every one.
            jobs.database.copy_to(scratch / STATE_FILE)
            jobs.ledger.database.copy_to(scratch / LEDGER_FILE)
            with closing(Jobs.open(scratch)) as copy:
                unfinished = _hold_for_review(copy, taken_at)
                [count] = copy.database.read("SELECT COUNT(*) AS jobs FROM jobs")
            for file in (STATE_FILE, LEDGER_FILE):
                sync_to_disk((scratch / file).rename(destination / file))
        for folder in (destination, destination.parent):
            sync_to_disk(folder)
    except OSError as error:
        raise StoreError(f"cannot back up into {destination}: {error.strerror}") from error
    return Backup(path=destination, taken_at=taken_at, jobs=count["jobs"], unfinished=unfinished)


def _hold_for_review(copy: Jobs, taken_at: datetime) -> list[str]:
    """The original goes on working, so no job of the copy, not even a queued one, is known to be where it stands."""
    message = (
        f"the job was restored from a backup of {taken_at:%Y-%m-%d %H:%M:%S} UTC, and nothing records what it did "
        "after that; check the outside systems before you resume it"
    )

    def hold(found: doubt.Doubt, job: JobState, _: Transaction) -> Sequence[Event]:
        job.uncertain_effects = doubt.listed(found.effects)
        job.stopped_by = [receipt.receipt_id for receipt in found.blocking]
        if job.stopping == "cancel":
            return [job.cancel(in_doubt=True)]
        return [job.fail(JobError(type="Restored", message=message), "needs_review", in_doubt=True)]

    rows = copy.database.read("SELECT action_id FROM jobs WHERE status = 'running' ORDER BY state_id")
    unfinished = [row["action_id"] for row in rows]
    for job in map(copy.states.get, unfinished):
        found = doubt.assess(copy.records(job), copy.ledger.of_job(job.id))
        copy.states.change(job.action_id, "backup", partial(hold, found))
    # The ledger is the newer copy, and its fences could refuse every later attempt. No attempt is alive in a copy.
    copy.ledger.database.write(lambda transaction: transaction.execute("DELETE FROM fences").rowcount)
    # The original may yet spend these.
    unspent = "UPDATE approvals SET status = 'withdrawn', nonce = NULL, unheard = 0 WHERE nonce IS NOT NULL"
    copy.ledger.database.write(lambda transaction: transaction.execute(unspent).rowcount)
    return unfinished
