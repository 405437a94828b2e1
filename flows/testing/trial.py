"""One trial: run the job in a process, kill that at a point, and recover the job in another. Or make it wait there."""

from __future__ import annotations

import faulthandler
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from crewledger.flows.engine.scopes.boundary import Boundary, Observer
from crewledger.flows.model.views import Job
from crewledger.flows.model.waits import WaitKind
from crewledger.flows.runtime import Runtime
from crewledger.flows.testing import pauses
from crewledger.flows.testing.clock import Clock
from crewledger.flows.testing.observed_effects import Fact, Tally
from crewledger.flows.testing.points import Passes, Point
from crewledger.flows.testing.processes import exit_code, fork
from crewledger.receipts import codec

ACTION_ID = "sweep"
_MOST_STOPS = 50
_PATIENCE_SECONDS = 2.0
#: The waits that end by themselves.
_TIMED: tuple[WaitKind, ...] = ("timer", "retry")

#: Stands in for the person whom a job has stopped or is waiting for.
OnStop = Callable[[Runtime, Job], object]


@dataclass(frozen=True)
class Plan:
    #: The registry. The job is one of the entry "target".
    crews: dict[str, Any]
    inputs: dict[str, Any]
    signals: dict[str, Any]
    expect: str
    setup: Callable[[], object] | None
    copy: tuple[Path, ...]
    on_stop: OnStop | None
    output: Callable[[Job], object] | None
    timeout: float


@dataclass
class Trial:
    #: Whether the job was killed, or made to wait, at its point.
    disturbed: bool = False
    #: None if a process ended in a way that the trial did not ask for; `log` then says why.
    job: Job | None = None
    output: object = None
    #: The job at each stop that `on_stop` was asked about, after the kill.
    stops: list[Job] = field(default_factory=list)
    traceback: str = ""
    log: str = ""
    facts: list[Fact] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)


@contextmanager
def _own_folder(plan: Plan) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="crewledger-trial-") as name:
        folder = Path(name)
        (folder / "work").mkdir()
        os.chdir(folder / "work")
        for path in plan.copy:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, path.name)
        os.environ.update(AIP_CREWAI_STATE_DIR=str(folder / "state"), CREWAI_STORAGE_DIR=str(folder / "crewai"))
        if plan.setup:
            plan.setup()
        yield folder


def run_plain(plan: Plan, clean: Job) -> Trial | None:
    """What plain CrewAI gives, in the form of the clean run's output. None if the target can only run as a job."""

    def live() -> None:
        from crewledger.flows.testing.plain import output_of

        _keep_log(plan, folder)
        job = clean.model_copy(update={"output": output_of(plan.crews["target"], plan.inputs)})
        (folder / "trial").write_bytes(pickle.dumps(Trial(job=job, output=(plan.output or _answers)(job))))

    with _own_folder(plan) as folder:
        code = exit_code(fork(live))
        return _result(folder, code) if code or (folder / "trial").exists() else None


def run_trial(plan: Plan, aim: Point | None) -> Trial:
    with _own_folder(plan) as folder:
        tally = Tally(folder / "tally")
        code = exit_code(fork(partial(_live, plan, folder, tally, aim, first=True)))
        if killed := code == -signal.SIGKILL and aim is not None:
            code = exit_code(fork(partial(_live, plan, folder, tally, None, first=False)))
        trial = _result(folder, code)
        trial.disturbed |= killed
        trial.facts, trial.points = tally.facts(), [] if aim else tally.points()
        return trial


def _result(folder: Path, code: int) -> Trial:
    if code:
        return Trial(log=f"{(folder / 'log').read_text(errors='replace')[-20_000:]}(exit code {code})")
    trial: Trial = pickle.loads((folder / "trial").read_bytes())
    return trial


def _keep_log(plan: Plan, folder: Path) -> None:
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    os.dup2(log, sys.stderr.fileno())
    faulthandler.dump_traceback_later(plan.timeout, exit=True, file=log)


def review(runtime: Runtime, job: Job) -> None:
    """An `on_stop` that does as a careful operator would: resolve each effect as it really went, then resume."""
    if not (job.phase == "needs_review" or has_uncertain_undo(job)) or not Tally.current:
        return
    left = {fact.operation_id: fact for fact in Tally.current.facts() if fact.what == "left"}
    for effect in job.uncertain_effects:
        if fact := left.get(effect.operation_id):
            runtime.resolve(effect.receipt_id, "applied", codec.decode(fact.result), check=False)
        else:
            runtime.resolve(effect.receipt_id, "not_applied")
    (runtime.recover if job.compensation else runtime.resume)(job.action_id)


def has_uncertain_undo(job: Job) -> bool:
    """An undone job does not stop for review. It ends, and lists what a person must look at."""
    return bool(job.compensation and any("uncertain" in undo.status for undo in job.compensation.undos))


