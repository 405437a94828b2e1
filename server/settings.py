"""The server's settings. Each is a flag and an AIP_CREWAI_ variable, read once."""

from __future__ import annotations

import ipaddress
import json
import math
import os
import secrets
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

PREFIX = "AIP_CREWAI_"
DEFAULT_STATE_DIR = Path(".crewledger")
MAX_RETENTION_DAYS = 36_500
MAX_TOKEN_BYTES = 16_384


class BadSetting(click.ClickException):
    exit_code = 2

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{PREFIX}{name} (--{name.lower().replace('_', '-')}) {' '.join(problem.splitlines())}")


@dataclass(frozen=True)
class Settings:
    registry: str
    host: str
    port: int
    state_dir: Path
    #: None only when the operator allows requests without one.
    token: bytes | None = field(repr=False)
    allowed_operations: tuple[str, ...]
    training_dir: Path | None
    max_concurrency: int
    workers: int
    auto_resume: bool
    drain_seconds: float
    retention_days: float
    log_format: str
    #: The models that the `test` operation may name; empty allows any.
    allowed_eval_llms: tuple[str, ...] = ()
    state_file: Path | None = None
    token_file: Path | None = None
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None
    #: Whether the state directory is a temporary one, which ends with the server.
    ephemeral: bool = False
    database_url: str | None = field(default=None, repr=False)
    temporal_address: str | None = None
    max_queued_jobs: int = 10_000
    max_held_jobs: int = 100
    max_worker_growth_mb: int = 512
    max_printed_mb: int = 10


class _Setting(click.Option):
    def get_error_hint(self, ctx: click.Context | None) -> str:
        return f"{self.envvar} ({self.opts[0]})"


