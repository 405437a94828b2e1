"""Whether two prompts are the same one, made again.

They may differ only in the current date or time, and in what CrewAI or Python generates. Anything that looks like a
date or an id is a *token*. Prompts that differ only in tokens share a stem, and are then compared token by token.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from crewledger.flows.engine.journal.index import Journal, Match
from crewledger.flows.engine.matching.current_time import has_clock, is_current
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.store.records import Record

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_WEEKDAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
# Stored keys are made with this pattern, so it cannot change.
_TOKEN = re.compile(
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
_ID = re.compile(r"[0-9A-Fa-f-]{32,}|0x.*")
_DATE_LABEL = "Current Date:"
_ADDRESS = "at 0x"


class _Text(NamedTuple):
    masked: bytes
    exact: bytes
    tokens: list[str]


@dataclass(frozen=True)
class Fingerprint:
    #: Equal for prompts that differ only in tokens.
    loose: str
    #: What a record keeps: a digest, the hint, and after " ~" the digest of the fixed tokens and one of each other.
    exact: str
    tokens: list[str]
    #: The tokens that may differ in another attempt, by position.
    varying: frozenset[int]

    def match(self, record: Record) -> Match:
        """For a record with this stem. One of format 1 matches whatever its tokens were."""
        ours, theirs = self.exact.partition(" ~")[0], record.body.get("exact") or ""
        theirs, _, varied = theirs.partition(" ~")
        if ours == theirs or (record.format == 1 and ours.partition(" ")[0] == theirs):
            return Match.SAME
        (digest, _, hint), (their_digest, _, their_hint) = ours.partition(" "), theirs.partition(" ")
        if digest == their_digest or not theirs or record.format == 1:
            return Match.LIKE
        fixed, *others = varied.split(",")
        digests = {int(place): each for place, _, each in (other.partition("=") for other in others)}
        if not digests or fixed != _fixed_digest(self.tokens, digests) or max(digests) >= len(self.tokens):
            return Match.NO
        differing = [place for place, each in digests.items() if each != _token_digest(self.tokens[place])]
        if not self.varying.issuperset(differing):
            return Match.NO
        # Today's date may also be data, and another call may yet come with the recorded one.
        dates = [self.tokens[place] for place in differing if _is_date(self.tokens[place])]
        return Match.SAME if hint == their_hint and all(map(has_clock, dates)) else Match.LIKE


def fingerprint(texts: list[str], *, hint: str = "") -> Fingerprint:
    """A `hint` tells equal requests apart, and may change without making a request another one."""
    parts = [_scan(text) for text in texts]
    loose = _short(b"".join(part.masked for part in parts))
    exact = f"{_short(b''.join(part.exact for part in parts))} {hint}".rstrip()
    journal = scope.run.journal if (scope := current_scope.get()) else Journal([], [])
    tokens = [each for part in parts for token in part.tokens for each in _split(token, journal)]
    may_vary = {token for token in set(tokens) if _may_vary(token, journal)}
    varying = frozenset(place for place, token in enumerate(tokens) if token in may_vary)
    if varying:
        digests = (f"{place}={_token_digest(tokens[place])}" for place in sorted(varying))
        exact += f" ~{','.join([_fixed_digest(tokens, varying), *digests])}"
    return Fingerprint(loose, exact, tokens, varying)


def _split(token: str, journal: Journal) -> list[str]:
    """A line that begins as CrewAI's `inject_date` does, but is the user's own, is compared like any other text."""
    if not token.startswith(_DATE_LABEL) or token in journal.generated:
        return [token]
    rest = token.removeprefix(_DATE_LABEL)
    return [_DATE_LABEL + _TOKEN.sub("*", rest), *_TOKEN.findall(rest)]


def _may_vary(token: str, journal: Journal) -> bool:
    if token.startswith(_ADDRESS) or token in journal.generated:
        return True
    return _is_date(token) and is_current(token, journal.opened_at)


def _is_date(token: str) -> bool:
    return not (_ID.fullmatch(token) or token.startswith((_ADDRESS, _DATE_LABEL)))


def _fixed_digest(tokens: list[str], varying: Container[int]) -> str:
    return _short(
        "\n".join("" if place in varying else token for place, token in enumerate(tokens)).encode(errors="replace")
    )


def _token_digest(token: str) -> str:
    return _short(token.encode(errors="replace"))[:10]


def _scan(text: str) -> _Text:
    exact = hashlib.sha256(text.encode(errors="replace")).digest()
    if not (known := _known(exact)):
        tokens: list[str] = []
        masked = _TOKEN.sub(lambda found: tokens.append(_with_context(found)) or "*", text)  # type: ignore[func-returns-value]
        known.append(_Text(hashlib.sha256(masked.encode(errors="replace")).digest(), exact, tokens))
    return known[0]


def _with_context(found: re.Match[str]) -> str:
    """A hexadecimal number is an address in memory only where an object's `repr` puts one."""
    is_address = found[0].startswith("0x") and found.string.endswith(" at ", 0, found.start())
    return (
        f"at {found[0]}" if is_address and found.string[found.end() : found.end() + 1] in (">", ",", ";") else found[0]
    )


@lru_cache(maxsize=4096)
def _known(exact: bytes) -> list[_Text]:
    """The cache entry for a scanned text. Its key is the text's hash, so that the cache holds no prompts."""
    return []


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
