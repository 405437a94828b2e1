"""Looking for a piece of text in columns, in the same way on both databases."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import product
from json import dumps

from crewledger.receipts.db.database import storable


def containing(text: str, plain: Sequence[str] = (), json: Sequence[str] = ()) -> tuple[str, list[str]]:
    """A condition that one of the columns holds `text`, and its values."""
    text = storable(text) or ""
    # LOWER changes only A to Z, so other letters are looked for in each case that a word is commonly written in.
    casings = dict.fromkeys(_lower_ascii(each) for each in (text, text.lower(), text.upper(), text.title()))
    # JSON escapes quotes, and may escape all that is not ASCII.
    spellings = dict.fromkeys(dumps(each, ensure_ascii=flag)[1:-1] for each in casings for flag in (False, True))
    pairs = [*product(plain, casings), *product(json, spellings)]
    condition = " OR ".join(f"LOWER({column}) LIKE ? ESCAPE '!'" for column, _ in pairs)
    return f"({condition})", ["%" + re.sub(r"[%_!]", r"!\g<0>", each) + "%" for _, each in pairs]


def _lower_ascii(text: str) -> str:
    return text.encode().lower().decode()
