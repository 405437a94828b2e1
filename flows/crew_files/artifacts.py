"""Training artifacts: each agent role's guidance, in one file of the training directory."""

from __future__ import annotations

import hashlib
import io
import json
import os
import pickle
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NoReturn

from crewledger.flows.model.errors import InvalidRequest
from crewledger.receipts.db.files import open_private, sync_to_disk

#: The folder of earlier versions. It cannot clash with an artifact, whose name never starts with a dot.
VERSIONS = ".versions"

Guidance = dict[str, dict[str, Any]]


def publish(path: Path, guidance: Guidance) -> dict[str, Any]:
    """Replace the artifact atomically, after saving the old one among its versions."""
    from crewai_core.lock_store import lock

    # A .pkl file must be a pickle, which CrewAI itself can read.
    content = pickle.dumps(guidance) if path.suffix == ".pkl" else json.dumps(guidance, indent=2).encode() + b"\n"
    scratch = path.with_name(f".{path.name}.partial")
    with lock(f"artifact:{path.parent.resolve() / path.name}"):
        if path.is_file() and not path.is_symlink():
            versions = path.parent / VERSIONS / path.name
            for folder in (versions.parent, versions):
                folder.mkdir(mode=0o700, exist_ok=True)
                _sync_folder(folder.parent)
            earlier, written = path.read_bytes(), datetime.fromtimestamp(path.stat().st_mtime, timezone.utc)
            _replace(versions / f"{written:%Y%m%dT%H%M%S.%fZ}-{_sha256(earlier)[:12]}{path.suffix}", earlier, scratch)
        _replace(path, content, scratch)
    return _described(content)


def described_if_holding(path: Path, guidance: Guidance) -> dict[str, Any] | None:
    """If the file already holds this guidance, return what `publish` would have. For recovery after a crash."""
    with suppress(InvalidRequest, FileNotFoundError):
        if read(path) == guidance:
            return _described(path.read_bytes())
    return None


def read(path: Path) -> Guidance:
    """An artifact that has not been trained yet gives no guidance."""
    try:
        content = path.read_bytes()
        return dict(_PlainData(io.BytesIO(content)).load() if path.suffix == ".pkl" else json.loads(content))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise InvalidRequest(f"the artifact {path.name!r} cannot be read ({type(error).__name__})") from error


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("an artifact holds only text, numbers, lists and dicts")


def _replace(path: Path, content: bytes, scratch: Path) -> None:
    scratch.unlink(missing_ok=True)
    try:
        with open_private(scratch) as file:
            file.write(content)
        sync_to_disk(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        sync_to_disk(folder)


def _described(content: bytes) -> dict[str, Any]:
    return {"sha256": _sha256(content), "size": len(content)}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
