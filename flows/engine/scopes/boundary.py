"""The places where a crash leaves something different behind, as an observer of a run is told of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from crewledger.flows.engine.call_policy import CallPolicy
from crewledger.flows.store.records import Record


@dataclass(frozen=True)
class Boundary:
    #: Such as "before-model" or "after-receipt".
    point: str
    state_id: str
    #: The call that it belongs to, last, after the calls around that. Empty for the job's own boundaries.
    calls: tuple[Record, ...]
    #: At "after-effect", what the effect returned or raised.
    outcome: Any = None
    #: Around the body of an effect, how that was declared.
    call_policy: CallPolicy | None = None

    @property
    def record(self) -> Record | None:
        return self.calls[-1] if self.calls else None

    @property
    def name(self) -> str:
        return self.calls[-1].name if self.calls else "job"


#: Called on the thread that passes the boundary, which waits for it.
Observer = Callable[[Boundary], None]
