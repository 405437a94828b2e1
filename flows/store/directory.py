"""The state directory: the job store and the ledger, which are only opened as the pair that they were made as."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from crewledger.receipts import IncompatibleStore, Ledger, StoreError
from crewledger.receipts.db.database import Database, set_meta_once
from crewledger.receipts.db.files import open_private, sync_to_disk
from crewledger.receipts.db.migrator import load_schema
from crewledger.receipts.db.sqlite import SQLiteDatabase
from crewledger.receipts.ledger import LEDGER_FILE as LEDGER_FILE
from crewledger.receipts.ledger import MEMBER_FILE as MEMBER_FILE

DEFAULT_NAME = ".crewledger"
STATE_FILE = "flow-state.sqlite3"
SCHEMA = load_schema("flow state", "crewledger.flows.store.migrations")


def private_directory(path: Path, purpose: str) -> Path:
    """Make the folder for its owner alone, or check that nobody else can put files in it."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        mode = path.lstat().st_mode
    except OSError as error:
        raise StoreError(f"cannot make the {purpose} {path}: {error.strerror}") from error
    if stat.S_ISLNK(mode):
        raise StoreError(f"the {purpose} {path} is a symbolic link; name the folder itself")
    if mode & (stat.S_IWGRP | stat.S_IWOTH) and sys.platform != "win32":
        raise StoreError(f"the {purpose} {path} is writable by others; run chmod 700 on it")
    return path


def record_membership(path: Path, store_id: str) -> None:
    if not (path / MEMBER_FILE).exists():
        draft = path / f"{MEMBER_FILE}.{os.getpid()}"
        with open_private(draft) as file:
            file.write(f"{store_id}\n".encode())
        sync_to_disk(draft)
        draft.replace(path / MEMBER_FILE)
        sync_to_disk(path)


def open_directory(path: Path) -> tuple[Database, Ledger]:
    private_directory(path, "state directory")
    if path.name == DEFAULT_NAME and not (path / ".gitignore").exists():
        # It lies in the user's project, and holds prompts and a token.
        with suppress(OSError), open_private(path / ".gitignore") as ignored:
            ignored.write(b"*\n")
    if (path / MEMBER_FILE).exists():
        raise IncompatibleStore(
            f"the jobs and receipts of {path} are in PostgreSQL, and without them every effect could happen again; "
            "set AIP_CREWAI_DATABASE_URL"
        )
    # A restored backup has whatever mode it was copied with.
    for file in (*path.glob(f"{STATE_FILE}*"), *path.glob(f"{LEDGER_FILE}*")):
        with suppress(OSError):
            if file.is_file() and file.stat().st_mode & 0o077:
                file.chmod(0o600)
    return open_pair(SQLiteDatabase(path / STATE_FILE), SQLiteDatabase(path / LEDGER_FILE))


def open_pair(state: Database, receipts: Database) -> tuple[Database, Ledger]:
    """Open both, creating or migrating them as needed. A pair that is refused is left as it was."""
    # The ledger is made first and marked last, so a crash while making the pair does not look like a loss.
    # Reading in the opposite order keeps that true while another process is making it.
    paired = "paired" in receipts.meta()
    state_meta, ledger_meta = state.meta(), receipts.meta()
    if state_meta and not ledger_meta:
        raise IncompatibleStore(
            f"{receipts.name} is missing or empty, and without it every effect could happen again; restore it"
        )
    if paired and not state_meta:
        raise IncompatibleStore(f"{state.name} is missing or empty, though its ledger is here; restore it")
    if SCHEMA.version_of(state, state_meta) and state_meta.get("store_id") != ledger_meta.get("store_id"):
        raise IncompatibleStore(f"{state.name} and {receipts.name} belong to different stores; restore a matching pair")
    ledger = Ledger(receipts)
    SCHEMA.open(state, ledger.store_id)
    if not paired:
        set_meta_once(receipts, "paired", "yes")
    return state, ledger
