"""Looking at what a job's threads are blocked on."""

import asyncio
import threading

from crewledger.flows.engine.scopes.order import activity
from support.waiting import wait_until


def test_a_thread_that_closes_its_loop_while_it_is_looked_at_is_busy(monkeypatch):
    loop, threads, state_of_loop = asyncio.new_event_loop(), activity.Activity(), activity._state_of_loop
    thread = threading.Thread(target=lambda: (loop.run_forever(), loop.close()))
    threads.adopt(thread)
    thread.start()
    wait_until(lambda: threads.look().state is activity.State.BLOCKED)

    def after_it_has_closed(loop):
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        return state_of_loop(loop)

    monkeypatch.setattr(activity, "_state_of_loop", after_it_has_closed)
    assert threads.look().state is activity.State.BUSY
    assert loop.is_closed()
