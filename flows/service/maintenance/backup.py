"""A copy of a live state directory, which is itself a state directory."""

from __future__ import annotations

import io
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from crewledger.flows.model.errors import Conflict
from crewledger.flows.service.maintenance.restore import Unfinished
from crewledger.flows.store import index
from crewledger.flows.store.directory import LEDGER_FILE, STATE_FILE, open_directory
from crewledger.flows.store.stores import Stores
from crewledger.receipts import StoreError
from crewledger.receipts.db.files import open_private, sync_to_disk

_FILES = (STATE_FILE, LEDGER_FILE)
_SUMMARY = "backup.json"
#: The prefix of the folder of a backup that is not yet complete.
PARTIAL = ".partial-"


class Backup(BaseModel):
    taken_at: datetime
    jobs: int
    #: Jobs that had not ended. In the copy they wait for review.
    unfinished: list[str]


def back_up(stores: Stores, destination: Path) -> Backup:
    with filling(destination) as scratch:
        return _copy(stores, scratch)


def write_archive(stores: Stores, folder: Path) -> IO[bytes]:
    """A backup as a tar archive, in a nameless file of `folder` that goes when it is closed."""
    with _named_errors(folder), _scratch(folder) as scratch, ExitStack() as on_error:
        (scratch / _SUMMARY).write_text(_copy(stores, scratch).model_dump_json())
        file = on_error.enter_context(tempfile.TemporaryFile(dir=folder))
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name in (*_FILES, _SUMMARY):
                archive.add(scratch / name, name)
        file.seek(0)
        on_error.pop_all()
        return file


def read_archive(file: IO[bytes], scratch: Path) -> Backup:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for name in (*_FILES, _SUMMARY):
            with open_private(scratch / name) as copy:
                shutil.copyfileobj(archive.extractfile(name) or io.BytesIO(), copy)
    return Backup.model_validate_json((scratch / _SUMMARY).read_bytes())


@contextmanager
def filling(destination: Path) -> Iterator[Path]:
    """Gives a folder to put a backup in, and moves that to a new or empty `destination` once it is whole."""
    with _named_errors(destination):
        destination.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(destination.iterdir()):
            raise Conflict(f"{destination} is not empty; back up into a new folder")
        destination.chmod(0o700)
        with _scratch(destination) as scratch:
            yield scratch
            for name in _FILES:
                sync_to_disk(scratch / name)
                (scratch / name).rename(destination / name)
        for folder in (destination, destination.parent):
            sync_to_disk(folder)


def _copy(stores: Stores, folder: Path) -> Backup:
    taken_at = datetime.now(timezone.utc)
    # A receipt is written before the progress that rests on it. Copied last, the ledger has every one.
    stores.database.copy_to(folder / STATE_FILE)
    stores.ledger.database.copy_to(folder / LEDGER_FILE)
    with closing(Stores(*open_directory(folder))) as copy:
        unfinished = Unfinished.of(copy)
        unfinished.stop_for_review(copy, f"a backup of {taken_at:%Y-%m-%d %H:%M:%S} UTC")
        # The ledger is the newer copy, and its fences could refuse every later attempt. No attempt is alive in a copy.
        copy.ledger.clear_fences()
        return Backup(
            taken_at=taken_at, jobs=index.count(copy.database), unfinished=[job.action_id for job in unfinished.jobs]
        )


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as name:
        yield Path(name)


@contextmanager
def _named_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot back up into {folder}: {error.strerror}") from error
