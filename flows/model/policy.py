"""What the jobs of one registry entry may do and spend."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from crewledger.flows.model.errors import RegistryError
from crewledger.flows.model.plans import ConcurrencyLimits
from crewledger.flows.model.prices import list_price
from crewledger.flows.model.retry import Retry

DEFAULT_APPROVAL_TTL = 24 * 3600.0
LONGEST_APPROVAL_TTL = 365 * 24 * 3600
_Count = Annotated[int, Field(ge=0, strict=True)]
_Limit = Annotated[int, Field(ge=1, strict=True)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_MILLION = 1_000_000


class Price(BaseModel):
    """For a million tokens. The built-in prices are in US dollars."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input: _Amount
    output: _Amount
    cached_input: _Amount | None = None

    def of(self, usage: Mapping[str, int]) -> float:
        cached = 0 if self.cached_input is None else usage.get("cached_prompt_tokens", 0)
        fresh = max(0, usage.get("prompt_tokens", 0) - cached)
        written = usage.get("completion_tokens", 0)
        return (fresh * self.input + cached * (self.cached_input or 0) + written * self.output) / _MILLION


class Policy(BaseModel):
    """Give it to an `Entry`. Each budget is for one job, over all its attempts; None is no limit."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: Tools, by their names or their classes' names. None allows all.
    allowed_tools: frozenset[str] | None = None
    #: Tools and declared functions, named likewise, whose every call waits for approval, for `approval_ttl` seconds.
    needs_approval: frozenset[str] = frozenset()
    approval_ttl: Annotated[float, Field(gt=0, le=LONGEST_APPROVAL_TTL)] = DEFAULT_APPROVAL_TTL
    max_model_calls: _Count | None = 5_000
    max_tool_calls: _Count | None = 10_000
    max_tokens: _Count | None = None
    max_cost: _Amount | None = None
    #: By model, as {"input": ..., "output": ...} for a million tokens. Other models have their list prices.
    prices: dict[str, Price] = Field(default_factory=dict)
    #: How transient failures are retried. With None, only jobs that no caller blocks on are, as `Retry()` says.
    retry: Retry | None = None
    #: Pause the crew for `pause_seconds` after this many transient failures with no completed job between them.
    pause_after: Annotated[int, Field(ge=1, strict=True)] | None = None
    pause_seconds: Annotated[float, Field(gt=0, le=365 * 24 * 3600)] = 60.0
    #: How many of the crew's jobs may execute at once over all processes: in all, and with one `concurrency_key`.
    max_concurrency: _Limit | None = None
    max_concurrency_per_key: _Limit | None = None
    #: By model. The requests of all crews count.
    requests_per_minute: dict[Annotated[str, Field(pattern=r"^\S+( \S+)*$")], _Limit] = Field(default_factory=dict)

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))} {problem['msg']}".strip() for problem in error.errors())
            raise RegistryError(f"the policy is not valid: {'; '.join(problems)}") from None

    @field_validator("allowed_tools", "needs_approval", mode="before")
    @classmethod
    def _by_name(cls, tools: Any) -> Any:
        listed = isinstance(tools, list | tuple | set | frozenset)
        return [getattr(tool, "name", None) or getattr(tool, "__name__", tool) for tool in tools] if listed else tools

    @field_validator("approval_ttl", mode="before")
    @classmethod
    def _in_seconds(cls, ttl: Any) -> Any:
        return ttl.total_seconds() if isinstance(ttl, timedelta) else ttl

    @property
    def concurrency_limits(self) -> ConcurrencyLimits | None:
        per_crew, per_key = self.max_concurrency, self.max_concurrency_per_key
        return ConcurrencyLimits(per_crew=per_crew, per_key=per_key) if per_crew or per_key else None

    def gates(self, *names: str) -> bool:
        """Case and punctuation do not count: a name that missed by those would let its tool run unasked."""
        return bool(self.needs_approval) and not set(map(_bare, names)).isdisjoint(map(_bare, self.needs_approval))

    def cost(self, model: str, provider: str, usage: Mapping[str, int]) -> float | None:
        """What one call cost, or None if its price or its tokens are unknown."""
        price = self.price(model)
        if not (usage.get("prompt_tokens") or usage.get("completion_tokens")):
            return 0.0 if price and not (price.input or price.output) else None
        return price.of(usage) if price else list_price(model, provider, usage)

    def price(self, model: str) -> Price | None:
        """CrewAI drops the provider from some models' names, so "openai/gpt-4o" is the price of "gpt-4o" too."""
        others = (price for name, price in self.prices.items() if name.partition("/")[2] == model)
        return self.prices.get(model) or next(others, None) or self.prices.get(model.partition("/")[2])


def bare_model_name(model: str) -> str:
    """CrewAI keeps the provider in some models' names, and drops it from others."""
    return model.rpartition("/")[2].casefold()


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


DEFAULT_POLICY = Policy()
