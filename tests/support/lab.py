"""One job, followed through as many processes as a test likes. Each runs on the test kit's clean processes."""

from __future__ import annotations

import os
import pickle
import signal
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from unittest.mock import patch

from crewledger.flows import Job, Runtime
from crewledger.flows.model.errors import Refusal
from crewledger.flows.testing import processes, review
from crewledger.flows.testing.observed_effects import Tally
from crewledger.flows.testing.points import Passes

JOB = "job"
_other_interpreter: list[Any] = []


class Lab:
    """The job starts in one interpreter and goes on in another, which has another hash seed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.target: Any = None

    def start(self, target: Any, inputs: dict[str, Any] | None = None, *, kill: str = "", nth: int = 1) -> Any:
        """`kill` is a pattern for the kind of a boundary, or for `kind:call(arguments)`."""
        self.target = target
        return self._live(lambda runtime: runtime.start("target", inputs, action_id=JOB), kill, nth)

    def recover(self, *, kill: str = "", nth: int = 1) -> Any:
        return self.then(lambda runtime: runtime.recover(JOB), kill=kill, nth=nth)

    def resume(self) -> Any:
        return self.then(lambda runtime: runtime.resume(JOB))

    def recover_with_review(self, *, kill: str = "") -> Any:
        """Parallel work may have been cut short anywhere, so resolve each effect as it really went."""

        def act(runtime: Runtime) -> Any:
            review(runtime, runtime.recover(JOB))
            return runtime.inspect(JOB)

        return self.then(act, kill=kill)

    def then(self, act: Callable[[Runtime], Any], *, kill: str = "", nth: int = 1) -> Any:
        with patch.object(processes, "_idle", _other_interpreter), patch.dict(os.environ, PYTHONHASHSEED="4242"):
            return self._live(act, kill, nth)

    def facts(self, what: str) -> list[str]:
        return [fact.name for fact in Tally(self.folder / "tally").facts() if fact.what == what]

    @property
    def happened(self) -> list[str]:
        """What the code under test has said that it did."""
        return self.facts("happened")

    @property
    def asked(self) -> int:
        return len(self.facts("asked"))

    def _live(self, act: Callable[[Runtime], Any], kill: str, nth: int) -> Any:
        code = processes.in_clean_process(_Life(self.folder, self.target, act, kill, nth))
        if kill and code == -signal.SIGKILL:
            return None
        assert code == 0, f"the process ended with code {code}"
        result = pickle.loads((self.folder / "result").read_bytes())
        assert not kill, f"{kill!r} was not reached: {story(result)}"
        if isinstance(result, Refusal):
            raise result
        return result


@dataclass
class _Life:
    folder: Path
    target: Any
    act: Callable[[Runtime], Any]
    kill: str
    nth: int

    def __call__(self) -> int:
        os.chdir(self.folder)
        os.environ["CREWAI_STORAGE_DIR"] = str(self.folder / "crewai")
        return processes.exit_code(processes.fork(self._run))

    def _run(self) -> None:
        tally, passes, lock, hits = Tally(self.folder / "tally"), Passes(), threading.Lock(), Counter()
        tally.start()

        def observe(boundary: Any) -> None:
            with lock:
                point = passes.point(boundary)
                names = (point.kind, f"{point.kind}:{boundary.name}", f"{point.kind}:{boundary.name}{point.arguments}")
                hits[self.kill] += any(fnmatchcase(name, self.kill) for name in names)
                dies = hits[self.kill] == self.nth
                if not (dies and point.kind in ("before-model", "after-intent")):
                    tally.note(boundary)
                if dies:
                    die()

        with Runtime({"target": self.target}, "state", observer=observe) as runtime:
            try:
                result = self.act(runtime)
                if isinstance(result, Job):
                    result = runtime.inspect(result.action_id)
            except Refusal as refusal:
                result = refusal
        (self.folder / "result").write_bytes(pickle.dumps(result))


def story(job: Any) -> str:
    """For a failed assertion."""
    lines = [
        f"{'  ' * e.depth}{e.kind} {e.name} {e.status} {e.error.traceback[-500:] if e.error else ''}"
        for e in job.timeline
    ]
    return "\n".join([f"{job.status}/{job.phase} {job.error or job.output['raw']}", *lines[:40]])


def answer(job: Any) -> str:
    assert job.status == "completed", story(job)
    return job.output["raw"]


def stop(job: Any) -> str:
    """Why a job needs review."""
    assert (job.status, job.phase) == ("failed", "needs_review"), story(job)
    return f"{job.error.type}: {job.error.message}"


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def first_time(name: str) -> bool:
    """True once for each name, over all the processes of a job."""
    path = Path(f"{name}.seen")
    if not (seen := path.exists()):
        path.touch()
    return not seen
