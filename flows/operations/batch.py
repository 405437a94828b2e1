"""`batch_run`: one kickoff for each input, side by side. An item that fails does not stop the others."""

from __future__ import annotations

import contextvars
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import Any

from crewledger.flows.engine.calls.results import describe
from crewledger.flows.model.errors import Refusal
from crewledger.flows.model.views import Usage
from crewledger.flows.operations.items import Item
from crewledger.flows.operations.run import kick_off
from crewledger.flows.operations.work import Work


class ItemsFailed(Refusal):
    pass


def batch_run(work: Work) -> dict[str, Any]:
    batch = _Batch(work)
    batch.run()
    work.scope.check()
    if failed := sorted(batch.errors):
        names = ", ".join(map(str, failed))
        message = f"{len(failed)} of {len(batch.items)} items failed (index {names}); a resume runs only those again"
        raise ItemsFailed(message) from batch.errors[failed[0]]
    usage = _usage_by_item(work)
    results = [batch.results[item.index] | {"token_usage": usage[item.scope.key].model_dump()} for item in batch.items]
    return {"results": results, "count": len(results), **work.usage()}


class _Batch:
    def __init__(self, work: Work) -> None:
        self._work = work
        self.items: list[Item] = []
        self.results: dict[int, dict[str, Any]] = {}
        self.errors: dict[int, BaseException] = {}

    def run(self) -> None:
        threads: list[threading.Thread] = []
        try:
            with closing(self._work.slots) as slots:
                for index in range(len(self._work.input["inputs"])):
                    free = slots.take()
                    self.items.append(item := Item(self._work.scope, index))
                    context = contextvars.copy_context()
                    threads.append(threading.Thread(target=context.run, args=(self._see_to, item, free), daemon=True))
                    threads[-1].start()
        finally:
            for thread in threads:
                thread.join()

    def _see_to(self, item: Item, free: Callable[[], None]) -> None:
        try:
            self.results[item.index] = item.result(lambda: self._kick_off(item.index))
        except BaseException as error:
            self.errors[item.index] = error
        finally:
            free()

    def _kick_off(self, index: int) -> dict[str, Any]:
        work = self._work
        state_id = str(uuid.uuid5(uuid.UUID(work.scope.run.job.id), str(index)))
        return describe(kick_off(work, work.target_for(index), work.input["inputs"][index], state_id))


def _usage_by_item(work: Work) -> defaultdict[str, Usage]:
    """Read from the stored journal, which also has the model calls that were paid for and then made again."""
    run = work.scope.run
    run.save(work.scope)
    usage: defaultdict[str, Usage] = defaultdict(Usage)
    for record in work.stores.records(run.job):
        usage[record.key.partition("/")[0]].add(record.body.get("usage", {}))
    return usage
