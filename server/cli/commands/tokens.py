"""`crewledger token`. Tokens are made only where the state is, so that no token can make another."""

from __future__ import annotations

import click

from crewledger.flows.model.principal import ROLES
from crewledger.server.cli.display import local_time, print_json, print_table, say
from crewledger.server.cli.options import json_option, store_options
from crewledger.server.cli.store import Store


@click.group()
def token() -> None:
    """Create, list and revoke named tokens. A running server follows at once."""


@token.command()
@click.argument("name")
@click.option("--role", "--roles", "roles", multiple=True, required=True, help=f"{', '.join(ROLES)}. May be repeated.")
@click.option("--crew", "--crew-id", "crews", multiple=True, help="Limit the token to this crew. May be repeated.")
@store_options
def create(store: Store, name: str, roles: tuple[str, ...], crews: tuple[str, ...]) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    listed = [role.strip().lower() for given in roles for role in given.split(",")]
    # With PostgreSQL, `create` would make a local state directory and bind it to that database.
    jobs = store.open(create=not store.database_url)
    click.echo(jobs.tokens.create(name, listed, [crew.strip() for crew in crews]))


@token.command("list")
@store_options
@json_option
def list_tokens(store: Store, as_json: bool) -> None:
    """List the tokens' names, roles and crews."""
    tokens = [found.model_dump(mode="json") for found in store.open().tokens.all()] if store.exists() else []
    if as_json:
        print_json({"tokens": tokens})
        return
    rows = (
        (row["name"], ", ".join(row["roles"]), ", ".join(row["crews"] or ["all"]), local_time(row["created_at"]))
        for row in tokens
    )
    print_table(("NAME", "ROLES", "CREWS", "CREATED"), rows, empty="No tokens.")


@token.command()
@click.argument("name")
@store_options
def revoke(store: Store, name: str) -> None:
    """Refuse a token from its next request on. Its name can be given to a new one."""
    store.open().tokens.revoke(name.strip())
    say(f"Revoked {name.strip()}.")
