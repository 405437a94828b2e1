"""Checks the settings against each other, and makes the folders and the token that they call for."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from crewledger.flows.model.loopback import is_loopback
from crewledger.server.settings.bearer_token import make_token_file, read_token
from crewledger.server.settings.fields import PREFIX, BadSetting, GivenSettings, Settings


def prepare(given: GivenSettings, *, fallback_dir: Path | None, scratch: Callable[[], Path]) -> Settings:
    """With a `fallback_dir`, the state directory and the token are optional. `scratch` makes a temporary folder."""
    _refuse_conflicts(given)
    token_file = given.bearer_token_file
    needs_token = given.bearer_token is None and not token_file and not given.allow_unauthenticated
    if needs_token and not fallback_dir:
        raise BadSetting("BEARER_TOKEN", f"or {PREFIX}BEARER_TOKEN_FILE is required")

    state_dir = state_directory(given.state_dir, given.state_file)
    ephemeral = state_dir is None and given.allow_ephemeral and not given.database_url
    # With a database, the folder holds only locks.
    temporary = ephemeral or (given.database_url and not fallback_dir)
    if not (state_dir := state_dir or (scratch() if temporary else fallback_dir)):
        raise BadSetting("STATE_FILE", "is required; its folder is where state is kept")
    state_dir = _folder("STATE_FILE" if given.state_file else "STATE_DIR", state_dir, "state directory")
    if needs_token:
        token_file = make_token_file(state_dir / "token")
    training_dir = given.training_dir and _folder("TRAINING_DIR", given.training_dir, "training directory")
    if training_dir and training_dir.resolve() in (state_dir.resolve(), Path.cwd()):
        raise BadSetting("TRAINING_DIR", "must be a folder of its own, since callers name the files written there")
    values: dict[str, Any] = dict(given, state_dir=state_dir, training_dir=training_dir, bearer_token_file=token_file)
    return Settings.model_construct(**values, token=read_token(given.bearer_token, token_file), ephemeral=ephemeral)


def _refuse_conflicts(given: GivenSettings) -> None:
    for name in ("allow_unauthenticated", "allow_ephemeral"):
        if getattr(given, name) and not is_loopback(given.host):
            raise BadSetting(name.upper(), f"needs a loopback {PREFIX}HOST, not {given.host!r}")
    if given.temporal_address and not given.database_url:
        raise BadSetting("TEMPORAL_ADDRESS", f"needs {PREFIX}DATABASE_URL, since nodes cannot share SQLite files")
    if "train" in given.allowed_operations and not given.training_dir:
        raise BadSetting("TRAINING_DIR", "is required when the train operation is allowed")
    for name in ("webhook_url", "webhook_allowed_hosts"):
        if getattr(given, name) and not given.webhook_secret:
            raise BadSetting("WEBHOOK_SECRET", f"is required with {PREFIX}{name.upper()}, as no webhook goes unsigned")
    if given.bearer_token is not None and given.bearer_token_file:
        raise BadSetting("BEARER_TOKEN", f"and {PREFIX}BEARER_TOKEN_FILE are both set; keep one")


def state_directory(state_dir: Path | None, state_file: Path | None) -> Path | None:
    if state_file and state_file.is_dir():
        raise BadSetting("STATE_FILE", f"is a folder; name a file in it, or set {PREFIX}STATE_DIR instead")
    if state_dir and state_file and state_dir.resolve() != state_file.parent.resolve():
        raise BadSetting("STATE_DIR", f"is not the folder of {PREFIX}STATE_FILE; set one of them")
    return state_dir or (state_file.parent if state_file else None)


def _folder(name: str, path: Path, purpose: str) -> Path:
    from crewledger.flows.store.directory import private_directory
    from crewledger.receipts import StoreError

    try:
        return private_directory(path.absolute(), purpose)
    except StoreError as error:
        raise BadSetting(name, f"is unusable: {error}") from None