class _Amount(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(amount := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return amount


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """No shell expands the `~` of a variable in a service file, or of `--flag=~/folder`."""
        return super().convert(os.path.expanduser(value), param, ctx)


def setting(name: str, description: str, **options: Any) -> Callable[[Command], Command]:
    flag = name.lower().replace("_", "-")
    declaration = f"--{flag}/--no-{flag}" if isinstance(options.get("default"), bool) else f"--{flag}"
    return click.option(
        declaration,
        cls=_Setting,
        envvar=PREFIX + name,
        help=description,
        show_envvar=True,
        show_default=True,
        **options,
    )


def _limit(name: str, description: str, *, least: int = 1) -> Callable[[Command], Command]:
    return setting(name, description, default=getattr(Settings, name.lower()), type=click.IntRange(least, 2**31 - 1))


_PATH = _Path(path_type=Path)
_LOG_FORMATS = click.Choice(["auto", "json", "text"], case_sensitive=False)
retention_option = setting(
    "RETENTION_DAYS",
    "How long a finished job keeps its content; 0 is for ever.",
    default=30.0,
    type=_Amount(0, MAX_RETENTION_DAYS),
)
registry_option = setting("REGISTRY", "The crews and Flows to run, as module:attribute.")
state_dir_option = setting(
    "STATE_DIR", f"Where the two databases are kept.  [default: {DEFAULT_STATE_DIR}]", type=_PATH
)
state_file_option = setting(
    "STATE_FILE", "The reference sidecar's journal. Its folder is the state directory.", type=_PATH
)
database_url_option = setting("DATABASE_URL", "A postgresql:// URL, to keep both stores there.", metavar="URL")


def server_options(*, host: str) -> Callable[[Command], Command]:
    options = [
        registry_option,
        setting("HOST", "The address to listen on.", default=host),
        setting("PORT", "The port to listen on; 0 takes any free one.", default=8090, type=click.IntRange(0, 65_535)),
        state_dir_option,
        state_file_option,
        database_url_option,
        setting("TEMPORAL_ADDRESS", "Temporal's host:port, to share the work with other nodes."),
        setting("BEARER_TOKEN", "The token that requests must carry."),
        setting("BEARER_TOKEN_FILE", "An owner-only file that holds the token.", type=_PATH),
        setting("TLS_CERT_FILE", "Serve HTTPS with this PEM certificate chain.", type=_PATH),
        setting("TLS_KEY_FILE", "Its private key, unless the certificate's file holds that too.", type=_PATH),
        setting("ALLOW_UNAUTHENTICATED", "Serve without a token, on loopback only.", default=False),
        setting("ALLOW_EPHEMERAL", "Without a state directory, keep state until exit; loopback only.", default=False),
        setting("ALLOWED_OPERATIONS", "The operations that may be started, with commas between.", default="run"),
        setting("ALLOWED_EVAL_LLMS", "The models that test may name, with commas between. Unset allows any."),
        setting("TRAINING_DIR", "Where training artifacts are kept.", type=_PATH),
        setting(
            "MAX_CONCURRENCY", "Jobs that execute at once; the rest queue.", default=4, type=click.IntRange(1, 1024)
        ),
        setting("WORKERS", "Worker processes; further jobs share them.", default=8, type=click.IntRange(1, 1024)),
        _limit("MAX_QUEUED_JOBS", "Jobs that one crew may have queued; further starts get 429."),
        _limit("MAX_HELD_JOBS", "Jobs that may wait for a person in memory; the oldest leave first.", least=0),
        _limit("MAX_WORKER_GROWTH_MB", "A worker whose memory has grown by more is replaced."),
        _limit("MAX_PRINTED_MB", "What one attempt at a job may print or log; the rest is dropped."),
        setting("AUTO_RESUME", "Resume a crashed job when that is provably safe.", default=True),
        retention_option,
        setting("LOG_FORMAT", "With auto, text on a terminal and JSON elsewhere.", default="auto", type=_LOG_FORMATS),
        setting("DRAIN_SECONDS", "How long SIGTERM waits for safe points.", default=8.0, type=_Amount(0, 3600)),
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def state_directory(state_dir: Path | None, state_file: Path | None) -> Path | None:
    if state_file and state_file.is_dir():
        raise BadSetting("STATE_FILE", f"is a folder; name a file in it, or set {PREFIX}STATE_DIR instead")
    if state_dir and state_file and state_dir.resolve() != state_file.parent.resolve():
        raise BadSetting("STATE_DIR", f"is not the folder of {PREFIX}STATE_FILE; set one of them")
    return state_dir or (state_file.parent if state_file else None)


def read_settings(options: dict[str, Any], *, fallback_dir: Path | None, scratch: Callable[[], Path]) -> Settings:
    """Check the options against each other. With a `fallback_dir`, the state directory and the token are optional."""
    if not options["registry"]:
        raise BadSetting("REGISTRY", "is required: name your crews as module:attribute, or start in a CrewAI project")
    for name in ("ALLOW_UNAUTHENTICATED", "ALLOW_EPHEMERAL"):
        if options[name.lower()] and not is_loopback(options["host"]):
            raise BadSetting(name, f"needs a loopback {PREFIX}HOST, not {options['host']!r}")
    database_url, temporal_address = options["database_url"], options["temporal_address"]
    if temporal_address and not database_url:
        raise BadSetting("TEMPORAL_ADDRESS", f"needs {PREFIX}DATABASE_URL, since nodes cannot share SQLite files")
    operations = _operations(options["allowed_operations"])
    if "train" in operations and not options["training_dir"]:
        raise BadSetting("TRAINING_DIR", "is required when the train operation is allowed")
    token_file = options["bearer_token_file"]
    if options["bearer_token"] is not None and token_file:
        raise BadSetting("BEARER_TOKEN", f"and {PREFIX}BEARER_TOKEN_FILE are both set; keep one")
    needs_token = options["bearer_token"] is None and not token_file and not options["allow_unauthenticated"]
    if needs_token and not fallback_dir:
        raise BadSetting("BEARER_TOKEN", f"or {PREFIX}BEARER_TOKEN_FILE is required")

    state_dir = state_directory(options["state_dir"], options["state_file"])
    ephemeral = state_dir is None and options["allow_ephemeral"] and not database_url
    # With a database, the folder holds only locks.
    temporary = ephemeral or (database_url and not fallback_dir)
    if not (state_dir := state_dir or (scratch() if temporary else fallback_dir)):
        raise BadSetting("STATE_FILE", "is required; its folder is where state is kept")
    state_dir = _folder("STATE_FILE" if options["state_file"] else "STATE_DIR", state_dir, "state directory")
    if needs_token:
        token_file = _own_token_file(state_dir / "token")
    training_dir = options["training_dir"] and _folder("TRAINING_DIR", options["training_dir"], "training directory")
    if training_dir and training_dir.resolve() in (state_dir.resolve(), Path.cwd()):
        raise BadSetting("TRAINING_DIR", "must be a folder of its own, since callers name the files written there")
    return Settings(
        **{name: options[name] for name in ("registry", "host", "port", "workers")},
        **{name: value for name, value in options.items() if name.startswith("max_")},
        **{
            name: options[name]
            for name in ("auto_resume", "drain_seconds", "retention_days", "log_format", "state_file")
        },
        state_dir=state_dir,
        token=read_token(options["bearer_token"], token_file),
        token_file=token_file,
        tls_cert_file=options["tls_cert_file"],
        tls_key_file=options["tls_key_file"],
        allowed_operations=operations,
        allowed_eval_llms=_eval_llms(options["allowed_eval_llms"]),
        training_dir=training_dir,
        ephemeral=ephemeral,
        database_url=database_url,
        temporal_address=temporal_address,
    )


def _folder(name: str, path: Path, purpose: str) -> Path:
    from crewledger.flows.store.directory import private_directory
    from crewledger.receipts import StoreError

    try:
        return private_directory(path.absolute(), purpose)
    except StoreError as error:
        raise BadSetting(name, f"is unusable: {error}") from None


def _operations(listed: str) -> tuple[str, ...]:
    from crewledger.flows.operations.inputs import INPUTS

    names = _names(listed)
    if not names or not set(names) <= set(INPUTS):
        raise BadSetting("ALLOWED_OPERATIONS", f"is {listed!r}; it takes one or more of {', '.join(INPUTS)}")
    return names


def _eval_llms(listed: str | None) -> tuple[str, ...]:
    if listed and not _names(listed):
        raise BadSetting("ALLOWED_EVAL_LLMS", "names no model; unset it to allow any")
    return _names(listed or "")


def _names(listed: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in listed.split(",") if name.strip()))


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


def _own_token_file(path: Path) -> Path:
    from crewledger.receipts.db.files import open_private

    try:
        # An empty file is one whose writing was cut short.
        if not (path.exists() and path.stat().st_size):
            with open_private(path) as file:
                file.write(secrets.token_hex(32).encode() + b"\n")
    except OSError as error:
        raise BadSetting("STATE_DIR", f"is unusable: cannot write {path}: {error.strerror}") from None
    return path


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
