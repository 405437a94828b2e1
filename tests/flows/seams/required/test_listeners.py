"""Event listeners that a job registers hear that job, once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from crewai.events import TaskCompletedEvent, crewai_event_bus

from crewledger.flows import Runtime
from support.lab import answer
from support.shapes.parts import clerk, crew_of, one_step, pays


@pytest.fixture
def listen():
    """Registers a new listener, which notes the name that it is given."""
    heard, handlers = [], []

    def listen_(name, asynchronously=False):
        def note(source, event):
            heard.append(name)

        async def note_async(source, event):
            heard.append(name)

        handlers.append(crewai_event_bus.on(TaskCompletedEvent)(note_async if asynchronously else note))

    yield listen_, heard
    for handler in handlers:
        crewai_event_bus.off(TaskCompletedEvent, handler)


def plain():
    return crew_of(clerk(pays("a")))


@pytest.mark.parametrize("asynchronously", [False, True])
def test_a_listener_that_a_factory_makes_each_time_hears_its_own_job(tmp_path, listen, asynchronously):
    (register, heard), numbers = listen, iter(range(3))

    def factory():
        register(next(numbers), asynchronously)
        return plain()

    with Runtime({"own": factory, "other": plain}, tmp_path / "state") as runtime:
        for name in ("own", "own", "other", "own"):
            answer(runtime.start(name))
            crewai_event_bus.flush()
    assert heard == [0, 1, 2]


def test_a_listener_that_one_job_registers_stays_global(tmp_path, listen):
    register, heard = listen
    with Runtime({"first": lambda: register("import") or plain(), "other": plain}, tmp_path / "state") as runtime:
        for name in ("first", "other"):
            answer(runtime.start(name))
    crewai_event_bus.flush()
    assert heard == ["import"] * 2


def test_jobs_side_by_side_do_not_hear_each_other(tmp_path, listen):
    (register, heard), listening = listen, threading.Barrier(2, timeout=60)

    def work(flow):
        register(flow.state["name"])
        listening.wait()
        return plain().kickoff().raw

    with Runtime({"own": one_step(work)}, tmp_path / "state") as runtime, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: answer(runtime.start("own", {"name": name})), "ab"))
    crewai_event_bus.flush()
    assert sorted(heard) == ["a", "b"]
