"""The demo's outside world: a file in the state directory, with one line for each thing that really happened."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from crewledger.flows.store.directory import DEFAULT_NAME
from crewledger.receipts.db.files import open_private

FILE_NAME = "demo-effects.jsonl"


def _path() -> Path:
    return Path(os.environ.get("AIP_CREWAI_STATE_DIR", DEFAULT_NAME)) / FILE_NAME


def happen(**fact: Any) -> None:
    _path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open_private(_path()) as file:
        file.write(json.dumps(fact).encode() + b"\n")


def happened() -> list[dict[str, Any]]:
    return [json.loads(line) for line in _path().read_text().splitlines()] if _path().exists() else []
