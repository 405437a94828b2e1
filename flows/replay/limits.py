"""A policy at work in one attempt. A call is counted by its place in the journal, so once however often it is tried."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

from crewledger.flows.authority.policy import DEFAULT_POLICY
from crewledger.flows.job import JobError
from crewledger.flows.replay.conduct import Conduct
from crewledger.flows.replay.control import Halt

if TYPE_CHECKING:
    from crewledger.flows.replay.run import Run
    from crewledger.flows.replay.scope import Scope

_BUDGET_OF = {"model": "max_model_calls", **dict.fromkeys(("effect", "read", "delegation"), "max_tool_calls")}


class Limits:
    def __init__(self, run: Run) -> None:
        self.policy = DEFAULT_POLICY
        self._run = run
        self._calls = Counter(_BUDGET_OF.get(record.kind) for record in run.journal.records.values())

    def admit(self, scope: Scope, kind: str, name: str) -> None:
        """Count a call that the journal does not hold, or stop the job before it."""
        if (budget := _BUDGET_OF.get(kind)) is None:
            return
        self.check_spending(scope, name if kind == "model" else None)
        limit = getattr(self.policy, budget)
        with self._run.lock:
            used = self._calls[budget]
            self._calls[budget] += 1
        if limit is not None and used >= limit:
            _exceeded(scope, budget, limit, used)

    def check_spending(self, scope: Scope, model: str | None) -> None:
        """What a model call costs is known only afterwards, so the last one may take a job past its budget."""
        policy, job = self.policy, self._run.job
        for budget, limit, used in (
            ("max_tokens", policy.max_tokens, job.usage.total_tokens),
            ("max_cost", policy.max_cost, job.cost),
        ):
            if limit is not None and (used > limit or (model is not None and used == limit)):
                _exceeded(scope, budget, limit, used)
        if model is not None and policy.max_cost is not None and policy.price(model) is None:
            _deny(scope, "UnpricedModel", f"max_cost is set, but {model!r} has no price; add it to prices, then resume")

    def charge(self, model: str, usage: Mapping[str, int]) -> float:
        """Call with the run's lock held, so that the cost is saved together with the usage."""
        cost = price.of(usage) if (price := self.policy.price(model)) else 0.0
        self._run.job.cost = round(self._run.job.cost + cost, 12)
        return cost

    def with_gate(self, conduct: Conduct, *names: str) -> Conduct:
        if conduct.approval is True or not self.policy.gates(*names):
            return conduct
        return conduct.gated(True, self.policy.approval_ttl)

    def require_allowed(self, scope: Scope, name: str, *other_names: str) -> None:
        allowed = self.policy.allowed_tools
        if allowed is not None and allowed.isdisjoint((name, *other_names)):
            message = f"{scope.place()} called the tool {name[:200]!r}, which allowed_tools lacks, so it was not run"
            _deny(scope, "ToolNotAllowed", message)


def _exceeded(scope: Scope, budget: str, limit: float, used: float) -> NoReturn:
    message = f"the job has used {used:.10g} of its budget {budget}={limit:.10g}; raise it in the policy, then resume"
    _deny(scope, "BudgetExceeded", message)


def _deny(scope: Scope, error_type: str, message: str) -> NoReturn:
    scope.abort(Halt("failed", error=JobError(type=error_type, message=message)))
