"""Every setting, once. A field's description is its help text and its row in docs/reference/server.md."""

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import click
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

PREFIX = "AIP_CREWAI_"
DEFAULT_STATE_DIR = Path(".crewledger")
MAX_RETENTION_DAYS = 36_500


class BadSetting(click.ClickException):
    exit_code = 2

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{PREFIX}{name} (--{name.lower().replace('_', '-')}) {' '.join(problem.splitlines())}")
        self.name = name.lower()


def _split_names(listed: str | tuple[str, ...]) -> tuple[str, ...]:
    listed = listed if isinstance(listed, str) else ",".join(listed)
    names = tuple(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    if listed and not names:
        raise ValueError("it lists no name")
    return names


def _known_operations(names: tuple[str, ...]) -> tuple[str, ...]:
    from crewledger.flows.model.operation_inputs import INPUTS

    if not names or not set(names) <= set(INPUTS):
        raise ValueError(f"it takes one or more of {', '.join(INPUTS)}")
    return names


def _webhook_url(url: str) -> str:
    from crewledger.flows.model.addresses import Address

    return Address.parse(url.strip(), "it").url


def _webhook_hosts(entries: tuple[str, ...]) -> tuple[str, ...]:
    from crewledger.flows.model.addresses import listed_host

    return tuple(map(listed_host, entries))


def _webhook_secrets(secrets: tuple[str, ...]) -> tuple[str, ...]:
    """The signing library skips what is not base64, so a password in place of a key would make a short one."""
    with suppress(ValueError):
        keys = [secret.removeprefix("whsec_").rstrip("=") for secret in secrets]
        if all(len(base64.b64decode(key + "=" * (-len(key) % 4), validate=True)) >= 16 for key in keys):
            return secrets
    raise ValueError("it must be 16 or more random bytes in base64, such as whsec_$(openssl rand -base64 32)")


# No shell expands the `~` of a variable in a service file, or of `--flag=~/folder`.
_Path = Annotated[Path, BeforeValidator(os.path.expanduser)]
_Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
_Limit = Annotated[int, Field(ge=1, lt=2**31)]


def _setting(default: Any, description: str, **rules: Any) -> Any:
    return Field(default, description=description, **rules)


class GivenSettings(BaseSettings):
    """What the flags and the variables say, with each value checked by itself."""

    model_config = SettingsConfigDict(
        alias_generator=lambda name: PREFIX + name.upper(),
        case_sensitive=True,
        env_ignore_empty=True,
        enable_decoding=False,
        allow_inf_nan=False,
        validate_default=False,
        defer_build=True,
        frozen=True,
    )

    registry: str | None = _setting(None, "The crews and Flows, as `module:attribute`. Unset, the project's own")
    host: str = _setting("127.0.0.1", "The address to listen on")
    port: int = _setting(8090, "The port to listen on; 0 takes any free one", ge=0, le=65_535)
    state_dir: _Path | None = _setting(None, f"The folder of the two databases. Unset, `{DEFAULT_STATE_DIR}`")
    state_file: _Path | None = _setting(None, "The reference sidecar's journal. Its folder is the state directory")
    database_url: str | None = _setting(None, "A `postgresql://` URL, to keep both stores there", repr=False)
    temporal_address: str | None = _setting(
        None, "Temporal's `host:port`, to share work in a [cluster](../guides/cluster.md)"
    )
    bearer_token: str | None = _setting(None, "The token that requests must carry", repr=False)
    bearer_token_file: _Path | None = _setting(None, "The token, in a regular file that only its owner can read")
    tls_cert_file: _Path | None = _setting(None, "Serve HTTPS with this PEM certificate chain")
    tls_key_file: _Path | None = _setting(None, "Its private key, unless the certificate's file holds that too")
    allow_unauthenticated: bool = _setting(False, "Serve without a token; loopback only")
    allow_ephemeral: bool = _setting(False, "With no state directory, keep state until exit; loopback only")
    allowed_operations: Annotated[_Names, AfterValidator(_known_operations)] = _setting(
        ("run",), "The operations that may be started, with commas between"
    )
    allowed_eval_llms: _Names = _setting((), "The models that `test` may name, with commas between. Unset, any")
    training_dir: _Path | None = _setting(None, "Where training artifacts go; required with `train`")
    max_concurrency: int = _setting(4, "Jobs that execute at once, up to 1,024. The rest queue", ge=1, le=1024)
    workers: int = _setting(8, "Worker processes, up to 1,024. Further jobs share them", ge=1, le=1024)
    max_queued_jobs: _Limit = _setting(10_000, "Queued jobs of one crew, caller and key. Further ones get 429")
    max_held_jobs: int = _setting(
        100, "Jobs that [wait in a worker](../guides/waiting.md). The oldest leave first", ge=0
    )
    max_worker_growth_mb: _Limit = _setting(512, "A worker whose memory has grown by more is replaced")
    max_printed_mb: _Limit = _setting(10, "What one attempt may print or log, with the programs that it starts")
    auto_resume: bool = _setting(True, "Resume a crashed job when that is [provably safe](../start/guarantees.md)")
    drain_seconds: float = _setting(8, "How long SIGTERM waits for safe points", ge=0, le=3600)
    retention_days: float = _setting(
        30,
        "How long a finished job [keeps its content](../guides/operating.md#retention); 0 is for ever",
        ge=0,
        le=MAX_RETENTION_DAYS,
    )
    webhook_url: Annotated[str, AfterValidator(_webhook_url)] | None = _setting(
        None, "Where every job's [webhooks](../guides/webhooks.md) go", repr=False
    )
    webhook_secret: Annotated[_Names, AfterValidator(_webhook_secrets)] = _setting(
        (), "The key that signs webhooks: `whsec_` and base64. Several, with commas between, all sign", repr=False
    )
    webhook_allowed_hosts: Annotated[_Names, AfterValidator(_webhook_hosts)] = _setting(
        (), "Each `host` or `host:port` that a request may name for its webhooks, with commas between"
    )
    log_format: Annotated[Literal["auto", "json", "text"], BeforeValidator(str.lower)] = _setting(
        "auto", "`json` or `text`; `auto` is text on a terminal and JSON elsewhere"
    )


class Settings(GivenSettings):
    """What a server runs with. `startup.prepare` has checked these against each other, and made the folders."""

    registry: str
    state_dir: Path
    #: None only when the operator allows requests without one.
    token: bytes | None = Field(repr=False)
    #: Whether the state directory is a temporary one, which ends with the server.
    ephemeral: bool
