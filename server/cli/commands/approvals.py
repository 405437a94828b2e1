"""`crewledger approvals`, `approve` and `reject`."""

from __future__ import annotations

import json
import shlex
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import click

from crewledger.receipts.approvals import ApprovalStatus, Verdict
from crewledger.server.cli.display import (
    Document,
    brief,
    document,
    local_time,
    print_fields,
    print_json,
    print_table,
    say,
)
from crewledger.server.cli.options import client_options, combined, json_option, page_options
from crewledger.server.cli.registries import unused_registry_options

if TYPE_CHECKING:
    from crewledger.flows.api.job_api import JobApi


@click.command()
@click.argument("approval_id", required=False)
@click.option("--status", type=click.Choice([*get_args(ApprovalStatus), "all"]), default="pending", show_default=True)
@click.option("--job", "--action-id", "action_id", help="Only those of the job with this action id.")
@page_options(most=1000)
@client_options
@unused_registry_options
@json_option
def approvals(client: JobApi, approval_id: str | None, as_json: bool, **filters: Any) -> None:
    """List the effects that wait for approval, or show one with its whole payload."""
    answer = document(client.approval(approval_id) if approval_id else client.approvals_page(**filters))
    if as_json:
        print_json(answer)
    elif approval_id:
        _print_approval(answer)
    else:
        rows = (
            (
                *map(row.get, ("approval_id", "action_id", "name", "status")),
                local_time(row["expires_at"]),
                brief(row["payload"]),
            )
            for row in answer["approvals"]
        )
        print_table(("APPROVAL", "JOB", "EFFECT", "STATUS", "EXPIRES", "PAYLOAD"), rows, empty="No approvals.")
        if answer["next_cursor"]:
            say(f"There are more; add --cursor {answer['next_cursor']}", err=True)


_decision_options = combined(
    click.argument("approval_id"),
    click.argument("hash_argument", metavar="[PAYLOAD_HASH]", required=False),
    click.option("--payload-hash", "--hash", help="The hash of the payload that you have read."),
    click.option("--note", help="Why."),
    click.option("--approver", "--as", help="Who decides. With --url, the token says that."),
    click.option("--yes", "-y", is_flag=True, help="Do not ask at the terminal."),
    client_options,
    unused_registry_options,
    json_option,
)


@click.command()
@_decision_options
def approve(**given: Any) -> None:
    """Let an effect happen once. Without a hash, a terminal shows the payload and asks first."""
    _decide("approved", **given)


@click.command()
@click.option("--continue", "continue_", is_flag=True, help="Give the job the note, and let it go on.")
@_decision_options
def reject(**given: Any) -> None:
    """Refuse an effect, and so end its job unless --continue is given."""
    _decide("rejected", **given)


def _decide(
    verdict: Verdict,
    client: JobApi,
    approval_id: str,
    hash_argument: str | None,
    payload_hash: str | None,
    note: str | None,
    approver: str | None,
    yes: bool,
    as_json: bool,
    continue_: bool = False,
) -> None:
    hashes = {given for given in (hash_argument, payload_hash) if given is not None}
    if len(hashes) > 1:
        raise click.UsageError("give one payload hash")
    asks = not (hashes or yes or as_json) and sys.stdin.isatty()
    if not hashes:
        # An approval's payload never changes, so its id names the payload as well.
        hashes = {(shown := document(client.approval(approval_id)))["payload_hash"]}
        if asks and shown["status"] == "pending":
            _print_approval(shown)
            click.confirm("Approve this?" if verdict == "approved" else "Reject this?", abort=True)
    decide = client.approve if verdict == "approved" else partial(client.reject, continue_=continue_)
    decide(approval_id, hashes.pop().strip(), note=note, approver=approver, wait=False)
    approval = document(client.approval(approval_id))
    if as_json:
        print_json(approval)
        return
    if not asks:
        _print_approval(approval)
    action_id = shlex.quote(approval["action_id"])
    if verdict == "approved" or continue_:
        say(f"A server runs the job on. Without one: crewledger resume {action_id}", err=True)
    elif client.get(approval["action_id"]).phase == "compensating":
        say(f"A server undoes the job's effects. Without one: crewledger undo {action_id}", err=True)
    else:
        say("The job ends as rejected.", err=True)


def _print_approval(approval: Document) -> None:
    labels = {"approval_id": "Approval", "status": "Status", "action_id": "Job", "name": "Effect"}
    labels |= {"payload_hash": "Payload hash", "approver": "Decided by", "note": "Note", "receipt_id": "Receipt"}
    print_fields(
        {label: approval[name] for name, label in labels.items()} | {"Expires": local_time(approval["expires_at"])}
    )
    say(json.dumps(approval["payload"], indent=2, ensure_ascii=False))
