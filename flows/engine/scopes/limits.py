"""Enforces a job's policy: budgets, allowed tools and approvals. A call counts once, however often it is tried."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping
from typing import NoReturn

from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.engine.journal.index import Journal
from crewledger.flows.engine.scopes.control import Control, Halt
from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.model.children import Budget
from crewledger.flows.model.job import JobState
from crewledger.flows.model.policy import DEFAULT_POLICY
from crewledger.flows.model.views import JobError

_BUDGET_OF = {"model": "max_model_calls", **dict.fromkeys(("effect", "read", "delegation"), "max_tool_calls")}


class Limits:
    def __init__(self, job: JobState, journal: Journal, control: Control, lock: threading.RLock) -> None:
        self.policy = DEFAULT_POLICY
        #: By bare model name, over all entries of the registry.
        self.requests_per_minute: Mapping[str, int] = {}
        self._job, self._control, self._lock = job, control, lock
        #: The models that have made a call of unknown cost in this attempt.
        self._unpriced: set[str] = set()
        self._calls = Counter(_BUDGET_OF.get(record.kind) for record in journal.records.values())

    def admit(self, scope: Frame, kind: str, name: str) -> None:
        """Count a call that the journal does not hold, or stop the job before it."""
        if (budget := _BUDGET_OF.get(kind)) is None:
            return
        self.check_spending(scope, will_spend=kind == "model")
        limit = getattr(self.policy, budget)
        with self._lock:
            used = self._calls[budget]
            self._calls[budget] += 1
        if kind == "model" and self._job.children and self.for_children().max_model_calls is not None:
            used += self._job.children.spent.usage.successful_requests
        if limit is not None and used >= limit:
            self._exceeded(scope, budget, limit, used)

    def for_children(self) -> Budget:
        """The default of `max_model_calls` only stops one job that loops, so children count towards it if it is set."""
        return Budget(**self.policy.model_dump(include=set(Budget.model_fields), exclude_unset=True))

    def check_spending(self, scope: Frame, *, will_spend: bool) -> None:
        """What a model call costs is known only afterwards, so the last one may take a job past its budget."""
        policy, job = self.policy, self._job
        for budget, limit, used in (
            ("max_tokens", policy.max_tokens, job.usage.total_tokens),
            ("max_cost", policy.max_cost, job.cost),
        ):
            if limit is not None and (used > limit or (will_spend and used == limit)):
                self._exceeded(scope, budget, limit, used)

    def require_price(self, scope: Frame, model: str, provider: str) -> None:
        """A call whose cost cannot be known would slip past `max_cost`."""
        if self.policy.max_cost is None:
            return
        if self.policy.cost(model, provider, {"prompt_tokens": 1}) is None:
            message = f"max_cost is set, but {model!r} has no price; add it to prices, then resume"
            self._deny(scope, "UnpricedModel", message)
        if model in self._unpriced:
            message = f"max_cost is set, but {model!r} reports no tokens; use max_model_calls instead, then resume"
            self._deny(scope, "UnpricedModel", message)

    def charge(self, model: str, provider: str, usage: Mapping[str, int]) -> float | None:
        """Add a call to the job's usage and cost. Hold the run's lock, so that the two are saved together."""
        cost = self.policy.cost(model, provider, usage)
        if cost is None:
            self._unpriced.add(model)
        self._job.spend(usage, cost)
        return cost

    def with_gate(self, call_policy: CallPolicy, *names: str) -> CallPolicy:
        if call_policy.approval is True or not self.policy.gates(*names):
            return call_policy
        return call_policy.gated(True, self.policy.approval_ttl)

    def require_allowed(self, scope: Frame, name: str, *other_names: str) -> None:
        allowed = self.policy.allowed_tools
        if allowed is not None and allowed.isdisjoint((name, *other_names)):
            message = f"{scope.place()} called the tool {name[:200]!r}, which allowed_tools lacks, so it was not run"
            self._deny(scope, "ToolNotAllowed", message)

    def _exceeded(self, scope: Frame, budget: str, limit: float, used: float) -> NoReturn:
        message = f"the job has used {used:.10g} of its budget {budget}={limit:.10g}"
        self._deny(scope, "BudgetExceeded", f"{message}; raise it in the policy, then resume")

    def _deny(self, scope: Frame, error_type: str, message: str) -> NoReturn:
        self._control.abort(scope, Halt("failed", error=JobError(type=error_type, message=message)))
