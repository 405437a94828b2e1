"""A job, laid out for a person. These take the JSON form of a job view or of an inspection."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from crewledger import flows, receipts
from crewledger.server.cli.display import Document, brief, local_time, print_fields, print_table, say

_ENGINE = "|".join(
    [
        r"[^\n]*[/\\](?:crewledger[/\\](?:flows|receipts)|site-packages[/\\]crewai|asyncio)",
        *(re.escape(str(Path(package.__path__[0]))) for package in (flows, receipts)),
    ]
)
# The frame that raised is followed by no other, and so is always shown.
_ENGINE_FRAMES = re.compile(rf'^(?:  File "(?:{_ENGINE})[/\\].*\n(?:    .*\n)*){{2,}}(?=  File ")', re.MULTILINE)
_CHILDREN = "{completed} of {total} completed, {running} running, {failed} failed"


def print_job(job: Document) -> None:
    usage = job["usage"]
    print_fields(
        {
            "Job": job["action_id"],
            "State id": job["state_id"],
            "Crew": job["crew_id"],
            "Status": "interrupted" if job.get("interrupted") else job["status"],
            "Phase": job["phase"],
            "Held": job.get("held"),
            "Undoing": _undoing(job),
            "Attempt": job["attempt"],
            "Forked from": job["forked_from"],
            "Parent": job.get("parent"),
            "Children": job.get("children") and _CHILDREN.format_map(job["children"]),
            "Next try": next((_next_try(wait) for wait in job["waiting_for"] if wait["kind"] == "retry"), None),
            "Created": local_time(job["created_at"]),
            "Content": job["content_removed"],
            "Tokens": usage["total_tokens"] or None,
            "Error": job["error"] and f"{job['error']['type']}: {job['error']['message']}",
        }
    )


def _next_try(wait: Document) -> str:
    return f"{local_time(wait['due_at'])}, after {wait['error']['type']} ({wait['failures']} of {wait['max_attempts']})"


def _undoing(job: Document) -> str | None:
    if not (compensation := job.get("compensation")):
        return None
    left = [f"{undo['name']}: {undo['status']}" for undo in compensation["undos"] if undo["status"] != "undone"]
    return str(compensation["status"]) + (f" ({brief(', '.join(left), 200)})" if left else "")


def effects(job: Document) -> list[Document]:
    """An inspection's receipts without their payloads, each saying whether the job reused it."""
    reused = {entry["receipt_id"] for entry in job["timeline"] if entry["recovered"] or entry["replayed"]}
    names = ("name", "status", "receipt_id", "operation_id", "undone")
    return [
        {name: receipt[name] for name in names} | {"recovered": receipt["receipt_id"] in reused}
        for receipt in job["receipts"]
    ]


def print_effects(job: Document) -> None:
    if found := effects(job):
        _heading(f"Effects: {len(found)}")
        print_table(
            ("NAME", "STATUS", "RECEIPT", "OPERATION", ""),
            (
                (
                    e["name"],
                    "undone" if e["undone"] else e["status"],
                    e["receipt_id"],
                    e["operation_id"],
                    "recovered" * e["recovered"],
                )
                for e in found
            ),
        )


def print_state(job: Document) -> None:
    if isinstance(job["state"], dict) and (fields := {k: brief(v, 100) for k, v in job["state"].items() if k != "id"}):
        _heading("Flow state")
        print_fields(fields)


def print_timeline(job: Document) -> None:
    if job["timeline"] and not job["content_removed"]:
        _heading("Timeline")
        statuses = {receipt["operation_id"]: receipt["status"] for receipt in job["receipts"]}
        rows = (_timeline_row(entry, job, statuses) for entry in job["timeline"])
        print_table(("ROW", "CALL", "STATUS", "ATTEMPT", "TIME", "TOKENS", "REUSED", "DETAIL"), rows)


