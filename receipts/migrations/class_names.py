"""Format 1 named crewledger's own classes by their modules, which move. Format 2 names them `crewledger:Class`.

Both databases use this. No payload hash changes, because a hash leaves class names out.
"""

from __future__ import annotations

import json
import re
from typing import Any

from crewledger.receipts.db.database import Transaction

# The second form is the class that a Flow's state class was derived from, in which dots were stored as slashes.
_OWN_MODULE = re.compile(r"^crewledger\.[\w.]+:|(?<=:StateWithId of )crewledger/[\w/]+:")
_ROWS_AT_A_TIME = 100


def rename_classes(transaction: Transaction, table: str, key: tuple[str, ...], column: str) -> None:
    """Rewrite one JSON column. `key` is the table's primary key."""
    keys, marks = ", ".join(key), ", ".join("?" * len(key))
    select = f"SELECT {keys}, {column} FROM {table} WHERE {column} LIKE '%\"crewledger.%'"
    order = f"ORDER BY {keys} LIMIT {_ROWS_AT_A_TIME}"
    rows = transaction.execute(f"{select} {order}").fetchall()
    while rows:
        for row in rows:
            place = [row[name] for name in key]
            if (renamed := _renamed(row[column])) != row[column]:
                transaction.execute(f"UPDATE {table} SET {column} = ? WHERE ({keys}) = ({marks})", [renamed, *place])
        rows = transaction.execute(f"{select} AND ({keys}) > ({marks}) {order}", place).fetchall()


def _renamed(text: str) -> str:
    try:
        return json.dumps(json.loads(text, object_hook=_rename_in), separators=(",", ":"))
    except (ValueError, RecursionError):
        # A damaged row is reported by whatever reads it. It must not keep the whole store shut.
        return text


def _rename_in(node: dict[str, Any]) -> dict[str, Any]:
    """Only a typed value and a recorded exception name classes. A user's text that looks like a name stays."""
    if "$" in node and isinstance(node.get("class"), str):
        node["class"] = _OWN_MODULE.sub("crewledger:", node["class"])
    elif {"classes", "attributes", "lost", "traceback"} <= node.keys():
        node["classes"] = [_OWN_MODULE.sub("crewledger:", name) for name in node["classes"]]
    return node
