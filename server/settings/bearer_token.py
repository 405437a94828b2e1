"""The server's own bearer token: read from a setting or a file, or made on first use."""

from __future__ import annotations

import json
import secrets
import stat
from pathlib import Path

from crewledger.server.settings.fields import BadSetting

MAX_TOKEN_BYTES = 16_384


def read_token(value: str | None, file: Path | None) -> bytes | None:
    name = "BEARER_TOKEN_FILE" if file else "BEARER_TOKEN"
    if file:
        try:
            mode = file.lstat().st_mode
            if not stat.S_ISREG(mode) or mode & 0o077:
                raise BadSetting(name, f"must be a regular file, not a link, that only its owner can read: {file}")
            with file.open("rb") as stream:
                raw = stream.read(8 * MAX_TOKEN_BYTES)
            value = raw.decode(json.detect_encoding(raw))
        except (OSError, UnicodeError) as error:
            raise BadSetting(name, f"cannot be read as text: {type(error).__name__} on {file}") from None
    if value is None:
        return None
    token = value.strip().encode(errors="surrogateescape")
    if not 0 < len(token) <= MAX_TOKEN_BYTES or any(byte <= 0x20 or byte == 0x7F for byte in token):
        raise BadSetting(name, f"must hold 1 to {MAX_TOKEN_BYTES} bytes, without spaces or control characters")
    return token


def make_token_file(path: Path) -> Path:
    from crewledger.receipts.db.files import open_private

    try:
        # An empty file is one whose writing was cut short.
        if not (path.exists() and path.stat().st_size):
            with open_private(path) as file:
                file.write(secrets.token_hex(32).encode() + b"\n")
    except OSError as error:
        raise BadSetting("STATE_DIR", f"is unusable: cannot write {path}: {error.strerror}") from None
    return path
