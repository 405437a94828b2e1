"""Why a gated effect cannot happen without an approval, or twice on one approval.

An approval is asked for one payload of one operation of one job. Approving gives it a nonce, and the transaction that
records the effect's intent takes that nonce away. Each of those moves is one guarded statement.
"""

from __future__ import annotations

import json
import math
import secrets
import time
from dataclasses import asdict, dataclass
from typing import Any, Literal

from crewledger.receipts import audit, codec
from crewledger.receipts.db.database import Database, Row, Transaction, ordered_id, storable, where
from crewledger.receipts.receipt import Intent, Receipt
from crewledger.receipts.support.errors import ApprovalConflict, ApprovalRequired, SelfApproval, UnknownApproval

#: "withdrawn": the job ended before the approval was decided or spent.
ApprovalStatus = Literal["pending", "approved", "rejected", "expired", "withdrawn"]
Verdict = Literal["approved", "rejected"]

_BOUND = "state_id = ? AND operation_id = ? AND name = ? AND payload_hash = ?"
_OPEN = "receipt_id IS NULL AND status IN ('pending', 'approved')"


@dataclass(frozen=True)
class Approval:
    approval_id: str
    status: ApprovalStatus
    state_id: str
    action_id: str
    crew_id: str
    #: With `name`, the resource that may be acted on.
    operation_id: str
    name: str
    payload_hash: str
    payload_json: str
    #: The principals who started the job, and so may not approve it.
    started_by: list[str]
    created_at: float
    expires_at: float
    approver: str | None = None
    note: str | None = None
    decided_at: float | None = None
    #: The receipt that it was spent on.
    receipt_id: str | None = None
    #: The call of the job that asked for it.
    call_key: str | None = None
    #: Whether it was rejected with leave for the job to go on.
    continued: bool = False


