"""Training artifacts and CrewAI's own stores are files. With PostgreSQL, every node must see the same ones.

The first folder that is used for a purpose gets an id, which the database keeps. Any other folder would give answers
from other files, so it is refused.
"""

from __future__ import annotations

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.model.errors import Refusal
from crewledger.receipts.db.database import Database, set_meta_once
from crewledger.receipts.db.files import sync_to_disk
from crewledger.receipts.db.sqlite import SQLiteDatabase

if TYPE_CHECKING:
    from crewledger.flows.engine.scopes.scope import Scope

ID_FILE = ".crewledger-folder-id"

TRAINING = "training directory (AIP_CREWAI_TRAINING_DIR)"
STORAGE = "CrewAI storage folder (CREWAI_STORAGE_DIR)"


class UnsharedFolder(Refusal):
    """This node's folder is not the one that the cluster uses."""


def require_shared(database: Database, purpose: str, folder: Path, *, claim: bool = True) -> None:
    """Refuse any folder but the cluster's. With `claim`, register this folder if the cluster has none yet."""
    if isinstance(database, SQLiteDatabase):
        return
    name = f"folder: {purpose}"
    if claim and name not in database.meta():
        set_meta_once(database, name, _id_of(folder))
    if (wanted := database.meta().get(name)) and wanted != _id_of(folder):
        raise UnsharedFolder(
            f"this node's {purpose} is not the one that the cluster has used; put that on storage which every node "
            f"mounts, or if it is lost, write {wanted} into {ID_FILE} in the one that replaces it"
        )


def stop_unless_shared(scope: Scope, purpose: str, folder: Path) -> None:
    """As `require_shared`, but stop the job in a way that CrewAI cannot swallow."""
    try:
        require_shared(scope.run.ledger.database, purpose, folder)
    except UnsharedFolder as refusal:
        scope.abort(needs_review(type(refusal).__name__, str(refusal)))


def _id_of(folder: Path) -> str:
    path = folder / ID_FILE
    if not path.exists():
        # Linked into place, so that two nodes which share the folder never read half an id.
        draft = folder / f"{ID_FILE}.{uuid.uuid4().hex}"
        draft.write_text(f"{uuid.uuid4().hex}\n")
        sync_to_disk(draft)
        with suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
        sync_to_disk(folder)
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw), errors="replace").strip()
