"""A thread belongs to the job that starts it or hands it work. A forked child belongs to none."""

import asyncio
import contextvars
import multiprocessing
import queue
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

from crewledger import flows
from support.lab import answer
from support.ordinary import did, effect, flow_of, pause, ways


def joined(thread):
    thread.start()
    thread.join()


async def in_executor(work):
    await asyncio.get_running_loop().run_in_executor(None, work, "a")


def paying(hand_over):
    pay = effect(lambda name: did(f"pay {name}"))
    return flow_of(lambda flow: (hand_over(pay), pause(), "done")[-1])


@ways("kill", "wait", held=False)
def test_a_thread():
    return paying(lambda pay: joined(threading.Thread(target=pay, args="a")))


@pytest.mark.slow
@ways("kill")
def test_a_timer():
    return paying(lambda pay: joined(threading.Timer(0, pay, "a")))


@pytest.mark.slow
@ways("kill")
def test_a_pool_of_the_module():
    pool = ThreadPoolExecutor(2)
    pool.submit(int).result()
    return paying(lambda pay: list(pool.map(pay, "abc")))


@pytest.mark.slow
@ways("kill")
def test_run_in_executor():
    return paying(lambda pay: asyncio.run(in_executor(pay)))


@pytest.mark.slow
@ways("kill")
def test_a_thread_pool_of_multiprocessing():
    def hand_over(pay):
        with ThreadPool(2) as pool:
            return pool.map(pay, "ab"), list(pool.imap(pay, "cd")), pool.apply(func=pay, args="e")

    return paying(hand_over)


@pytest.mark.slow
@ways("kill", "wait", stops="append to deeds", held=True)
def test_contact_on_a_thread_is_its_steps():
    pool = ThreadPoolExecutor(1)
    return flow_of(lambda flow: (pool.submit(did, "line").result(), pause()))


@pytest.mark.slow
@ways("wait", held=False)
def test_a_job_leaves_memory_from_an_executors_thread():
    return flow_of(lambda flow: asyncio.run(asyncio.to_thread(pause)))


@pytest.mark.slow
@ways("wait", held=True)
def test_a_plain_thread_waits_in_place():
    return flow_of(lambda flow: joined(threading.Thread(target=pause)))


@pytest.mark.slow
@ways("wait", held=True)
def test_work_that_has_yet_to_get_a_thread_holds_its_job():
    pool, free = ThreadPoolExecutor(1), threading.Event()
    pool.submit(free.wait)
    return flow_of(lambda flow: [pool.submit(did, "mail"), pause(), free.set()][0].result())


@pytest.mark.slow
@ways("live")
def test_the_users_own_context_stays_behind():
    tenant = contextvars.ContextVar("tenant", default="nobody")
    return flow_of(lambda flow: (tenant.set("acme"), ThreadPoolExecutor(1).submit(tenant.get).result())[1])


def test_a_shared_pool_works_for_each_job_and_keeps_none(open_runtime):
    key = flows.effect(lambda: flows.idempotency_key())
    with ThreadPoolExecutor(1) as pool:
        runtime = open_runtime(flow_of(lambda flow: pool.submit(key).result()))
        jobs = [runtime.start("it"), runtime.start("it")]
        assert [job.output["raw"].partition(":")[0] for job in jobs] == [job.state_id for job in jobs]
        with pytest.raises(flows.NoRunInScope):
            pool.submit(key).result()


def test_a_thread_that_outlives_its_job_goes_on_as_if_there_had_been_none(open_runtime, tmp_path):
    from crewledger.flows.testing import ScriptedModel

    wanted, done = threading.Event(), queue.SimpleQueue()

    def serve():
        wanted.wait()
        try:
            done.put((tmp_path / "late").write_text(ScriptedModel(["four"]).call("Hello")))
        except BaseException as error:
            done.put(error)

    job = open_runtime(flow_of(lambda flow: threading.Thread(target=serve).start())).start("it")
    wanted.set()
    assert (job.status, done.get()) == ("completed", 4)


@flows.effect
def charge(cents):
    return cents


def test_an_effect_in_a_forked_child_is_refused_and_leaves_the_stores_alone(lab):
    def work(flow):
        with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("fork")) as pool:
            refusals = [type(pool.submit(charge, cents).exception()).__name__ for cents in (1, 2)]
            return refusals, pool.submit(abs, -3).result(), charge(4)

    job = lab.start(flow_of(work))
    assert answer(job) == "(['NoRunInScope', 'NoRunInScope'], 3, 4)"
    assert [(entry.kind, entry.contact) for entry in job.timeline if entry.kind in ("step", "effect")] == [
        ("step", "start a process"),
        ("effect", None),
    ]
