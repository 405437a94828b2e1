"""A node's lock folder and its identity. A copy of the folder holds no locks, so it must get another identity."""

from __future__ import annotations

import hashlib
import os
import shutil
import socket
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

import portalocker

from crewledger.receipts.db.files import open_private
from crewledger.receipts.db.owners import Owners
from crewledger.receipts.support.errors import StoreError

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class NodeIdentity:
    def __init__(self, folder: Path | None) -> None:
        """Without a `folder`, it is a temporary one that ends with this process."""
        self.pid = os.getpid()
        try:
            if folder is None:
                folder = Path(tempfile.mkdtemp(prefix="crewledger-node-"))
                weakref.finalize(self, _remove, folder, self.pid)
            folder.mkdir(mode=0o700, exist_ok=True)
            #: The folder, the host's name and the running kernel.
            self.identity = (_name_of(folder), *machine())
        except OSError as error:
            raise StoreError(f"cannot keep this node's locks in {error.filename}: {error.strerror}") from error
        self.locks = Owners(folder / "owners")
        with suppress(OSError):
            # A lock keeps systemd from cleaning up the folder, which would make its owners look dead.
            held = os.open(folder, os.O_RDONLY)
            weakref.finalize(self, os.close, held)
            with suppress(portalocker.LockException):
                portalocker.lock(held, portalocker.LOCK_SH | portalocker.LOCK_NB)  # type: ignore[arg-type]


def machine() -> tuple[str, str]:
    host = socket.gethostname()
    return host, _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else host


def _name_of(folder: Path) -> str:
    path = folder / "identity"
    with open_private(path) as file:
        portalocker.lock(file, portalocker.LOCK_EX)
        if not path.stat().st_size:
            file.write(uuid.uuid4().hex.encode())
    status = path.stat()
    return hashlib.sha256(f"{path.read_text()} {status.st_ino} {status.st_ctime_ns}".encode()).hexdigest()[:16]


def _remove(folder: Path, pid: int) -> None:
    if pid == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)
