"""Telling whether two requests are the same one, made again."""

from __future__ import annotations

import hashlib
import re
from functools import lru_cache
from typing import NamedTuple

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_WEEKDAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
# What differs between two runs of the same code: generated ids, addresses in memory, dates and times.
_INCIDENTAL = re.compile(
    rf"""
    (?=[0-9A-Fa-fJMNOSTW]) (?<![0-9A-Za-z])
    (?:   [0-9A-Fa-f]{{8}}(?:-[0-9A-Fa-f]{{4}}){{3}}-[0-9A-Fa-f]{{12}}
        | [0-9a-f]{{32}}\b
        | 0x[0-9A-Fa-f]{{8,16}}
        | 20\d\d[01]\d[0-3]\d [T_-]? [0-2]\d[0-5]\d[0-5]\d\b
        | 1[7-9]\d{{8}}\.\d+
        | \d{{4}}-\d\d-\d\d (?:[T\ ]\d\d:\d\d (?::\d\d (?:\.\d+)?)? (?:Z|[+-]\d\d:?\d\d)?)?
        | \d{{1,4}}[/.]\d\d?[/.]\d{{2,4}}
        | \d\d?:\d\d (?::\d\d (?:\.\d+)?)? (?:\ ?[AP]M)?
        | (?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day
        | {_WEEKDAY}\ {_MONTH}\ +\d\d?\b
        | {_MONTH}\ (?:\d\d?,?\ )?\d{{4}} | (?:{_WEEKDAY},\ )?\d\d?\ {_MONTH}\ \d{{4}}
        | Current\ Date:[^\n]*
    )
    """,
    re.VERBOSE,
)


class Fingerprint(NamedTuple):
    #: Equal for requests that differ only in dates and generated ids.
    loose: str
    exact: str


def fingerprint(texts: list[str], *, hint: str = "") -> Fingerprint:
    """A `hint` tells equal requests apart, and may change without making a request another one."""
    digests = [_digests(text) for text in texts]
    loose, exact = (hashlib.sha256(b"".join(pair[side] for pair in digests)).hexdigest()[:20] for side in (0, 1))
    return Fingerprint(loose, f"{exact} {hint}".rstrip())


def _digests(text: str) -> tuple[bytes, bytes]:
    exact = _hash(text)
    if not (loose := _known_loose(exact)):
        loose.append(_hash(_INCIDENTAL.sub("*", text)))
    return loose[0], exact


@lru_cache(maxsize=4096)
def _known_loose(exact: bytes) -> list[bytes]:
    """Each turn of a conversation sends the earlier messages again. Going by their hashes keeps no text alive."""
    return []


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
