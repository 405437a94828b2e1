"""An item is one kickoff among a job's several. Once it has finished, a resume takes its result and builds nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from crewledger.flows.engine.calls import containers, outcomes
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.store.record_body import RecordBody
from crewledger.receipts.support.procedure import drive


class Item:
    def __init__(self, parent: Scope, index: int) -> None:
        self.index = index
        self.scope, self._record, new = drive(containers.open_container(parent, "item", f"item {index}", str(index)))
        self.scope.task = {"item_index": index}
        if new:
            parent.run.recorder.emit("item_started", self.scope.task)

    @property
    def finished(self) -> bool:
        return self._record.status == "returned"

    def result(self, body: Callable[[], Any]) -> Any:
        if self.finished:
            return outcomes.replay(self.scope, self._record)
        return drive(containers.enter_container(self.scope, self._record, body, self._report))

    def _report(self, outcome: Any) -> RecordBody:
        run, failed = self.scope.run, isinstance(outcome, Exception)
        run.recorder.emit("item_failed" if failed else "item_completed", self.scope.task)
        return outcomes.raised(run, outcome) if failed else outcomes.returned(run, self._record, outcome)
