"""Judging a trial against two clean runs. Whatever differs between those two is random, and is not compared."""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest

from crewledger.flows.testing.observed_effects import Fact
from crewledger.flows.testing.report import Outcome, SweepError, Verdict
from crewledger.flows.testing.trial import Trial, has_uncertain_undo

_WORD = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.+Z-]+|[\w.-]+|[^\w\s]|\s+")
_UNRECORDED = "nothing records it, so move it into an @effect"
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 300


class Judge:
    def __init__(self, clean: Trial, again: Trial, ignore: Sequence[str]) -> None:
        self._clean, self._ignore = clean, ignore
        first, second = _words(clean.output), _words(again.output)
        if len(first) != len(second):
            raise SweepError(
                f"two clean runs gave different outputs, {_brief.repr(clean.output)} and {_brief.repr(again.output)}; "
                "script the model, or pass output= a function that picks what should stay the same"
            )
        self._expected = [word if word == other else None for word, other in zip(first, second, strict=True)]
        names = [
            {fact.name for fact in trial.facts if fact.what in ("entered", "happened")} for trial in (clean, again)
        ]
        #: Effects whose arguments, and places whose unrecorded effects, have something random in their names.
        self._unsteady = {_family(fact) for fact in clean.facts + again.facts if fact.name in names[0] ^ names[1]}
        self._done = self._count(clean.facts)
        if (other := self._count(again.facts)) != self._done:
            differing = ", ".join(sorted({*(other - self._done), *(self._done - other)}))
            raise SweepError(f"two clean runs did not have the same effects ({differing}); make the job repeatable")

    def outcome(self, point: str, trial: Trial, *, may_stop: bool = True) -> Outcome:
        job, clean = trial.job, self._clean.job
        if job is None or clean is None:
            return Outcome(point, "wrong", f"the process did not end well:\n{trial.log}", None, {}, ())
        stopped = may_stop and job.phase == "needs_review" and clean.phase != "needs_review"
        undo_stopped = may_stop and has_uncertain_undo(job) and not has_uncertain_undo(clean)
        faults = [*self._repeats(trial), *(() if stopped or undo_stopped else self._differences(trial))]
        reviews = tuple(stop.error.message for stop in trial.stops if stop.error)
        verdict: Verdict = "recovered" if trial.disturbed else "not reached"
        reason = ""
        if faults:
            verdict, reason = "wrong", "; ".join(faults)
        elif undo_stopped:
            names = ", ".join(repr(effect.name) for effect in job.uncertain_effects)
            verdict, reason = "stopped for review", f"undoing is incomplete, since {names} may or may not have happened"
        elif stopped and job.error:
            verdict, reason = "stopped for review", job.error.message
        return Outcome(point, verdict, reason, job, dict(self._count(trial.facts)), reviews)

    def beside_plain_crewai(self, plain: Trial) -> Outcome:
        reason = ""
        if plain.job is None:
            reason = f"the job completes, but in plain CrewAI it fails:\n{plain.log}"
        elif self._differs(plain.output):
            reason = (
                f"the output is {_brief.repr(self._clean.output)}, but plain CrewAI gives {_brief.repr(plain.output)}"
            )
        return Outcome("plain CrewAI", "wrong" if reason else "recovered", reason, self._clean.job, {}, ())

    def _differs(self, output: object) -> bool:
        words = zip_longest(self._expected, _words(output), fillvalue="")
        return any(expected is not None and expected != word for expected, word in words)

    def _repeats(self, trial: Trial) -> Iterator[str]:
        for name, count in self._count(trial.facts).items():
            if count > self._done[name]:
                yield self._miscount(name, count, trial)
        unsettled: set[str] = set()
        answered: set[str] = set()
        for fact in trial.facts:
            if fact.what == "entered":
                if fact.operation_id in unsettled and not (fact.idempotent or fact.reconciles or trial.stops):
                    yield f"the effect {fact.name} was entered again while nobody knew how its first try had ended"
                unsettled.add(fact.operation_id)
            elif fact.what in ("left", "declined"):
                unsettled.discard(fact.operation_id)
            elif fact.what == "answered":
                answered.add(fact.key)
            elif fact.what == "asked" and fact.key in answered and not trial.stops:
                yield f"the finished model call at {fact.place} was paid for again"
            elif fact.what == "rewrote" and not self._ignores(fact):
                yield f"{fact.name!r} happened twice in {fact.place}: {_UNRECORDED}"

    def _differences(self, trial: Trial) -> Iterator[str]:
        job, clean = trial.job, self._clean.job
        if job and clean and (job.status, job.phase) != (clean.status, clean.phase):
            cause = f" ({job.error.message})\n{trial.traceback}".rstrip() if job.error else ""
            yield f"the job ended {job.status}/{job.phase}, not {clean.status}/{clean.phase}{cause}"
            return
        if self._differs(trial.output):
            yield f"the output is {_brief.repr(trial.output)}, not {_brief.repr(self._clean.output)}"
        # A body that the kill cut short may have done its work.
        entered = self._count(trial.facts, "entered")
        for name, count in self._done.items():
            if entered[name] < count:
                yield self._miscount(name, entered[name], trial)

    def _count(self, facts: list[Fact], moment: str = "left") -> Counter[str]:
        counts: Counter[str] = Counter()
        keys: set[str] = set()
        for fact in facts:
            if fact.what not in (moment, "happened") or self._ignores(fact):
                continue
            # The outside system treats calls with the same idempotency key as one call.
            if not (fact.idempotent and fact.operation_id in keys):
                counts[self._name(fact)] += 1
            keys.add(fact.operation_id)
        return counts

    def _ignores(self, fact: Fact) -> bool:
        return any(fnmatchcase(fact.name, pattern) for pattern in self._ignore)

    def _name(self, fact: Fact) -> str:
        return _family(fact) if _family(fact) in self._unsteady else fact.name

    def _miscount(self, name: str, count: int, trial: Trial) -> str:
        facts = [fact for fact in trial.facts + self._clean.facts if self._name(fact) == name]
        places = ", ".join(dict.fromkeys(fact.place for fact in facts))
        text = f"{name!r} happened {_times(count)} in {places}, and {_times(self._done[name])} in a clean run"
        if count > self._done[name] and facts[0].what == "happened" and not places.startswith("effect"):
            return f"{text}: {_UNRECORDED}"
        return text


def _family(fact: Fact) -> str:
    return f"something in {fact.place}" if fact.what == "happened" else fact.name.partition("(")[0]


def _words(output: object) -> list[str]:
    return _WORD.findall(output if isinstance(output, str) else repr(output))


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
