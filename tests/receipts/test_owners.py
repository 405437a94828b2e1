"""Many callers at once: threads, tasks, processes, forks and SIGKILL."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock

import pytest

from crewledger.receipts import AlreadySettled, Ledger, OutcomeUncertain
from crewledger.receipts.receipt import Intent
from crewledger.receipts.support.procedure import drive
from support.programs import python

PATIENCE = 60

HOLDER = """
import sys
from crewledger.receipts import Ledger

def perform(key):
    print("performing", flush=True)
    return sys.stdin.readline().strip()

Ledger(sys.argv[1]).apply_once("op", {}, perform)
"""

RACERS = """
import multiprocessing, sys, threading
from crewledger.receipts import Ledger

def race(ledger):
    ledger = ledger or Ledger(sys.argv[1])
    for number in range(25):
        ledger.apply_once(f"op{number}", {}, lambda key: sys.stdout.write(key + "\\n") and sys.stdout.flush())

def keep_busy():
    while not done.is_set():
        shared.raise_fence("job", 1)

shared, done = (Ledger(sys.argv[1]) if sys.argv[2] == "inherited" else None), threading.Event()
if shared:
    threading.Thread(target=keep_busy).start()
children = [multiprocessing.get_context("fork").Process(target=race, args=[shared]) for _ in range(5)]
for child in children:
    child.start()
done.set()
for child in children:
    child.join()
sys.exit(any(child.exitcode for child in children))
"""

PARENT_OF_AN_IDLE_CHILD = """
import os, sys
from crewledger.receipts import Ledger

ledger = Ledger(sys.argv[1])
ledger.apply_once("earlier", {}, str)
ready, tell = os.pipe()
if not os.fork():
    os.write(tell, b".")
    sys.stdin.read()
    os._exit(0)
os.read(ready, 1)
ledger.apply_once("op", {}, lambda key: os.kill(os.getpid(), 9))
"""


def duplicate(ledger, waiting):
    """A second caller, which tells when it has found the receipt pending."""
    return drive(ledger.apply(Intent("op", {}, Mock(side_effect=AssertionError), while_waiting=waiting.set)))


def test_threads_share_one_effect(ledger):
    pay, together = Mock(return_value="paid"), threading.Barrier(16)

    def call(number):
        together.wait(PATIENCE)
        return ledger.apply_once(f"op{number % 2}", {}, pay)

    with ThreadPoolExecutor(16) as pool:
        receipts = list(pool.map(call, range(16)))
    assert pay.call_count == len({r.receipt_id for r in receipts}) == sum(not r.recovered for r in receipts) == 2


@pytest.mark.parametrize("ledger_is", ["inherited", "made by each"])
def test_processes_share_one_effect(path, ledger_is):
    with python(RACERS, path, ledger_is) as racers:
        assert sorted(racers.stdout.read().split()) == sorted(f"op{number}" for number in range(25))
        assert racers.wait() == 0
    with Ledger(path) as ledger:
        assert len(ledger.receipts(status="applied")) == 25


def test_a_duplicate_waits_for_a_live_owner_even_a_frozen_one(path, ledger):
    waiting = threading.Event()
    with ThreadPoolExecutor(1) as pool, python(HOLDER, path) as owner:
        owner.stdout.readline()
        owner.send_signal(signal.SIGSTOP)
        second = pool.submit(duplicate, ledger, waiting)
        assert waiting.wait(PATIENCE)
        with pytest.raises(AlreadySettled, match="pending"):
            ledger.resolve("op", "not_applied")
        owner.send_signal(signal.SIGCONT)
        owner.communicate("paid\n")
        assert (second.result().result, second.result().recovered) == ("paid", True)


def test_a_killed_owner_leaves_a_doubt(path, ledger):
    waiting = threading.Event()
    with ThreadPoolExecutor(1) as pool, python(HOLDER, path) as owner:
        owner.stdout.readline()
        second = pool.submit(duplicate, ledger, waiting)
        assert waiting.wait(PATIENCE)
        owner.kill()
        assert isinstance(second.exception(), OutcomeUncertain)
    assert [receipt.operation_id for receipt in ledger.receipts(status="uncertain")] == ["op"]
    assert ledger.apply_once("op", {}, Mock(side_effect=AssertionError), reconcile=lambda key: 7).result == 7


def test_an_idle_child_does_not_keep_its_dead_parent_alive(path, ledger):
    with python(PARENT_OF_AN_IDLE_CHILD, path) as parent:
        assert parent.wait() == -signal.SIGKILL
        assert ledger.get("op").status == "uncertain"


def test_tasks_share_one_effect(ledger):
    calls = []

    async def pay(key):
        calls.append(key)
        await asyncio.sleep(0)
        return "paid"

    async def race():
        return await asyncio.gather(*(ledger.apply_once_async("op", {}, pay) for _ in range(40)))

    assert {receipt.result for receipt in asyncio.run(race())} == {"paid"} and calls == ["op"]


def test_any_awaitable_is_waited_for(ledger):
    def in_a_thread(key):
        return asyncio.get_running_loop().run_in_executor(None, str.upper, key)

    assert asyncio.run(ledger.apply_once_async("a", {}, in_a_thread)).result == "A"
    assert ledger.apply_once("b", {}, lambda key: asyncio.sleep(0, "slept")).result == "slept"


def test_a_task_cancelled_inside_its_effect_leaves_a_doubt_and_a_cancelled_waiter_none(ledger):
    async def scenario():
        began = asyncio.Event()

        async def hang(key):
            began.set()
            await asyncio.Future()

        owner = asyncio.create_task(ledger.apply_once_async("op", {}, hang))
        await began.wait()
        waiter = asyncio.create_task(ledger.apply_once_async("op", {}, hang))
        for task, status in ((waiter, "pending"), (owner, "uncertain")):
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert ledger.get("op").status == status

    asyncio.run(scenario())


@pytest.mark.parametrize("turns", range(12))
def test_a_task_cancelled_at_any_other_moment_leaves_no_doubt(ledger, turns):
    pay = Mock(return_value="paid")

    async def scenario():
        task = asyncio.create_task(ledger.apply_once_async("op", {}, pay))
        for _ in range(turns):
            await asyncio.to_thread(int)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(scenario())
    assert (ledger.apply_once("op", {}, pay).result, pay.call_count) == ("paid", 1)
