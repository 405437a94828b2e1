"""A resolution's result has the effect's type, and a wrong resolution can be corrected."""

from __future__ import annotations

from datetime import date
from decimal import Decimal

import pytest
from crewai.flow.flow import Flow, listen, start
from pydantic import BaseModel, field_validator

from crewledger.flows import Conflict, InvalidRequest, effect
from crewledger.flows.testing import happened
from crewledger.receipts import AlreadySettled
from support.flows import flow_of


class Transfer(BaseModel):
    number: str

    @field_validator("number")
    @classmethod
    def _is_digits(cls, number):
        assert number.isdigit()
        return number


def uncertain_wire(annotation, **options):
    def wire():
        raise TimeoutError

    wire.__annotations__ = {} if annotation is ... else {"return": annotation}
    return effect(wire, **options)


def stopped(open_runtime, flow):
    runtime = open_runtime(flow)
    return runtime, runtime.start("it", action_id="j").uncertain_effects[0].receipt_id


@pytest.mark.parametrize(
    ("annotation", "wrong", "right", "value"),
    [
        (str, [448812, None], "448812", "448812"),
        ("int | None", ["7", True], 7, 7),
        (Decimal, [[]], "12.50", Decimal("12.50")),
        (tuple[date, int], [["2030-01-02"], ["soon", 3]], ["2030-01-02", 3], (date(2030, 1, 2), 3)),
        ("Transfer", [{"number": 1}, "1"], {"number": "1"}, Transfer(number="1")),
        (Transfer, [{}], Transfer(number="1"), Transfer(number="1")),
        ("KnownOnlyToATypeChecker", [], 5, 5),
        (..., [], "", ""),
    ],
)
def test_a_result_is_checked_and_becomes_the_annotated_type(open_runtime, annotation, wrong, right, value):
    wire = uncertain_wire(annotation)
    runtime, receipt_id = stopped(open_runtime, flow_of(lambda: repr(wire())))
    assert bool(runtime.inspect("j").receipts[0].result_schema) == bool(wrong)
    for result in wrong:
        with pytest.raises(InvalidRequest, match="does not fit what 'wire' returns"):
            runtime.resolve(receipt_id, "applied", result)
    runtime.resolve(receipt_id, "applied", right)
    seen = runtime.inspect("j")
    assert seen.receipts[0].resolved_by in seen.error.message and "may or may not" not in seen.model_dump_json()
    assert runtime.resume("j").output["raw"] == repr(value)


def test_no_result_is_empty_text_where_text_is_returned_and_is_refused_for_a_number(open_runtime):
    text, number = uncertain_wire(str), uncertain_wire(int)
    runtime, receipt_id = stopped(open_runtime, flow_of(lambda: (text(), number())))
    assert runtime.resolve(receipt_id, "applied").result == ""
    with pytest.raises(InvalidRequest, match="None is not of type 'integer'"):
        runtime.resolve(runtime.resume("j").uncertain_effects[0].receipt_id, "applied")


def test_a_wrong_annotation_can_be_overruled(open_runtime):
    wire = uncertain_wire(str)
    runtime, receipt_id = stopped(open_runtime, flow_of(lambda: repr(wire())))
    runtime.resolve(receipt_id, "applied", [1], check=False)
    assert runtime.resume("j").output["raw"] == "[1]"


def test_a_result_that_only_the_type_can_refuse_stops_the_job_until_it_is_corrected(open_runtime):
    wire = uncertain_wire(Transfer)
    runtime, receipt_id = stopped(open_runtime, flow_of(lambda: wire().number))
    runtime.resolve(receipt_id, "applied", {"number": "x"})
    assert f"correct the resolution of receipt {receipt_id}" in runtime.resume("j").error.message
    runtime.resolve(receipt_id, "applied", {"number": "1"}, correct=True)
    assert runtime.resume("j").output["raw"] == "1"


def payout(wire, beside=lambda: None):
    class Payout(Flow):
        @start()
        def pay(self):
            self.state["number"] = wire()
            beside()

        @listen(pay)
        def book(self):
            return self.state["number"].zfill(4)

    return Payout


def test_a_correction_frees_a_job_and_a_business_key_that_a_wrong_result_has_poisoned(open_runtime):
    mailed = []
    mail = effect(lambda: mailed.append("ann"))
    runtime, receipt_id = stopped(open_runtime, payout(uncertain_wire(..., operation_id="wire:1"), mail))
    with pytest.raises(AlreadySettled, match="not a person's resolution"):
        runtime.resolve(receipt_id, "applied", "12", correct=True)
    runtime.resolve(receipt_id, "applied", 12)
    assert runtime.resume("j").error.type == runtime.start("it", action_id="k").error.type == "AttributeError"
    with pytest.raises(AlreadySettled, match="send a correction"):
        runtime.resolve(receipt_id, "applied", "12")
    runtime.resolve(receipt_id, "applied", "12", "it is text", correct=True)
    jobs = [runtime.fork("j"), runtime.resume("j"), runtime.resume("k"), runtime.start("it")]
    assert ([job.output["raw"] for job in jobs], len(mailed)) == (["0012"] * 4, 3)
    actions = [entry.action for entry in runtime.audit(action_id="j").entries if entry.subject == receipt_id]
    assert actions == ["corrected", "resolved"]


def test_a_correction_to_not_applied_has_the_effect_performed_after_which_it_is_final(open_runtime):
    tries = []

    @effect
    def wire():
        tries.append(1)
        if len(tries) == 1:
            raise TimeoutError
        return "7"

    runtime, receipt_id = stopped(open_runtime, payout(wire))
    runtime.resolve(receipt_id, "applied")
    assert runtime.resume("j").status == "failed"
    runtime.resolve(receipt_id, "not_applied", correct=True)
    assert (runtime.resume("j").output["raw"], len(tries)) == ("0007", 2)
    with pytest.raises(AlreadySettled, match="cannot be corrected"):
        runtime.resolve(receipt_id, "not_applied", correct=True)


def test_a_correction_does_not_make_a_resume_repeat_plain_codes_contact(open_runtime):
    runtime, receipt_id = stopped(open_runtime, payout(uncertain_wire(...), lambda: happened("POST")))
    runtime.resolve(receipt_id, "applied", 12)
    runtime.resume("j")
    runtime.resolve(receipt_id, "applied", "12", correct=True)
    with pytest.raises(Conflict, match="step 'pay' ended with the old result of 'wire'"):
        runtime.resume("j")
    assert [(each.name, each.contact) for each in runtime.preview_fork("j")] == [("pay", "POST")]
    assert runtime.fork("j").output["raw"] == "0012"