def print_failure(job: Document, *, traceback: bool) -> None:
    errors = [entry["error"] for entry in job["timeline"] if entry["kind"] == "note" and entry["error"]]
    if job["status"] == "failed" and errors and errors[-1]["type"] == job["error"]["type"]:
        _heading("Exception")
        say((traceback and _folded(errors[-1]["traceback"]).rstrip()) or _exception(errors[-1]))


def print_output(job: Document) -> None:
    if output := job["output"]:
        _heading("Output")
        say(output.get("raw", brief(output, 2000)))


def print_next_steps(job: Document) -> None:
    action_id = shlex.quote(job["action_id"])
    doubts = job["uncertain_effects"]
    if job.get("interrupted"):
        doubts = [each for each in job["receipts"] if each["status"] == "uncertain" and not each["recoverable"]]
    steps = [
        f"crewledger resolve {effect['receipt_id']} applied|not_applied   # did {effect['name']} happen?"
        for effect in doubts
    ]
    for entry in job["waiting_for"]:
        if entry["kind"] == "feedback":
            steps.append(f"crewledger feedback {action_id} TEXT")
        elif entry["kind"] == "approval":
            steps.append(f"crewledger approve {entry['request_id']}")
        elif entry["kind"] == "signal":
            steps.append(f"crewledger signal {action_id} {shlex.quote(entry['name'])} JSON")
        elif entry["kind"] == "timer":
            steps.append(f"crewledger serve   # goes on with it at {entry['due_at']}")
    hopeless = job["phase"] == "rejected" or (job["error"] or {}).get("type") in ("PayloadConflict", "InvalidRequest")
    if compensation := job.get("compensation"):
        if job["status"] == "running" or any(undo["status"] in ("pending", "failed") for undo in compensation["undos"]):
            steps.append(f"crewledger undo {action_id}" + "   # unless a server does it" * (job["status"] == "running"))
    elif job.get("interrupted") or (job["status"] == "failed" and not hopeless and not job["content_removed"]):
        steps.append(f"crewledger resume {action_id}")
    if job["status"] == "failed" and job.get("undoable") and not compensation:
        steps.append(f"crewledger undo {action_id}   # to give it up")
    if steps:
        _heading("Next")
        say("\n".join(steps))


def _timeline_row(entry: Document, job: Document, statuses: dict[str, str]) -> tuple[object, ...]:
    status, seconds = entry["status"], entry["seconds"]
    if entry["error"] and (status == "started" or entry["kind"] == "note"):
        status = "raised"
    elif status == "started" and entry["kind"] in ("effect", "undo") and entry["ref"] in statuses:
        status = statuses[entry["ref"]]
    elif status == "started" and job["waiting_for"]:
        status = "waiting"
    elif status == "started":
        status = "running" if job["phase"] == "executing" and not job["interrupted"] else "interrupted"
    detail = [
        brief(entry["arguments"]) if entry["arguments"] else "",
        "" if entry["result"] is None else f"-> {brief(entry['result'])}",
        brief(_exception(entry["error"]), 100) if entry["error"] else "",
    ]
    return (
        entry["id"],
        f"{'  ' * entry['depth']}{entry['kind']} {brief(entry['name'], 40)}",
        {"returned": "done", "superseded": "tried again"}.get(status, status),
        entry["attempt"] or "",
        "" if seconds is None else f"{seconds:.2f} s",
        entry["usage"].get("total_tokens"),
        "recovered" if entry["recovered"] else "replayed" * entry["replayed"],
        " ".join(filter(None, detail)),
    )


def _folded(traceback: str) -> str:
    """A traceback with the frames of crewledger and CrewAI folded away, so that the user's own stand out."""
    return _ENGINE_FRAMES.sub("  [frames of crewledger and CrewAI; inspect --json has them]\n", traceback)


def _exception(error: Document) -> str:
    return ": ".join(filter(None, (error["type"], error["text"])))


def _heading(text: str) -> None:
    say()
    say(text, bold=True)
