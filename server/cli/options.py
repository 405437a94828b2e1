"""The options that commands share. Each decorator hands its command one argument in place of several flags."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from crewledger.server.cli.store import Store
from crewledger.server.settings import DEFAULT_STATE_DIR, PREFIX
from crewledger.server.settings.bearer_token import read_token
from crewledger.server.settings.flags import Command, setting_option
from crewledger.server.settings.startup import is_loopback, state_directory

if TYPE_CHECKING:
    from crewledger.server.cli.remote_client import RemoteClient

Callback = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")


class Word(click.Choice[str]):
    """A choice in which a dash may stand for an underscore."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(str(value).replace("-", "_"), param, ctx)


def store_options(command: Callback) -> Callback:
    """Gives the command `store`, for work that needs the databases themselves."""

    @setting_option("state_dir")
    @setting_option("state_file")
    @setting_option("database_url")
    @functools.wraps(command)
    def with_store(*, state_dir: Path | None, state_file: Path | None, database_url: str | None, **others: Any) -> Any:
        directory = state_directory(state_dir, state_file) or DEFAULT_STATE_DIR
        return command(store=Store(directory.absolute(), database_url), **others)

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
    @functools.wraps(command)
    def with_remote(*, url: str | None, token: str | None, token_file: Path | None, **others: Any) -> Any:
        typed = click.get_current_context().get_parameter_source
        given = {name for name in ("token", "token_file") if typed(name) is ParameterSource.COMMANDLINE}
        if url is None and given:
            raise click.UsageError("a token counts only with --url; without it you act as the state directory's owner")
        file = None if "token" in given else token_file
        if url is None:
            return command(remote=None, **others)
        flags = click.get_current_context().params
        directory = state_directory(flags["state_dir"], flags["state_file"]) or DEFAULT_STATE_DIR
        return command(remote=remote_client(url, token, file, directory), **others)

    return with_remote


def remote_client(address: str, token: str | None, token_file: Path | None, state_dir: Path) -> RemoteClient:
    from crewledger.server.cli.remote_client import RemoteClient, checked_url

    url, own = checked_url(address), state_dir / "token"
    if token is None and not token_file and is_loopback(url.host) and own.exists():
        token_file = own
    return RemoteClient(url, read_token(token, token_file))


def client_options(command: Callback) -> Callback:
    """Gives the command `client`, for work that a server could do as well."""

    @store_options
    @server_address_options
    @functools.wraps(command)
    def with_client(*, store: Store, remote: RemoteClient | None, **others: Any) -> Any:
        if remote:
            return command(client=remote, **others)
        from crewledger.server.cli.client import LocalClient

        return command(client=LocalClient(store), **others)

    return with_client


def page_options(*, most: int) -> Callable[[Command], Command]:
    limit = click.option(
        "--limit", "-n", type=click.IntRange(1, most), default=50, show_default=True, help="The most to show."
    )
    cursor = click.option("--cursor", help="Where the previous page ended.")
    return lambda command: limit(cursor(command))