def _live(plan: Plan, folder: Path, tally: Tally, aim: Point | None, *, first: bool) -> None:
    from crewledger.flows.testing import rewrites, unrecorded

    _keep_log(plan, folder)
    tally.start()
    unrecorded.watch()
    trial, killer = Trial(), _Killer(tally, aim, rewrites.Rewrites(tally).note)
    skipped = folder / "skipped"
    with (
        Runtime(plan.crews, folder / "state", observer=killer, background=False) as runtime,
        Clock(runtime, float(skipped.read_text()) if skipped.exists() else 0) as clock,
    ):
        if first:
            runtime.start("target", plan.inputs, action_id=ACTION_ID)
        job = _drive(plan, runtime, clock, trial, skipped)
        errors = [entry.error for entry in runtime.inspect(ACTION_ID).timeline if entry.error]
    trial.job, trial.traceback = job, errors[-1].traceback if errors else ""
    trial.disturbed = killer.waited
    if job.status == "completed":
        trial.output = (plan.output or _answers)(job)
    (folder / "trial").write_bytes(pickle.dumps(trial))


def _drive(plan: Plan, runtime: Runtime, clock: Clock, trial: Trial, skipped: Path) -> Job:
    """Stand in for time, for the senders of signals and for people, until the job has ended or nothing moves it."""
    asked: list[Job] = []
    while True:
        open_jobs = clock.run_jobs()
        job = runtime.get(ACTION_ID)
        if any(pauses.approve(runtime, each.view()).event_count != each.event_count for each in open_jobs):
            continue
        if job.status == "failed" and job.children:
            # A child's review is a stop of the whole job.
            job = next(iter(runtime.list(phase="needs_review")), job)
        if (job.phase in ("done", "rejected") and not has_uncertain_undo(job)) or job.phase == plan.expect == "waiting":
            return job
        waits = [(each, wait) for each in open_jobs for wait in each.waiting_for]
        if wanted := [(each, w) for each, w in waits if w.kind == "signal" and w.details["name"] in plan.signals]:
            each, wait = wanted[0]
            runtime.signal(each.action_id, name := wait.details["name"], plan.signals[name], signal_id=wait.key)
            continue
        needs_help = not waits or any(wait.kind not in (*_TIMED, "jobs") for _, wait in waits)
        if plan.on_stop and needs_help and len(asked) < _MOST_STOPS and not (asked and _is_stuck(job, asked[-1])):
            asked.append(job)
            # A stop relaxes the checks for repeats, which only a person's decision may do.
            trial.stops += [job] * (job.phase != "waiting")
            plan.on_stop(runtime, job)
            if job.parent and runtime.get(job.action_id).phase != "needs_review":
                runtime.resume(ACTION_ID)
        elif (seconds := clock.next_due(open_jobs, (*_TIMED, "signal"))) is not None and job.phase != plan.expect:
            # The process that recovers the job must not go back in time.
            skipped.write_text(str(clock.skipped + seconds))
            clock.skipped += seconds
        else:
            return job


def _is_stuck(job: Job, before: Job) -> bool:
    """A resume that meets the same drift or the same lost value will meet it for ever."""
    return job == before or bool(
        job.error and job.error == before.error and job.error.type in ("ReplayDrift", "UnstorableValue")
    )


def _answers(job: Job) -> object:
    output = job.output or {}
    tasks = [task["raw"] for task in output.get("tasks_output", ())]
    return [*tasks[:-1], output["raw"]] if tasks[1:] else output["raw"]


class _Killer:
    def __init__(self, tally: Tally, aim: Point | None, watcher: Observer) -> None:
        self._tally, self._aim, self._watcher = tally, aim, watcher
        self._passes = Passes()
        self.waited = False
        self._gate = threading.Lock()
        self._left = threading.Condition()
        #: The thread of each effect whose body is running, by its key.
        self._bodies: dict[str, int] = {}

    def __call__(self, boundary: Boundary) -> None:
        if pauses.is_own(boundary):
            return
        key = boundary.record.key if boundary.record else ""
        self._watcher(boundary)
        # These two points come before their work, so a kill there must not count that work as done.
        ahead = boundary.point in ("after-intent", "before-model")
        if not ahead:
            self._tally.note(boundary)
        if boundary.point == "after-effect":
            with self._left:
                self._bodies.pop(key, None)
                self._left.notify_all()
        with self._gate:
            point = self._passes.point(boundary)
            self._tally.add(point)
            here = self._aim and self._aim.is_at(point) and not self.waited
            if here and self._aim and not self._aim.waits:
                self._kill({call.key for call in boundary.calls})
            self.waited |= bool(here)
            if ahead:
                self._tally.note(boundary)
            if boundary.point == "after-intent":
                with self._left:
                    self._bodies[key] = threading.get_ident()
        if here:
            pauses.wait_at(boundary)

    def _kill(self, around: set[str]) -> None:
        """Bodies on other threads get a moment to end, so that the tally knows whether they did their work."""

        def alone() -> bool:
            return all(key in around or thread == threading.get_ident() for key, thread in self._bodies.items())

        with self._left:
            self._left.wait_for(alone, _PATIENCE_SECONDS)
            os.kill(os.getpid(), signal.SIGKILL)
