"""The options that commands share. Each decorator hands its command one argument in place of several flags."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from crewledger.flows.model.loopback import is_loopback
from crewledger.server.cli.store import Store
from crewledger.server.settings import DEFAULT_STATE_DIR, PREFIX
from crewledger.server.settings.bearer_token import read_token
from crewledger.server.settings.flags import Command, setting_option
from crewledger.server.settings.startup import state_directory

if TYPE_CHECKING:
    from crewledger.flows import Client, Runtime

Callback = Callable[..., Any]

#: A person would rather hear at once that the server is down.
_RETRY_SECONDS = 1

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")
allow_http_option = click.option(
    "--allow-http",
    is_flag=True,
    envvar=f"{PREFIX}ALLOW_HTTP",
    show_envvar=True,
    help="Let --url be plain http:// to another machine, on a network that you trust.",
)


class Word(click.Choice[str]):
    """A choice in which a dash may stand for an underscore."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(str(value).replace("-", "_"), param, ctx)


def combined(*options: Callable[[Callback], Callback]) -> Callable[[Callback], Callback]:
    """Several decorators as one, in the order in which the help lists them."""
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def store_options(command: Callback) -> Callback:
    """Gives the command `store`, for work that needs the databases themselves."""

    @setting_option("state_dir")
    @setting_option("state_file")
    @setting_option("database_url")
    @functools.wraps(command)
    def with_store(*, state_dir: Path | None, state_file: Path | None, database_url: str | None, **others: Any) -> Any:
        return command(store=store_of_command(), **others)

    return with_store


def server_address_options(command: Callback) -> Callback:
    """Gives the command `remote`: a client for `--url`, or None. The state directory may hold a token."""

    @click.option("--url", help="Ask the server at this address, in place of the state directory.")
    @click.option("--token", "--bearer-token", envvar=f"{PREFIX}BEARER_TOKEN", show_envvar=True, help="For --url.")
    @click.option(
        "--token-file",
        "--bearer-token-file",
        envvar=f"{PREFIX}BEARER_TOKEN_FILE",
        show_envvar=True,
        type=click.Path(path_type=Path),
        help="An owner-only file that holds the token.",
    )
    @allow_http_option
    @functools.wraps(command)
    def with_remote(
        *, url: str | None, token: str | None, token_file: Path | None, allow_http: bool, **others: Any
    ) -> Any:
        typed = click.get_current_context().get_parameter_source
        given = {name for name in ("token", "token_file") if typed(name) is ParameterSource.COMMANDLINE}
        if url is None and given:
            raise click.UsageError("a token counts only with --url; without it you act as the state directory's owner")
        file = None if "token" in given else token_file
        if url is None:
            return command(remote=None, **others)
        flags = click.get_current_context().params
        directory = state_directory(flags["state_dir"], flags["state_file"]) or DEFAULT_STATE_DIR
        return command(remote=remote_client(url, token, file, directory, allow_http=allow_http), **others)

    return with_remote


def remote_client(url: str, token: str | None, token_file: Path | None, state_dir: Path, *, allow_http: bool) -> Client:
    from crewledger.flows import Client

    with suppress(ValueError):
        own = state_dir / "token"
        if token is None and not token_file and is_loopback(urlsplit(url.strip()).hostname or "") and own.exists():
            token_file = own
    client = Client(url, read_token(token, token_file), retry_seconds=_RETRY_SECONDS, allow_http=allow_http)
    return click.get_current_context().with_resource(client)


def local_client(store: Store, *, create: bool = False, wanted: str | None = None) -> Runtime:
    """It has no registry, so it runs no job."""
    from crewledger.flows import Runtime

    return Runtime({}, store.open(create=create, wanted=wanted))


def client_options(command: Callback, *, without_store: Literal["refuse", "none", "create"] = "refuse") -> Callback:
    """Gives the command `client`: a `Client` for `--url`, and otherwise a `Runtime` on the store."""

    @store_options
    @server_address_options
    @functools.wraps(command)
    def with_client(*, store: Store, remote: Client | None, **others: Any) -> Any:
        if remote or (without_store == "none" and not store.exists()):
            return command(client=remote, **others)
        wanted = others["chosen"].only if "chosen" in others else others.get("job_id")
        local = local_client(store, create=without_store == "create", wanted=wanted)
        return command(client=local, **others)

    return with_client


#: For a listing, which is empty where there is no store: `client` is then None.
listing_client_options = functools.partial(client_options, without_store="none")


def store_of_command() -> Store:
    """The store that the flags of the current command name."""
    flags = click.get_current_context().params
    directory = state_directory(flags["state_dir"], flags["state_file"]) or DEFAULT_STATE_DIR
    return Store(directory.absolute(), flags["database_url"])


def uses_server() -> bool:
    return click.get_current_context().params.get("url") is not None


def page_options(*, most: int) -> Callable[[Command], Command]:
    limit = click.option(
        "--limit", "-n", type=click.IntRange(1, most), default=50, show_default=True, help="The most to show."
    )
    cursor = click.option("--cursor", help="Where the previous page ended.")
    return lambda command: limit(cursor(command))
