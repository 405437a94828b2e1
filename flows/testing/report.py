"""What a sweep found."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from crewledger.flows.model.errors import Refusal
from crewledger.flows.model.views import Job

#: A point is "not reached" when parallel work took another way in that run.
Verdict = Literal["recovered", "stopped for review", "wrong", "not reached"]


@dataclass(frozen=True)
class Outcome:
    point: str
    verdict: Verdict
    #: What was wrong, or why the job stopped.
    reason: str
    #: The job at the end. None if its process hung or raised.
    job: Job | None
    #: How often each effect happened, over both processes.
    effects: dict[str, int]
    #: Why the job stopped, each time that `on_stop` was asked to review it.
    reviews: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    clean: Outcome
    outcomes: tuple[Outcome, ...]
    seconds: float
    #: The runs in which the job waited for a person at a point. Each is named `wait:` and the point.
    waits: tuple[Outcome, ...] = ()
    #: The clean run beside plain CrewAI. None if the two were not compared.
    plain: Outcome | None = None

    @property
    def recovered(self) -> list[Outcome]:
        return self._with("recovered")

    @property
    def stopped(self) -> list[Outcome]:
        return self._with("stopped for review")

    @property
    def wrong(self) -> list[Outcome]:
        others = (*self.waits, *filter(None, [self.plain]))
        return self._with("wrong") + [outcome for outcome in others if outcome.verdict == "wrong"]

    @property
    def ok(self) -> bool:
        return not self.wrong

    def summary(self) -> str:
        counts = Counter({"recovered": 0, "stopped for review": 0, "wrong": 0})
        counts.update(outcome.verdict for outcome in self.outcomes)
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        parts = [f"{len(self)} crash point{'s' * (len(self) != 1)} in {self.seconds:.1f} s: {verdicts}"]
        if self.waits:
            parts.append(f"waits: {len(self.waits)}, {sum(each.verdict == 'wrong' for each in self.waits)} wrong")
        if self.plain:
            parts.append(f"{'unlike' if self.plain.verdict == 'wrong' else 'like'} plain CrewAI")
        return "; ".join(parts)

    def __bool__(self) -> bool:
        return self.ok

    def __len__(self) -> int:
        return len(self.outcomes)

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self.outcomes)

    def __getitem__(self, point: str) -> Outcome:
        return {outcome.point: outcome for outcome in (*self.outcomes, *self.waits)}[point]

    def __repr__(self) -> str:
        points = defaultdict(list)
        for outcome in self.wrong + self.stopped:
            how = "killed at" if outcome in self.outcomes else "compared with" if outcome is self.plain else "at"
            points[f"{outcome.verdict}: {outcome.reason}"].append(f"{how} {outcome.point}")
        findings = ("\n    ".join([finding, *names]) for finding, names in points.items())
        return "\n  ".join([self.summary(), *findings])

    def _with(self, verdict: Verdict) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.verdict == verdict]


class SweepFailed(AssertionError):
    """A crash or a wait changed what the job did, or it differs from plain CrewAI."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class SweepError(Refusal):
    """The sweep could not be made, so nothing is known about crashes."""
