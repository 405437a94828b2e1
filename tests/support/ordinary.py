"""Compares ordinary code in a job with the same code in plain CrewAI, each in processes of its own.

A case is a function that returns a registry value. Its body stands for the import of the user's module, and is run
again in every process. It calls `pause()` where the job is to be disturbed, and `did()` for what it does to the world.

    @ways("wait", "kill", stops="append to")
    def test_a_step_appends_to_a_file():
        return flow_of(lambda flow: (did("line"), pause()))

"live" disturbs nothing. "wait" asks for an approval at `pause()`, and gives it. "kill" sends SIGKILL there, and
recovers the job with nobody's help. With `stops`, the killed job must stop for review with that text in its message,
having done nothing that plain CrewAI did not. With `held`, the waiting job must wait in place (or must not).
"""

from __future__ import annotations

import contextvars
import faulthandler
import os
import pickle
import signal
import threading
from collections import Counter
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import pytest

from crewledger import flows
from crewledger.flows.testing import processes

#: This process's way: one of the three, "plain", or "recover" after a kill.
_WAY = "ORDINARY_WAY"
_DEEDS = "ORDINARY_DEEDS"


def way():
    return os.environ[_WAY]


def did(what):
    """Do something to the world, which is contact."""
    with open(os.environ[_DEEDS], "a") as file:
        print(what, file=file)


def deeds():
    return Path(os.environ[_DEEDS]).read_text().splitlines()


def pause():
    if way() == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if way() == "wait":
        _go_ahead()


@flows.effect(approval=True)
def _go_ahead():
    pass


def effect(function):
    """`@effect`, which refuses to run outside a job, and so is left out for plain CrewAI."""
    return function if way() == "plain" else flows.effect(function)


def paused(turn):
    """A model's turn, before which the job is disturbed."""
    return lambda messages: (pause(), turn)[1]


def on_a_background_thread(work):
    """Call `work` on a thread that belongs to no job, like one that was started at import."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    contextvars.Context().run(threading.Thread(target=run).start)
    return outcome.result()


def flow_of(first, second=None):
    """A Flow of one or two steps, each a function of the Flow. Its result is the last one's, as text."""
    from crewai.flow.flow import Flow, listen, start

    class Steps(Flow):
        @start()
        def one(self):
            return str(first(self))

        if second:

            @listen(one)
            def two(self):
                return str(second(self))

    return Steps


def crew_of(script, *tools, text="Do it.", **task_options):
    from crewai import Agent, Crew, Task

    from crewledger.flows.testing import ScriptedModel

    agent = Agent(role="Clerk", goal="Work", backstory="Careful", llm=ScriptedModel(script), tools=list(tools))
    return Crew(agents=[agent], tasks=[Task(description=text, expected_output="Text", agent=agent, **task_options)])


def ways(*names, stops=None, held=None, inputs=None):
    """Make a test of a case."""

    def make_test(case):
        @pytest.mark.parametrize("way", names)
        def test(way, tmp_path):
            compare(case, way, tmp_path, stops=stops, held=held, inputs=inputs)

        # So that another process finds the case, now that the test has its name.
        case.__qualname__ += ".case"
        test.case = case
        return test

    return make_test


def compare(case, way, folder, *, stops=None, held=None, inputs=None, may_stop=False):
    plain, got = processes.in_clean_process(partial(_both, case, way, inputs, folder))
    if may_stop and way == "kill" and got["phase"] == "needs_review":
        stops = ":"
    if way == "kill" and stops:
        assert got["phase"] == "needs_review", got
        assert stops in got["error"], got["error"]
        assert not Counter(got["deeds"]) - Counter(plain["deeds"]), got
        return
    was_held = got.pop("held")
    assert got == plain, f"{got}\nand not\n{plain}"
    if way == "wait":
        assert was_held is not None, "it never waited"
        assert held in (None, was_held)


def _both(case, way, inputs, folder):
    plain = _in_process(case, "plain", inputs, folder / "plain")
    got = _in_process(case, way, inputs, folder / "job")
    if way == "kill":
        assert got is None, f"it was never killed: {got}"
        got = _in_process(case, "recover", inputs, folder / "job")
    return plain, got


def _in_process(case, way, inputs, folder):
    """None if the process was killed."""
    folder.mkdir(exist_ok=True)
    (folder / "deeds").touch()
    os.chdir(folder)
    os.environ.update({_WAY: way, _DEEDS: str(folder / "deeds"), "CREWAI_STORAGE_DIR": str(folder / "crewai")})

    def live():
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 2)
        faulthandler.dump_traceback_later(90, exit=True, file=log)
        ending = (_plain if way == "plain" else _job)(case(), inputs)
        (folder / "ending").write_bytes(pickle.dumps(ending | {"deeds": sorted(deeds())}))

    code = processes.exit_code(processes.fork(live))
    assert code == 0 or (way, code) == ("kill", -signal.SIGKILL), f"{way}: {(folder / 'log').read_text()[-5000:]}"
    return None if code else pickle.loads((folder / "ending").read_bytes())


def _plain(target, inputs):
    result = target().kickoff(inputs)
    return {"phase": "done", "raw": getattr(result, "raw", result), "error": None, "uncertain": 0}


def _job(target, inputs):
    held = None
    with flows.Runtime({"case": target}, "state") as runtime:
        job = runtime.recover("job") if way() == "recover" else runtime.start("case", inputs, action_id="job")
        while job.phase == "awaiting_approval":
            held = bool(held or job.held)
            request = runtime.approvals()[0]
            job = runtime.approve(request.approval_id, request.payload_hash, approver="tester")
        tracebacks = [entry.error.traceback for entry in runtime.inspect("job").timeline if entry.error]
    error = job.error and "\n".join([f"{job.error.type}: {job.error.message}", *tracebacks[-1:]])
    raw = (job.output or {}).get("raw")
    return {"phase": job.phase, "raw": raw, "error": error, "uncertain": len(job.uncertain_effects), "held": held}
