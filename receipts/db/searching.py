"""Looking for a piece of text in columns, in the same way on both databases."""

from __future__ import annotations

import re
from collections.abc import Sequence
from json import dumps

from crewledger.receipts.db.database import storable


def containing(text: str, plain: Sequence[str] = (), json: Sequence[str] = ()) -> tuple[str, list[str]]:
    """A condition that one of the columns holds `text`, and its values. A to Z match in either case."""
    text = storable(text) or ""
    # JSON escapes quotes, and may escape all that is not ASCII.
    spellings = dict.fromkeys(dumps(text, ensure_ascii=ascii_only)[1:-1] for ascii_only in (False, True))
    pairs = [(column, text) for column in plain] + [(column, spelled) for column in json for spelled in spellings]
    condition = " OR ".join(f"LOWER({column}) LIKE ? ESCAPE '!'" for column, _ in pairs)
    return f"({condition})", [
        "%" + re.sub(r"[%_!]", r"!\g<0>", each).encode().lower().decode() + "%" for _, each in pairs
    ]
