"""One caller at a time: what each kind of receipt does to the next call."""

import gc
import math
import sqlite3
import stat
import threading
from contextlib import closing
from datetime import date
from decimal import Decimal
from unittest.mock import Mock

import pytest

from crewledger.receipts import (
    AlreadySettled,
    IncompatibleStore,
    Ledger,
    NotApplied,
    OutcomeUncertain,
    PayloadConflict,
    StoreError,
    UnknownReceipt,
    UnstorableValue,
)
from crewledger.receipts.receipt import Intent, Origin
from crewledger.receipts.support.errors import Fenced
from crewledger.receipts.support.procedure import blocking, drive


@pytest.fixture
def pay():
    return Mock(return_value="paid")


@pytest.fixture
def doubted(ledger):
    with pytest.raises(TimeoutError):
        ledger.apply_once("op", {}, Mock(side_effect=TimeoutError("no reply")))
    return ledger.get("op")


def test_a_repeat_gets_the_stored_result_with_its_types(path, ledger):
    result = {"on": date(2026, 1, 2), "amount": Decimal("1.10"), 7: (b"\0", {1})}
    pay = Mock(return_value=result)
    first = ledger.apply_once("op", {"a": 1, "b": {"c": 2, "d": 3}}, pay)
    with Ledger(path) as reopened:
        again = reopened.apply_once("op", {"b": {"d": 3, "c": 2}, "a": 1}, pay)
    pay.assert_called_once_with("op")
    assert (first.recovered, again.recovered) == (False, True)
    assert (again.receipt_id, again.result, first.result) == (first.receipt_id, result, result)


def test_the_intent_is_stored_before_the_effect(path, ledger):
    def look(key):
        with closing(sqlite3.connect(path)) as other:
            return other.execute("SELECT operation_id, status FROM receipts").fetchall()

    assert ledger.apply_once("op", {}, look).result == [("op", "pending")]


def test_commits_are_synced(ledger):
    assert ledger.database.read("PRAGMA synchronous")[0][0] == 2


@pytest.mark.parametrize("other", [{"cents": 2}, {"cents": "1"}, {"cents": True}, {"cents": 1, "more": None}, None])
@pytest.mark.parametrize("error", [None, TimeoutError, NotApplied])
def test_another_payload_is_a_conflict_whatever_became_of_the_first(ledger, pay, other, error):
    try:
        ledger.apply_once("op", {"cents": 1}, Mock(side_effect=error, return_value=1))
    except (TimeoutError, NotApplied) as raised:
        assert type(raised) is error
    with pytest.raises(PayloadConflict, match="'op'"):
        ledger.apply_once("op", other, pay, idempotent=True)
    pay.assert_not_called()


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt, SystemExit])
def test_an_effect_that_raised_is_uncertain(ledger, pay, error):
    with pytest.raises(error):
        ledger.apply_once("op", {}, Mock(side_effect=error("bad \ud800 \0 text")))
    with pytest.raises(OutcomeUncertain, match=ledger.get("op").receipt_id):
        ledger.apply_once("op", {}, pay)
    pay.assert_not_called()


def test_not_applied_frees_the_id(ledger, pay):
    with pytest.raises(NotApplied):
        ledger.apply_once("op", {}, Mock(side_effect=NotApplied))
    assert ledger.get("op").status == "not_applied"
    assert ledger.apply_once("op", {}, pay).result == "paid"


def test_reconcile_that_finds_the_effect_spares_it(ledger, doubted, pay):
    receipt = ledger.apply_once("op", {}, pay, reconcile=lambda key: f"found {key}")
    assert (receipt.result, receipt.recovered, receipt.receipt_id) == ("found op", True, doubted.receipt_id)
    pay.assert_not_called()


def test_reconcile_that_says_no_lets_it_happen(ledger, doubted, pay):
    receipt = ledger.apply_once("op", {}, pay, reconcile=Mock(side_effect=NotApplied))
    assert (receipt.result, receipt.recovered) == ("paid", False)


def test_reconcile_that_fails_leaves_the_doubt(ledger, doubted, pay):
    with pytest.raises(OutcomeUncertain) as raised:
        ledger.apply_once("op", {}, pay, reconcile=Mock(side_effect=ConnectionError))
    assert isinstance(raised.value.__cause__, ConnectionError) and ledger.get("op").status == "uncertain"
    pay.assert_not_called()


def test_reconcile_is_not_asked_without_a_doubt(ledger, pay):
    ask = Mock()
    for _ in range(2):
        ledger.apply_once("op", {}, pay, reconcile=ask)
    ask.assert_not_called()


def test_an_idempotent_repeat_that_did_nothing_says_nothing_of_the_first_try(ledger, doubted, pay):
    with pytest.raises(NotApplied):
        ledger.apply_once("op", {}, Mock(side_effect=NotApplied), idempotent=True)
    assert ledger.get("op").status == "uncertain"
    assert ledger.apply_once("op", {}, pay, idempotent=True).result == "paid"