class Approvals:
    def __init__(self, database: Database) -> None:
        self.database = database

    def request(self, intent: Intent, *, started_by: list[str], ttl: float) -> Approval:
        """This call's unspent approval, even a rejected or expired one. If it has none, ask for one.

        A rejection that let the job go on answers only the call that asked, so an equal call after it asks anew.
        """
        origin, operation_id, name, payload = intent.origin, intent.operation_id, intent.name, intent.payload
        if origin is None:
            raise ValueError("an approval is bound to a job, and this intent has no origin")
        now = time.time()
        bound = (origin.state_id, operation_id, storable(name), codec.digest(payload))
        new = Approval(
            approval_id=f"appr_{ordered_id().replace('-', '')}",
            status="pending",
            state_id=origin.state_id,
            action_id=origin.action_id,
            crew_id=origin.crew_id,
            operation_id=operation_id,
            name=storable(name) or "",
            payload_hash=codec.digest(payload),
            payload_json=codec.dumps(payload),
            started_by=started_by,
            created_at=now,
            expires_at=now + ttl,
            call_key=origin.call,
        )
        row = asdict(new) | {"started_by": json.dumps(started_by), "continued": 0}

        def ask(transaction: Transaction) -> Approval:
            sql = f"SELECT * FROM approvals WHERE {_BOUND} AND continued = 1 AND call_key = ?"
            if rejection := transaction.execute(sql, (*bound, origin.call)).fetchone():
                return _approval(rejection)
            transaction.execute(
                f"INSERT INTO approvals ({', '.join(row)}) VALUES ({', '.join('?' * len(row))}) ON CONFLICT DO NOTHING",
                list(row.values()),
            )
            sql = f"SELECT * FROM approvals WHERE {_BOUND} AND receipt_id IS NULL AND status <> 'withdrawn'"
            return _approval(transaction.execute(f"{sql} ORDER BY approval_id DESC", bound).fetchone())

        return self.database.write(ask)

    def rejections(self, intent: Intent) -> list[Approval]:
        """Oldest first: the rejections of equal calls in the same job, after which the job went on."""
        bound = [intent.origin and intent.origin.state_id, storable(intent.name), codec.digest(intent.payload)]
        clause = "WHERE state_id = ? AND name = ? AND payload_hash = ? AND continued = 1 ORDER BY approval_id"
        return self._select(clause, bound)

    def decide(
        self,
        approval_id: str,
        verdict: Verdict,
        *,
        approver: str,
        payload_hash: str,
        note: str | None = None,
        continued: bool = False,
    ) -> Approval:
        seen = self.get(approval_id)
        if verdict == "approved" and approver in seen.started_by:
            raise SelfApproval(f"{approver!r} started job {seen.action_id!r}, so someone else must approve it")
        nonce = secrets.token_hex(16) if verdict == "approved" else None

        def write(transaction: Transaction) -> bool:
            now = time.time()
            if not transaction.execute(
                "UPDATE approvals SET status = ?, approver = ?, note = ?, nonce = ?, decided_at = ?, unheard = 1, "
                "continued = ? WHERE approval_id = ? AND status = 'pending' AND payload_hash = ? AND expires_at > ?",
                (
                    *(verdict, approver, storable(note), nonce, now, int(continued)),
                    *(approval_id, storable(payload_hash), now),
                ),
            ).rowcount:
                return False
            _audit(transaction, approver, verdict, seen)
            return True

        decided, latest = self.database.write(write), self.get(approval_id)
        if decided:
            return latest
        if latest.status == "pending":
            raise ApprovalConflict(f"that is not the payload hash of approval {approval_id}; read the approval again")
        raise ApprovalConflict(f"approval {approval_id} is {latest.status}, and can no longer be decided")

    def lapse(self, approval: Approval, status: Literal["expired", "withdrawn"], actor: str) -> None:
        """End an approval that is undecided or unspent."""

        def write(transaction: Transaction) -> None:
            if transaction.execute(
                "UPDATE approvals SET status = ?, nonce = NULL, decided_at = COALESCE(decided_at, ?), unheard = 1 "
                f"WHERE approval_id = ? AND {_OPEN}",
                (status, time.time(), approval.approval_id),
            ).rowcount:
                _audit(transaction, actor, status, approval)

        self.database.write(write)

    def mark_delivered(self, approval: Approval) -> None:
        """Its job has been told of the outcome."""
        sql = "UPDATE approvals SET unheard = 0 WHERE approval_id = ?"
        self.database.write(lambda transaction: transaction.execute(sql, [approval.approval_id]).rowcount)

    def forget(self, state_ids: list[str]) -> None:
        """Drop the payloads and notes of ended jobs. Who decided on which hash stays."""
        sql = "UPDATE approvals SET payload_json = 'null', note = NULL WHERE state_id = ?"
        self.database.write(lambda transaction: transaction.executemany(sql, [(job,) for job in state_ids]))

    def get(self, approval_id: str) -> Approval:
        if found := self._select("WHERE approval_id = ?", [storable(approval_id)]):
            return found[0]
        raise UnknownApproval(f"no approval has the id {approval_id[:300]!r}")

    def page(
        self,
        *,
        status: ApprovalStatus | None = None,
        state_id: str | None = None,
        crews: tuple[str, ...] | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> list[Approval]:
        """Newest first; `before` is the last approval id of the previous page."""
        clause, values = where(
            {"status = ?": status, "state_id = ?": state_id, "crew_id IN ?": crews, "approval_id < ?": before}
        )
        return self._select(f"{clause} ORDER BY approval_id DESC LIMIT ?", [*values, limit])

    def unspent(self, *, expired_by: float = math.inf) -> list[Approval]:
        """Those that are stored as pending, or as approved and not yet spent."""
        return self._select(f"WHERE {_OPEN} AND expires_at <= ?", [expired_by])

    def undelivered(self) -> list[Approval]:
        """Those whose outcome has yet to be passed on to their job."""
        return self._select("WHERE unheard = 1", [])

    def _select(self, clause: str, values: list[Any]) -> list[Approval]:
        return [_approval(row) for row in self.database.read(f"SELECT * FROM approvals {clause}", values)]


def spend(transaction: Transaction, state_id: str | None, receipt: Receipt, name: str) -> None:
    """Use up the approval of the intent that this transaction records, or raise and so undo that intent."""
    bound = (state_id, receipt.operation_id, storable(name), receipt.payload_hash)
    # Reconciling or finishing an interrupted try needs no second approval.
    spent = f"SELECT 1 FROM approvals WHERE {_BOUND} AND approval_id = ?"
    if receipt.status == "uncertain" and transaction.execute(spent, (*bound, receipt.approval_id)).fetchone():
        return
    row = transaction.execute(
        "UPDATE approvals SET nonce = NULL, receipt_id = ?, unheard = 0 "
        f"WHERE {_BOUND} AND status = 'approved' AND nonce IS NOT NULL AND expires_at > ? RETURNING approval_id",
        (receipt.receipt_id, *bound, time.time()),
    ).fetchone()
    if row is None:
        raise ApprovalRequired(f"{name!r} needs an approval")
    link = "UPDATE receipts SET approval_id = ? WHERE receipt_id = ?"
    transaction.execute(link, (row["approval_id"], receipt.receipt_id))


def _audit(transaction: Transaction, actor: str, action: str, approval: Approval) -> None:
    audit.record(
        transaction, actor, action, action_id=approval.action_id, crew_id=approval.crew_id, subject=approval.approval_id
    )


def _approval(row: Row) -> Approval:
    """An approval whose time has run out unspent is expired, whether or not anyone has written that down."""
    fields = {name: row[name] for name in Approval.__dataclass_fields__}
    fields["started_by"], fields["continued"] = json.loads(row["started_by"]), bool(row["continued"])
    if row["status"] in ("pending", "approved") and not row["receipt_id"] and row["expires_at"] <= time.time():
        fields["status"] = "expired"
    return Approval(**fields)
