"""What the stores rely on, of every database. Each `connect()` stands for another process or node."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from crewledger.flows.model.errors import Conflict
from crewledger.flows.model.job import Event
from crewledger.flows.model.request import Request
from crewledger.receipts import IncompatibleStore, NotApplied, OutcomeUncertain, PayloadConflict, StoreError
from crewledger.receipts import ledger as ledger_module
from crewledger.receipts.receipt import Intent, Origin
from crewledger.receipts.support.errors import ApprovalConflict, ApprovalRequired, Fenced
from crewledger.receipts.support.procedure import drive

SET = "INSERT INTO meta (name, value) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"


def race(count, call):
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait()
        return call(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def intent(operation_id, performed):
    def perform():
        yield lambda: performed.append(operation_id)

    return Intent(operation_id, {}, perform, origin=Origin("job", operation_id, 1))


def test_those_who_open_an_empty_store_at_once_get_the_same_one(connect):
    assert len(set(race(4, lambda _: connect().ledger.store_id))) == 1


def test_a_newer_format_is_refused(connect):
    connect().database.write(lambda transaction: transaction.execute(SET, ["format_version", "99"]).rowcount)
    with pytest.raises(IncompatibleStore, match="format version 99"):
        connect()


def test_a_write_that_raises_leaves_nothing(connect):
    database = connect().database

    def work(transaction):
        transaction.execute(SET, ["half", "done"])
        raise KeyError

    with pytest.raises(KeyError):
        database.write(work)
    with pytest.raises(StoreError):
        database.write(lambda transaction: [transaction.execute(sql, ["half", "done"]) for sql in (SET, "NO SQL ? ?")])
    assert "half" not in database.meta()


def test_values_come_back_as_they_went_in_and_text_sorts_by_bytes(connect):
    database = connect().ledger.database
    rows = [(text, 2**62) for text in ("B", "a", "-", "é", "100% 'sure'?", "\\N", "😀")]
    database.write(lambda transaction: transaction.executemany("INSERT INTO fences VALUES (?, ?)", rows))
    stored = database.read("SELECT * FROM fences WHERE state_id <> '%?' ORDER BY state_id")
    assert [tuple(dict(row).values()) for row in stored] == sorted(rows)
    [row] = database.read("SELECT SUM(fence / fence) AS total, MAX(? + 0.0) AS time FROM fences", [1e9 + 1 / 3])
    assert (type(row["total"]), row["total"], row["time"]) == (int, 7, 1e9 + 1 / 3)


@pytest.mark.parametrize("turns", [["one", "one"], [None, None], ["one", None]])
def test_what_a_write_reads_in_its_turn_stays_true(connect, turns):
    databases = [connect().database for _ in range(2)]
    databases[0].write(lambda transaction: transaction.execute(SET, ["count", "0"]).rowcount)

    def add_one(transaction):
        seen = transaction.execute("SELECT value FROM meta WHERE name = 'count'").fetchone()["value"]
        transaction.execute(SET, ["count", str(int(seen) + 1)])

    race(4, lambda index: [databases[index % 2].write(add_one, lock_key=turns[index % 2]) for _ in range(10)])
    assert databases[0].meta()["count"] == "40"


def test_racing_callers_perform_once_and_share_the_result(connect):
    ledgers, performed = [connect().ledger for _ in range(3)], []
    receipts = race(6, lambda i: ledgers[i % 3].apply_once("pay", {"cents": 5}, lambda _: performed.append(i) or i))
    assert len(performed) == 1 and {receipt.result for receipt in receipts} == set(performed)
    with pytest.raises(PayloadConflict):
        ledgers[0].apply_once("pay", {"cents": 6}, performed.append)


def test_an_effect_that_raised_waits_for_evidence(connect):
    first, second = connect().ledger, connect().ledger

    def not_found(_):
        raise NotApplied

    with pytest.raises(ZeroDivisionError):
        first.apply_once("pay", {}, lambda _: 1 / 0)
    with pytest.raises(OutcomeUncertain):
        second.apply_once("pay", {}, lambda _: "again")
    assert second.apply_once("pay", {}, lambda _: "again", reconcile=not_found).result == "again"


def test_a_fence_waits_for_an_intent_that_has_passed_it(connect, monkeypatch):
    """Or whoever raised the fence would see no receipt, and take the effect for one that never began."""
    old, new = connect().ledger, connect().ledger
    checked, commit, record = threading.Event(), threading.Event(), ledger_module.record_intent

    def record_and_linger(*arguments, **named):
        claim = record(*arguments, **named)
        checked.set()
        commit.wait()
        return claim

    def take_over():
        new.raise_fence("job", 2)
        return new.of_job("job")

    monkeypatch.setattr(ledger_module, "record_intent", record_and_linger)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(drive, old.apply(intent("first", [])))
        checked.wait()
        seen = pool.submit(take_over)
        with suppress(TimeoutError):
            seen.result(timeout=0.3)
        commit.set()
        assert [receipt.operation_id for receipt in seen.result()] == ["first"]
    performed = []
    with pytest.raises(Fenced):
        drive(old.apply(intent("second", performed)))
    assert not performed


def test_racing_approvers_decide_once(connect):
    books = [connect().ledger.approvals for _ in range(4)]
    asked = books[0].request(intent("pay", []), started_by=[], ttl=600)

    def decide(n):
        verdict = ("approved", "rejected")[n % 2]
        with suppress(ApprovalConflict):
            return books[n].decide(asked.approval_id, verdict, approver=f"a{n}", payload_hash=asked.payload_hash)

    assert [decided for decided in race(4, decide) if decided] == [books[0].get(asked.approval_id)]


def test_an_approval_is_spent_once(connect):
    ledgers, performed = [connect().ledger for _ in range(4)], []

    def refuse():
        yield lambda: performed.append("tried")
        raise NotApplied

    gated = replace(intent("pay", performed), perform=refuse, gated=True)
    asked = ledgers[0].approvals.request(gated, started_by=[], ttl=600)
    ledgers[0].approvals.decide(asked.approval_id, "approved", approver="a", payload_hash=asked.payload_hash)

    def apply(index):
        with pytest.raises((NotApplied, ApprovalRequired)):
            drive(ledgers[index].apply(gated))

    race(4, apply)
    assert performed == ["tried"]


def test_one_action_is_admitted_once_and_claimed_once(connect):
    nodes = [connect() for _ in range(4)]
    assert len({job.id for job in race(4, lambda i: nodes[i].admit(Request("crew", "action", {"n": 1})))}) == 1
    assert Counter(map(bool, race(4, lambda i: nodes[i].claim("action", f"owner-{i}")))) == {True: 1, False: 3}
    with pytest.raises(Conflict):
        nodes[0].admit(Request("crew", "action", {"n": 2}))


def test_racing_changes_number_their_events_without_gaps(connect):
    nodes = [connect() for _ in range(3)]
    nodes[0].admit(Request("crew", "action", {"text": "NUL \0 survives"}))
    race(3, lambda i: [nodes[i].states.change("action", "test", lambda *_: [Event("tick", {})]) for _ in range(5)])
    job = nodes[0].states.get("action")
    assert [event.sequence for event in nodes[1].events(job)] == list(range(16)) and job.event_count == 16
    assert nodes[2].states.input(job) == {"text": "NUL \0 survives"}


def test_an_attempt_that_lost_its_job_writes_nothing(connect):
    old, new = connect(), connect()
    old.admit(Request("crew", "action", {}))
    stale = old.claim("action", "an-owner-that-is-gone")
    assert new.recover("action", auto_resume=True).phase == "queued"
    fresh = new.claim("action", "its-successor")
    with pytest.raises(Fenced):
        old.states.save_attempt(stale, "perform", [], lambda _: None)
    assert new.states.get("action") == fresh
