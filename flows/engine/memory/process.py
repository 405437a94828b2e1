"""What this process's long-lived objects already hold, so that replay makes no change to them a second time."""

from __future__ import annotations

import os
import secrets
from collections import OrderedDict
from itertools import count
from typing import Any

_REMEMBERED = 4096


class _Process:
    def __init__(self) -> None:
        self.name, self.serials = secrets.token_hex(6), count(1)
        #: The processes that this one was forked from, each with its last record before that.
        self.ancestors: dict[str, int] = {}

    def forked(self) -> None:
        self.ancestors[self.name] = next(self.serials)
        self.name = secrets.token_hex(6)


_this = _Process()
os.register_at_fork(after_in_child=_this.forked)
#: The objects that replay has changed, by the stamp of their record.
_restored: OrderedDict[tuple[Any, ...], set[int]] = OrderedDict()
#: Long-lived objects that a job has changed, with that job. Holding an object keeps its identity from being reused.
changed_by_jobs: OrderedDict[object, tuple[Any, str]] = OrderedDict()


def stamp() -> list[Any]:
    return [_this.name, next(_this.serials)]


def was_here(record_stamp: list[Any]) -> bool:
    """Whether the work ran in this process, or in its parent before the fork."""
    name, serial = record_stamp
    return bool(name == _this.name or serial < _this.ancestors.get(name, 0))


def has_received(record_stamp: list[Any], recorded_address: int, address: int) -> bool:
    """Whether the object at `address` already has a recorded change, as its original or through a restore."""
    first = was_here(record_stamp) and address == recorded_address
    return first or address in _restored.get(tuple(record_stamp), ())


def note_restored(record_stamp: list[Any], address: int) -> None:
    _keep(_restored, tuple(record_stamp), _restored.get(tuple(record_stamp), set()) | {address})


def note_changed(identity: object, value: Any, job_id: str) -> None:
    _, earlier = changed_by_jobs.get(identity, (None, job_id))
    _keep(changed_by_jobs, identity, (value, job_id if earlier == job_id else ""))


def address_of(identity: Any) -> int:
    return int(identity[0] if type(identity) is tuple else identity)


def _keep(table: OrderedDict[Any, Any], key: Any, value: Any) -> None:
    table[key] = value
    if len(table) > _REMEMBERED:
        table.popitem(last=False)
