"""A job that took another job's effect as done does not go on unawares once that effect has been undone."""

from __future__ import annotations

from contextlib import suppress

from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.receipts import UnknownReceipt


def stop_if_undone_elsewhere(root: Scope) -> None:
    """Such an effect has a business key, or was kept by a fork. Any other has the job's own id in its operation id."""
    run, job = root.run, root.run.job
    if job.compensation or run.is_dry:
        return
    for record in list(run.journal.records.values()):
        if record.kind != "effect" or record.status != "returned" or not record.ref or record.ref.startswith(job.id):
            continue
        with suppress(UnknownReceipt):
            receipt, waiver = run.ledger.get(record.ref), f"undone {record.key}"
            if receipt.undo_status not in (None, "not_applied") and waiver not in job.waived:
                message = (
                    f"the job took {record.name!r} as done by job {receipt.action_id!r}, and that has undone it since; "
                    "fork this job to perform it anew, or resume it to go on without it"
                )
                root.abort(needs_review("EffectUndone", message, waiver=waiver))
