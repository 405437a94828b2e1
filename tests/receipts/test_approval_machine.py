"""Whoever asks, decides and tries in whatever order, a gated effect runs once for each approval of that very call."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from crewledger.receipts import ApprovalConflict, Ledger, NotApplied, PayloadConflict
from crewledger.receipts.receipt import Intent, Origin
from crewledger.receipts.support.errors import ApprovalRequired
from crewledger.receipts.support.procedure import drive

calls = st.tuples(st.sampled_from(["job", "job", "fork"]), st.sampled_from([1, 1, 2]))


class Gate(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.ledger = Ledger(Path(self.folder.name, "ledger"))
        self.granted, self.entered = Counter(), Counter()
        self.bound_payload = None

    def teardown(self):
        self.ledger.close()
        self.folder.cleanup()

    def intent(self, call):
        def perform():
            self.entered[call] += 1
            self.bound_payload = call[1]
            # Declining leaves the operation open, so that only the approval stands between it and another try.
            raise NotApplied

        return Intent("pay", call[1], perform, name="pay", origin=Origin(call[0], "key", 1), gated=True)

    @rule(call=calls, verdict=st.sampled_from(["approved", "approved", "approved", "rejected"]), right=st.booleans())
    def decide(self, call, verdict, right):
        approvals = self.ledger.approvals
        asked = approvals.request(self.intent(call), started_by=[], ttl=3600)
        word = {"approver": "approver", "payload_hash": asked.payload_hash if right else "0"}
        if right and asked.status == "pending":
            assert approvals.decide(asked.approval_id, verdict, **word).status == verdict
            self.granted[call] += verdict == "approved"
        else:
            with pytest.raises(ApprovalConflict):
                approvals.decide(asked.approval_id, verdict, **word)

    @rule(call=calls)
    def apply(self, call):
        expected = NotApplied if self.granted[call] > self.entered[call] else ApprovalRequired
        with pytest.raises(expected if self.bound_payload in (None, call[1]) else PayloadConflict):
            drive(self.ledger.apply(self.intent(call)))

    @invariant()
    def each_try_spent_an_approval(self):
        assert self.entered <= self.granted
        assert sum(bool(found.receipt_id) for found in self.ledger.approvals.page()) == self.entered.total()


TestGate = Gate.TestCase
TestGate.settings = settings(max_examples=40, stateful_step_count=20)
