"""The errors for a job that a script cannot finish, each with the commands that let it go on."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from crewledger.flows.model.terminal_text import harmless
from crewledger.flows.model.views import Job
from crewledger.flows.script.errors import JobStopped, NeedsAnswer, NeedsReview
from crewledger.receipts.db.database import is_url

StateDir = str | os.PathLike[str]


def needs_answer(asker: Job, job: Job, state_dir: StateDir) -> NeedsAnswer:
    lines = [f"job {job.action_id!r} waits for a person, and there is no terminal to ask at. Answer it:"]
    for entry in asker.waiting_for:
        if entry["kind"] == "feedback":
            answer = f"feedback {shlex.quote(asker.action_id)} {entry['request_id']} TEXT"
            lines += [f"  # {harmless(entry['message'])[:300]}", _command(answer, state_dir)]
        elif entry["kind"] == "approval":
            lines += [
                f"  # may {harmless(entry['name'])} happen? `crewledger approvals` shows its payload",
                _command(f"approve {entry['request_id']} --approver NAME", state_dir),
            ]
    return NeedsAnswer("\n".join([*lines, f"Then run this again with action_id={job.action_id!r}."]), job)


def needs_review(job: Job, reason: str, state_dir: StateDir) -> NeedsReview:
    lines = [
        f"job {job.action_id!r} needs review: {reason}",
        _command(f"inspect {shlex.quote(job.action_id)}", state_dir),
    ]
    for effect in job.uncertain_effects:
        lines += [
            f"  # did {harmless(effect.name)} happen?",
            _command(f"resolve {effect.receipt_id} applied|not_applied", state_dir),
        ]
    again = f"run this again with action_id={job.action_id!r}"
    if job.uncertain_effects:
        lines.append(f"Then {again}.")
    elif job.error and job.error.type == "ReplayDrift":
        lines.append(f"To go on with the changed code, {again} and accept_changes=True.")
    else:
        lines.append(f"Once you have looked, {again} and resume=True.")
    return NeedsReview("\n".join(lines), job)


def stopped(job: Job) -> JobStopped:
    if job.error is None:
        why = f" ({job.cancel_reason})" if job.cancel_reason else ""
        return JobStopped(f"job {job.action_id!r} was cancelled{why}; use a new action id to start again", job)
    undone = "; its effects were undone, so use a new action id to start again" if job.compensation else ""
    return JobStopped(f"job {job.action_id!r} failed with {job.error.type}: {job.error.message}{undone}", job)


def _command(words: str, state_dir: StateDir) -> str:
    # A database's address may hold its password.
    store = "--database-url URL" if is_url(state_dir) else f"--state-dir {shlex.quote(str(Path(state_dir)))}"
    return f"  crewledger {words} {store}"
