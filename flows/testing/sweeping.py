"""The sweep: crash a job at every durable boundary, and see that it ends as if nothing had happened."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from crewledger.flows.model.gateway_json import require_json
from crewledger.flows.model.request import checked_input
from crewledger.flows.model.views import Job
from crewledger.flows.registry.entries import Registry
from crewledger.flows.testing import pauses
from crewledger.flows.testing.pickling import mocks_left_behind
from crewledger.flows.testing.points import Point, named, respelled
from crewledger.flows.testing.processes import ProcessFailed, each_in_clean_process, in_clean_process
from crewledger.flows.testing.report import Outcome, Report, SweepError, SweepFailed
from crewledger.flows.testing.trial import OnStop, Plan, Trial, run_plain, run_trial
from crewledger.flows.testing.verdicts import Judge

#: Patterns, a test of a point's name, or a slice of all the points.
Choice = str | Sequence[str] | Callable[[str], bool] | slice
Location = str | os.PathLike[str]


def sweep(
    target: Any,
    inputs: dict[str, Any] | None = None,
    *,
    points: Choice = "*",
    signals: Mapping[str, Any] | None = None,
    crews: Mapping[str, Any] | None = None,
    on_stop: OnStop | None = None,
    setup: Callable[[], object] | None = None,
    copy: Location | Sequence[Location] = (),
    output: Callable[[Job], object] | None = None,
    ignore: str | Sequence[str] = (),
    expect: str = "completed",
    waits: bool = True,
    plain: bool = True,
    check: bool = True,
    workers: int | None = None,
    timeout: float = 120,
    progress: Callable[[Outcome, int], object] | None = None,
) -> Report:
    """Run `target`, anything that a registry takes, then once more for each point with a SIGKILL there.

    Each run has new processes, new state and a working directory that holds only the files and folders of `copy`.
    `setup` is called once before each run, and both of its processes inherit what that patches.
    Time is skipped over each sleep and retry, and a wait for a name in `signals` is sent its value there. `crews` are
    the other registry entries, which child jobs name. `on_stop(runtime, job)` is called whenever the job waits for
    anything else or needs review, and may get it going again. If it does not, the wait for a signal times out.
    `output` picks what to compare of a completed job, and `ignore` names effects that may repeat. `expect` is the
    status or phase in which a clean run ends. With `waits`, the job is also made to wait for a person at each chosen
    point where a job can. With `plain`, the clean run's output is compared with that of plain CrewAI.
    Raises `SweepFailed` if any point is wrong, unless `check` is false.
    """
    __tracebackhide__ = True
    began = time.monotonic()
    crews = {**(crews or {}), "target": target}
    Registry(crews)
    if patched := mocks_left_behind():
        raise SweepError(
            f"this test has patched {', '.join(patched)}, but a sweep runs in new processes, which would call the "
            "real thing; apply the patch in a function, and pass that as setup="
        )
    if timeout <= 0 or (workers is not None and workers < 1):
        raise SweepError("timeout and workers must be above zero")
    files = tuple(Path(path).resolve() for path in ([copy] if isinstance(copy, str | os.PathLike) else copy))
    if missing := [str(path) for path in files if not path.exists()]:
        raise SweepError(f"there is nothing to copy at {', '.join(missing)}")
    inputs, signals = checked_input({} if inputs is None else inputs), dict(signals or {})
    require_json(signals, "signals")
    plan = Plan(crews, inputs, signals, expect, setup, files, on_stop, output, timeout)
    run = partial(_run, plan, workers or min(os.cpu_count() or 1, 8))

    clean, again = (_as_expected(trial, expect) for _, trial in list(run([None, None])))
    judge = Judge(clean, again, [ignore] if isinstance(ignore, str) else ignore)
    aims = _chosen(named(clean.points, again.points), points)
    stays = [replace(aim, name=f"wait:{aim.name}", waits=True) for aim in aims if waits and aim.kind in pauses.KINDS]
    outcomes = {}
    for aim, trial in run(aims + stays):
        outcomes[aim] = judge.outcome(aim.name, trial, may_stop=not aim.waits)
        if progress:
            progress(outcomes[aim], len(aims) + len(stays))
    stock = _in_plain_crewai(plan, clean) if plain else None
    report = Report(
        judge.outcome("clean", clean),
        tuple(outcomes[aim] for aim in aims),
        time.monotonic() - began,
        tuple(outcomes[aim] for aim in stays),
        judge.beside_plain_crewai(stock) if stock else None,
    )
    if check and report.wrong:
        raise SweepFailed(report)
    return report


def _run(plan: Plan, workers: int, aims: Sequence[Any]) -> Iterator[tuple[Any, Trial]]:
    try:
        yield from each_in_clean_process(partial(run_trial, plan), aims, workers=workers)
    except (pickle.PicklingError, TypeError) as error:
        raise SweepError(
            f"the target or a hook cannot be sent to another process ({error}); "
            "pass a function that builds the crew, or define it at the top of a module"
        ) from error
    except ProcessFailed as error:
        raise SweepError(f"the target could not be run in another process:\n{error}") from None


def _in_plain_crewai(plan: Plan, clean: Trial) -> Trial | None:
    """Plain CrewAI has nobody to answer a wait, and repeats a call whose outcome is uncertain."""
    job = clean.job
    if job is None or job.status != "completed" or clean.stops or job.uncertain_effects:
        return None
    return in_clean_process(partial(run_plain, plan, job))


def _as_expected(trial: Trial, expect: str) -> Trial:
    if (job := trial.job) is None:
        raise SweepError(f"the clean run did not end:\n{trial.log}")
    if expect not in (job.status, job.phase):
        why = f"{job.error.message}\n{trial.traceback}" if job.error else "pass signals= or on_stop= for its wait"
        raise SweepError(f"the clean run ended {job.status}/{job.phase}, not {expect}: {why}".rstrip())
    return trial


def _chosen(points: list[Point], choice: Choice) -> list[Point]:
    unmatched: list[str] = []
    if isinstance(choice, slice):
        chosen = points[choice]
    elif callable(choice):
        chosen = [point for point in points if choice(point.name)]
    else:
        patterns = [respelled(pattern) for pattern in ([choice] if isinstance(choice, str) else choice)]
        chosen = [point for point in points if any(map(point.matches, patterns))]
        unmatched = [pattern for pattern in patterns if not any(point.matches(pattern) for point in points)]
    if unmatched or not chosen:
        names = "".join(f"\n  {point.name}" for point in points)
        raise SweepError(f"no crash point matches {', '.join(unmatched) or 'the choice'}; the points are:{names}")
    return chosen
