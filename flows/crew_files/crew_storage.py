"""Where a registry entry keeps its memory and knowledge. CrewAI has one place for all crews, and resets it whole."""

from __future__ import annotations

import hashlib
from pathlib import Path

from crewai_core.paths import db_storage_path

from crewledger.flows.engine.calls.recorded import slug


def folder_of(crew_id: str) -> Path:
    folder = Path(db_storage_path(), "crews", f"{slug(crew_id)}-{hashlib.sha256(crew_id.encode()).hexdigest()[:12]}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
