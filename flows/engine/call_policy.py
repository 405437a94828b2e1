"""What the user has declared about a function or tool: whether it may run again, and whether it needs approval."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from crewledger.flows.model.policy import DEFAULT_APPROVAL_TTL

MARK = "__crewledger__"
#: The functions declared in this process. A recorded effect that is not among them may have been renamed.
declared_names: set[str] = set()


@dataclass(frozen=True, eq=False)
class CallPolicy:
    kind: Literal["effect", "read", "resumable"]
    operation_id: Callable[..., str] | str | None = None
    reconcile: Callable[..., Any] | None = None
    idempotent: bool = False
    compensate: Callable[..., Any] | None = None
    approval: Callable[..., Any] | bool = False
    approval_ttl: float = DEFAULT_APPROVAL_TTL
    #: The declaration that this is a gated form of.
    declared: CallPolicy | None = None

    def gated(self, approval: Callable[..., Any] | bool, ttl: float) -> CallPolicy:
        """Only an effect can spend an approval, so what may simply run again becomes an idempotent one."""
        idempotent, declared = self.idempotent or self.kind != "effect", self.declared or self
        return replace(
            self, kind="effect", idempotent=idempotent, approval=approval, approval_ttl=ttl, declared=declared
        )

    def keeping_gate_of(self, earlier: CallPolicy | None) -> CallPolicy:
        """A later declaration may change the test for approval, but not take it away."""
        lost = earlier and earlier.approval and not self.approval
        return self.gated(earlier.approval, earlier.approval_ttl) if earlier and lost else self

    def __deepcopy__(self, _: object) -> CallPolicy:
        return self


def call_policy_of(target: Any) -> CallPolicy | None:
    """What was declared on an object, on its class, or on anything that it wraps."""
    for _ in range(20):
        found = (
            (getattr(target, "__pydantic_private__", None) or {}).get(MARK) if not isinstance(target, type) else None
        )
        if isinstance(found := found or getattr(target, MARK, None), CallPolicy):
            return found
        if (target := getattr(target, "__wrapped__", None) or getattr(target, "func", None)) is None:
            break
    return None
