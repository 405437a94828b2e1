"""Cancels that race with effects, and undos that race with other jobs for one business key."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from crewai.flow.flow import Flow, start

from crewledger.flows import Runtime, current_job, effect
from support.waiting import wait_until


def test_whenever_a_cancel_comes_each_effect_is_undone_once_and_a_key_is_held_once(connect):
    log, reached = [], [threading.Semaphore(0) for _ in range(8)]

    def take(item):
        log.append((item, 1))

    def give_back(item):
        log.append((item, -1))

    own, shared = effect(take, compensate=give_back), effect(take, compensate=give_back, operation_id="last one")

    class Order(Flow):
        @start()
        def work(self):
            number = self.state["number"]
            for step in (lambda: own(f"{number}a"), lambda: shared("last one"), lambda: own(f"{number}b"), int):
                reached[number].release()
                step()
            current_job().wait_for("never")

    chance, cancels = random.Random(7), []
    with Runtime({"order": Order}, connect()) as runtime, ThreadPoolExecutor(8) as pool:
        for number, signal in enumerate(reached):
            runtime.submit("order", {"number": number}, action_id=str(number))
            for _ in range(chance.randint(1, 4)):
                assert signal.acquire(timeout=60)
            cancels.append(pool.submit(runtime.cancel, str(number)))
        assert all(cancel.result(60) for cancel in cancels)
        wait_until(lambda: {job.status for job in runtime.list()} == {"cancelled"})
        assert not any(job.undoable or job.uncertain_outcome for job in runtime.list())

    held = Counter()
    for item, change in log:
        held[item] += change
        assert held[item] in (0, 1), log
    assert held and set(held.values()) == {0}
