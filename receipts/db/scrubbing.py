"""Removing what deleted rows have left in a SQLite file, a part at a time, so that writers are held up only briefly.

With `secure_delete` SQLite zeroes what it frees. But when it moves rows between pages it leaves their old bytes in the
unallocated middle of a page, and no statement short of VACUUM reaches those. SQLite never reads them, so they are
zeroed in the file itself, while nobody else can write to it. The layout of a page is in section 1.6 of
https://sqlite.org/fileformat2.html.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from functools import cache
from io import FileIO
from pathlib import Path

from crewledger.receipts.db.files import sync_descriptor

PAGES_AT_A_TIME = 2048
#: Marks a file that has been written with `secure_delete` since it was made or last vacuumed.
MARK_AS_ZEROED = "PRAGMA user_version = 1"
#: By a page's first byte, the length of its header. Other pages are all zeroes, or start with a page number.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
#: In a larger file a page number could start with one of those bytes.
_MOST_PAGES = 2**25 - 1


class InUse(Exception):
    """Another connection keeps the log from being emptied."""


def scrub_part(connection: sqlite3.Connection, path: Path, first_page: int) -> bool:
    """Scrub the pages from this one, counted from 0, and say if there are more. Call it with the writers' lock."""
    if not _can_scrub_in_place(connection):
        connection.execute("VACUUM")
        connection.execute(MARK_AS_ZEROED)
        _empty_log(connection)
        return False
    _empty_log(connection)
    # With the log empty and no other writer, no checkpoint can touch the file.
    connection.execute("BEGIN IMMEDIATE")
    if path.with_name(f"{path.name}-wal").stat().st_size:
        raise InUse
    page_bytes, file = _pragma(connection, "page_size"), _opened_for_good(path, path.stat().st_ino)
    file.seek(offset := first_page * page_bytes)
    pages = file.read(PAGES_AT_A_TIME * page_bytes)
    if leftovers := list(_leftovers(pages, page_bytes)):
        for start, end in leftovers:
            file.seek(offset + start)
            file.write(bytes(end - start))
        sync_descriptor(file.fileno())
    # A commit makes other connections drop the pages that they have cached, or they could write the old bytes back.
    connection.execute(MARK_AS_ZEROED)
    connection.execute("COMMIT")
    return len(pages) == PAGES_AT_A_TIME * page_bytes


def _can_scrub_in_place(connection: sqlite3.Connection) -> bool:
    """With `auto_vacuum` a file has pointer maps, which can start with the same byte as the pages that are scrubbed."""
    is_zeroed, has_pointer_maps = _pragma(connection, "user_version") == 1, _pragma(connection, "auto_vacuum")
    return is_zeroed and not has_pointer_maps and _pragma(connection, "page_count") <= _MOST_PAGES


def _leftovers(pages: bytes, page_bytes: int) -> Iterator[tuple[int, int]]:
    """The unallocated spans that are not all zeroes. Each lies between a page's list of cells and the cells."""
    for page in range(0, len(pages), page_bytes):
        if header := _HEADER_BYTES.get(pages[page]):
            start = page + header + 2 * int.from_bytes(pages[page + 3 : page + 5], "big")
            end = page + (int.from_bytes(pages[page + 5 : page + 7], "big") or 65536)
            if start < end <= page + page_bytes and pages[start:end] != bytes(end - start):
                yield start, end


def _empty_log(connection: sqlite3.Connection) -> None:
    if _pragma(connection, "wal_checkpoint(TRUNCATE)"):
        raise InUse


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchall()[0][0])


@cache
def _opened_for_good(path: Path, inode: int) -> FileIO:
    """Never closed: closing any descriptor of a file drops all the locks that SQLite holds on it in this process."""
    return FileIO(path, "r+")
