"""Whatever is tried in whatever order, and however it fails, an effect happens at most once."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from crewledger.receipts import AlreadySettled, Ledger, NotApplied, OutcomeUncertain, PayloadConflict, UnknownReceipt

ids = st.sampled_from("ab")
STATUS_AFTER = {"works": "applied", "declines": "not_applied", "fails before": "uncertain", "fails after": "uncertain"}


class Receipts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.ledger = Ledger(Path(self.folder.name, "ledger"))
        self.happened = Counter()
        self.payloads, self.statuses = {}, {}

    def teardown(self):
        self.ledger.close()
        self.folder.cleanup()

    @rule(
        key=ids,
        payload=st.sampled_from([1, 1, 1, 2]),
        conduct=st.sampled_from(list(STATUS_AFTER)),
        bank=st.sampled_from([None, "answers", "is down"]),
    )
    def apply(self, key, payload, conduct, bank):
        def perform(key):
            self.happened[key] += conduct in ("works", "fails after")
            if conduct != "works":
                raise NotApplied if conduct == "declines" else TimeoutError
            return key

        def ask(key):
            if bank == "is down":
                raise ConnectionError
            if not self.happened[key]:
                raise NotApplied
            return key

        status = self.statuses.get(key)
        if self.payloads.setdefault(key, payload) != payload:
            error = PayloadConflict
        elif status == "uncertain" and bank != "answers":
            error = OutcomeUncertain
        elif self.happened[key]:
            error, self.statuses[key] = None, "applied"
        else:
            error = {"works": None, "declines": NotApplied}.get(conduct, TimeoutError)
            self.statuses[key] = STATUS_AFTER[conduct]
        if error:
            with pytest.raises(error):
                self.ledger.apply_once(key, payload, perform, reconcile=bank and ask)
        else:
            assert self.ledger.apply_once(key, payload, perform, reconcile=bank and ask).result == key

    @rule(key=ids)
    def resolve(self, key):
        truth = "applied" if self.happened[key] else "not_applied"
        if self.statuses.get(key) == "uncertain":
            self.statuses[key] = self.ledger.resolve(key, truth, key).status
        else:
            with pytest.raises(AlreadySettled if key in self.statuses else UnknownReceipt):
                self.ledger.resolve(key, truth, key)

    @rule()
    def reopen(self):
        self.ledger.close()
        self.ledger = Ledger(Path(self.folder.name, "ledger"))

    @invariant()
    def receipts_tell_the_truth(self):
        assert {receipt.operation_id: receipt.status for receipt in self.ledger.receipts()} == self.statuses
        for key, status in self.statuses.items():
            assert self.happened[key] in {"applied": [1], "not_applied": [0], "uncertain": [0, 1]}[status]


TestReceipts = Receipts.TestCase
TestReceipts.settings = settings(max_examples=40, stateful_step_count=15)
