"""Telling whether two requests are the same one, made again."""

from __future__ import annotations

import hashlib
import re
from functools import lru_cache
from typing import NamedTuple

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
# What differs between two runs of the same code: generated ids, addresses in memory, dates and times.
_INCIDENTAL = re.compile(
    rf"""
    \b(?: [0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}
        | 0x[0-9a-f]{{8,16}}
        | \d{{4}}-\d\d-\d\d (?:[T\ ]\d\d:\d\d (?::\d\d (?:\.\d+)?)? (?:Z|[+-]\d\d:?\d\d)?)?
        | \d{{1,4}}[/.]\d\d?[/.]\d{{2,4}}
        | \d\d?:\d\d (?::\d\d (?:\.\d+)?)? (?:\ ?[AP]M)?
        | (?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day
        | {_MONTH}\ \d\d?,?\ \d{{4}} | \d\d?\ {_MONTH}\ \d{{4}}
        | Current\ Date:[^\n]*
    ) | (?<![0-9a-f]) [0-9a-f]{{32}} \b
    """,
    re.VERBOSE,
)
_CACHED_LENGTH = 20_000


class Fingerprint(NamedTuple):
    #: Equal for requests that differ only in dates and generated ids.
    loose: str
    exact: str


def fingerprint(texts: list[str]) -> Fingerprint:
    digests = [(_cached_digests if len(text) <= _CACHED_LENGTH else _digests)(text) for text in texts]
    loose, exact = (hashlib.sha256(b"".join(pair[side] for pair in digests)).hexdigest()[:20] for side in (0, 1))
    return Fingerprint(loose, exact)


def _digests(text: str) -> tuple[bytes, bytes]:
    loose, exact = (
        hashlib.sha256(form.encode(errors="replace")).digest() for form in (_INCIDENTAL.sub("*", text), text)
    )
    return loose, exact


# Each turn of a conversation sends all the earlier messages again.
_cached_digests = lru_cache(maxsize=4096)(_digests)
