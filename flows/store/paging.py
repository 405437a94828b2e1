"""Paging, for every listing. A cursor is the id of the last item of the previous page."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from crewledger.flows.model.errors import InvalidRequest

T = TypeVar("T")
#: More than any store holds, and less than a database's largest integer.
_LARGEST_LIMIT = 2**62


def read_page(read: Callable[[int], list[T]], limit: int, id_of: Callable[[T], str]) -> tuple[list[T], str | None]:
    """Return a page, and the cursor of the next if there is one. `read(n)` gives the first n items."""
    if type(limit) is not int or limit < 1:
        raise InvalidRequest(f"limit must be a whole number of at least 1, not {limit!r}")
    items = read(min(limit, _LARGEST_LIMIT) + 1)
    return items[:limit], id_of(items[limit - 1]) if len(items) > limit else None
