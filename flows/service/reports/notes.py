"""Rows of the timeline that the journal lacks, since they tell of things that the job's code has not seen."""

from __future__ import annotations

import json

from crewledger.flows.model.job import JobState
from crewledger.flows.service.signals import unread_rows
from crewledger.flows.store.records import Record
from crewledger.flows.store.stores import Stores
from crewledger.flows.store.waits import read_comments

#: Rows for comments are numbered from here, after those of the journal and of unread signals.
_FIRST_COMMENT_ROW = 2 * 10**9


def note_rows(stores: Stores, job: JobState) -> list[Record]:
    """The comments that came with answers, each under its question, and the unread signals."""
    comments = [
        Record(
            began=_FIRST_COMMENT_ROW + row["began"],
            key=f"{row['key']}/note:comment#0",
            kind="note",
            name="comment",
            attempt=row["attempt"],
            started_at=row["settled_at"],
            status="returned",
            body={"result": json.loads(row["comment_json"])},
        )
        for row in read_comments(stores.database, job.id)
    ]
    return comments + unread_rows(stores, job)