@pytest.mark.parametrize(("outcome", "result", "calls"), [("applied", "by phone", 0), ("not_applied", "paid", 1)])
def test_resolve_settles_a_doubt_once(ledger, doubted, pay, outcome, result, calls):
    assert ledger.resolve(doubted.receipt_id, outcome, "by phone", "asked the bank").note == "asked the bank"
    with pytest.raises(AlreadySettled):
        ledger.resolve(doubted.receipt_id, "not_applied")
    assert (ledger.apply_once("op", {}, pay).result, pay.call_count) == (result, calls)


def test_a_bad_resolution_changes_nothing(ledger, doubted):
    with pytest.raises(ValueError, match="outcome"):
        ledger.resolve("op", "maybe")
    with pytest.raises(UnstorableValue):
        ledger.resolve("op", "applied", math.nan)
    with pytest.raises(UnknownReceipt):
        ledger.resolve("absent", "applied")
    assert ledger.get("op") == doubted


@pytest.mark.parametrize(
    ("payload", "named"),
    [
        ({"a": [1, math.nan]}, r"payload\.a\[1\] is NaN"),
        ({"a": -math.inf}, r"payload\.a is NaN or infinite"),
        ({"a": Decimal("NaN")}, r"payload\.a is NaN"),
        ({"a": {"b": threading.Lock()}}, r"payload\.a\.b is a lock"),
    ],
)
def test_an_unstorable_payload_is_refused_by_name_before_the_effect(ledger, pay, payload, named):
    with pytest.raises(UnstorableValue, match=named):
        ledger.apply_once("op", payload, pay)
    assert ledger.receipts() == [] and not pay.called


@pytest.mark.parametrize("result", [object(), math.nan, {"rows": iter(())}])
def test_an_unstorable_result_never_causes_a_second_effect(ledger, result):
    pay = Mock(return_value=result)
    for _ in range(2):
        with pytest.raises(UnstorableValue, match="was applied"):
            ledger.apply_once("op", {}, pay, idempotent=True)
    with pytest.raises(AlreadySettled):
        ledger.resolve("op", "not_applied")
    ledger.resolve("op", "applied", "supplied")
    assert (ledger.apply_once("op", {}, pay).result, pay.call_count) == ("supplied", 1)


@pytest.mark.parametrize("operation_id", ["", "  ", "x" * 513, "a\0b", "\ud800", 7, None])
def test_a_bad_operation_id_is_refused(ledger, pay, operation_id):
    with pytest.raises((ValueError, TypeError), match="operation id"):
        ledger.apply_once(operation_id, {}, pay)
    pay.assert_not_called()


@pytest.mark.parametrize("functions", [{"perform": "paid"}, {"perform": str, "reconcile": "found"}])
def test_a_value_in_place_of_a_function_leaves_no_doubt(ledger, functions):
    with pytest.raises(TypeError, match="must be a function"):
        ledger.apply_once("op", {}, **functions)
    assert ledger.receipts() == []


def test_an_effect_may_hold_another_but_not_itself(ledger, pay):
    assert ledger.apply_once("outer", {}, lambda _: ledger.apply_once("inner", {}, pay).result).result == "paid"
    with pytest.raises(RuntimeError, match="inside itself"):
        ledger.apply_once("op", {}, lambda key: ledger.apply_once(key, {}, pay))


def test_receipts_page_newest_first(ledger, doubted, pay):
    ids = [ledger.apply_once(f"op{n}", {}, pay).receipt_id for n in range(5)][::-1]
    assert [r.receipt_id for r in ledger.receipts(status="applied", before=ids[1], limit=2)] == ids[2:4]
    assert ledger.receipts(status="uncertain", limit=1) == [doubted]


def test_a_fenced_attempt_records_no_intent(ledger, doubted, pay):
    def apply(operation_id, fence):
        origin = Origin("job", "call", fence)
        return drive(ledger.apply(Intent(operation_id, {}, lambda: blocking(pay), idempotent=True, origin=origin)))

    ledger.raise_fence("job", 2)
    ledger.raise_fence("job", 1)
    for operation_id in ("new", "op"):
        with pytest.raises(Fenced):
            apply(operation_id, 1)
    assert ledger.receipts() == [doubted] and not pay.called
    assert apply("new", 2).result == "paid"


def test_what_is_opened_after_closing_is_closed_with_the_ledger(tmp_path, pay, recwarn):
    ledger = Ledger(tmp_path / "late.sqlite3")
    ledger.close()
    ledger.apply_once("late", {}, pay)
    del ledger
    gc.collect()
    assert [str(warning.message) for warning in recwarn if "late.sqlite3" in str(warning.message)] == []


def test_its_files_are_private(tmp_path, ledger, pay):
    ledger.apply_once("op", {}, pay)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*")} == {0o600, 0o700}


def test_another_programs_database_is_left_alone(path):
    with closing(sqlite3.connect(path)) as other:
        other.execute("CREATE TABLE customers (name)")
    before = path.read_bytes()
    with pytest.raises(IncompatibleStore, match="another program"):
        Ledger(path)
    assert path.read_bytes() == before


def test_a_deleted_file_stops_effects(path, ledger, pay):
    path.unlink()
    with pytest.raises(StoreError, match="deleted or replaced"):
        ledger.apply_once("op", {}, pay)
    assert not pay.called and not path.exists()
