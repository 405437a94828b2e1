"""Who goes next: the highest priority, and within that crews, then callers, then concurrency keys take turns.

Turns are taken in rounds. A round lists all that have a job queued, oldest first, and gives each one turn. The picker
only proposes: the claim enforces the limits, so any number of processes can each have a picker.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from crewledger.flows.model.plans import CrewPlan
from crewledger.flows.store.queue import Path
from crewledger.flows.store.stores import Stores

_LANE_LENGTH = 4
#: A crew may have so many throttled jobs in memory for each slot. One caller and key may have one for each.
_THROTTLED_PER_SLOT = 4


class Pick(NamedTuple):
    action_id: str
    crew_id: str
    concurrency_key: str = ""
    #: Whether no attempt has had the job yet.
    is_new: bool = True


class Throttled(NamedTuple):
    """The jobs that have given up one of a process's `slots` to wait for a rate limit. More would only wait too."""

    action_ids: Collection[str]
    slots: int


class Picker:
    """For one thread at a time."""

    def __init__(self, stores: Stores, plans: Mapping[str, CrewPlan]) -> None:
        self._queue, self._pauses, self._plans = stores.queue, stores.pauses, plans
        #: Those who have yet to take their turn in each round that is under way.
        self._rounds: dict[Path, deque[str]] = {}

    def pick(
        self, count: int, taken: Collection[Pick], skip: Collection[str], throttled: Throttled | None
    ) -> list[Pick]:
        """Up to `count` jobs that can start now. `taken` are earlier picks, which may not have been claimed yet."""
        if not (priorities := self._top_priorities()):
            self._rounds.clear()
            return []
        load = _Load(self._plans, skip)
        for pick in taken:
            load.add(pick)
        if any(self._plans[crew_id].limits for crew_id in priorities):
            for row in self._queue.owned():
                load.add(Pick(row["action_id"], row["crew_id"], row["concurrency_key"]))
        if throttled and throttled.action_ids:
            rows = (row for row in self._queue.owned() if row["action_id"] in throttled.action_ids)
            load.add_throttled(
                [(row["crew_id"], row["caller"], row["concurrency_key"]) for row in rows], throttled.slots
            )
        picks: list[Pick] = []
        while len(picks) < count and (found := self._next(priorities, load)):
            picks.append(found)
            load.add(found)
        return picks

    def has_candidates(self) -> bool:
        """Whether a crew of this process that is not paused has a job queued. Any thread may ask."""
        return self._queue.any_ready() and bool(self._top_priorities())

    def _top_priorities(self) -> dict[str, int]:
        queued = {row["name"]: row["priority"] for row in self._queue.branches(()) if row["name"] in self._plans}
        return {crew_id: queued[crew_id] for crew_id in self._pauses.free(list(queued))} if queued else {}

    def _next(self, priorities: dict[str, int], load: _Load) -> Pick | None:
        """`priorities` has each crew's highest that is worth a look, and is lowered as each proves to have nothing."""
        while crews := [crew_id for crew_id in priorities if not load.is_full(crew_id)]:
            top = max(priorities[crew_id] for crew_id in crews)
            crews = [crew_id for crew_id in crews if priorities[crew_id] == top]
            if pick := self._among_crews(crews, top, load):
                return pick
            for crew_id in crews:
                if (lower := self._queue.priority_below(crew_id, top, load.full_keys(crew_id))) is None:
                    del priorities[crew_id]
                else:
                    priorities[crew_id] = lower
        return None

    def _among_crews(self, crews: list[str], priority: int, load: _Load) -> Pick | None:
        return self._take_turns(
            (priority,), lambda: crews, lambda name: self._under((name, priority), load) if name in crews else None
        )

    def _under(self, path: Path, load: _Load) -> Pick | None:
        if len(path) < _LANE_LENGTH:
            return self._take_turns(
                path,
                lambda: (row["name"] for row in self._queue.branches(path)),
                lambda name: self._under((*path, name), load),
            )
        crew_id, key = str(path[0]), str(path[-1])
        if key in load.full_keys(crew_id) or (crew_id, *path[2:]) in load.throttled:
            return None
        # Few of the jobs that are spoken for are still queued, so a short read is nearly always enough.
        for count in (4, len(load.spoken_for) + 1):
            for row in (rows := self._queue.oldest(path, count)):
                if row["action_id"] not in load.spoken_for:
                    return Pick(row["action_id"], crew_id, key, is_new=row["fence"] == 0)
            if len(rows) < count:
                break
        return None

    def _take_turns(
        self, path: Path, new_round: Callable[[], Iterable[str]], pick_from: Callable[[str], Pick | None]
    ) -> Pick | None:
        """Go on with the round, and if that has nothing, with one new round."""
        tried = set()
        for is_new in (False, True):
            waiting = deque(new_round()) if is_new else self._rounds.pop(path, deque())
            while waiting:
                if (name := waiting.popleft()) not in tried and (pick := pick_from(name)):
                    if waiting:
                        self._rounds[path] = waiting
                    return pick
                tried.add(name)
        return None


class _Load:
    """The jobs that execute or are about to."""

    def __init__(self, plans: Mapping[str, CrewPlan], skip: Collection[str]) -> None:
        self.spoken_for = set(skip)
        #: Each crew, and each crew with a caller and a key, that has as many throttled jobs as it may.
        self.throttled: set[Path] = set()
        self._plans = plans
        self._keys: dict[str, dict[str, str]] = {}

    def add(self, job: Pick) -> None:
        self.spoken_for.add(job.action_id)
        self._keys.setdefault(job.crew_id, {})[job.action_id] = job.concurrency_key

    def add_throttled(self, jobs: list[Path], slots: int) -> None:
        self.throttled |= {path for path, count in Counter(jobs).items() if count >= slots}
        crews = Counter(path[:1] for path in jobs)
        self.throttled |= {crew for crew, count in crews.items() if count >= slots * _THROTTLED_PER_SLOT}

    def is_full(self, crew_id: str) -> bool:
        if (crew_id,) in self.throttled:
            return True
        limits = self._plans[crew_id].limits
        return limits is not None and limits.is_full([*self._keys.get(crew_id, {}).values()])

    def full_keys(self, crew_id: str) -> set[str]:
        limits = self._plans[crew_id].limits
        return limits.full_keys([*self._keys.get(crew_id, {}).values()]) if limits else set()
