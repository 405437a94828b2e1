"""`crewledger serve`, `crewledger worker` and `aip-crewai-sidecar`."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from crewledger.server.cli.registries import DEMO_REGISTRY, registry_to_serve
from crewledger.server.dispatch.workers.fork_server import start_fork_server
from crewledger.server.settings import DEFAULT_STATE_DIR, BadSetting, GivenSettings
from crewledger.server.settings.flags import server_options
from crewledger.server.settings.startup import prepare

#: A worker takes the same settings as the other nodes, and ignores those of HTTP.
_WITHOUT_HTTP: dict[str, Any] = {
    "host": "127.0.0.1",
    "port": 0,
    "bearer_token": None,
    "bearer_token_file": None,
    "allow_unauthenticated": True,
    "allow_ephemeral": False,
}


@click.command()
@click.option("--demo", is_flag=True, help="Serve the bundled demo, which needs no model key.")
@server_options()
def serve(demo: bool, given: GivenSettings) -> None:
    """Serve the HTTP API."""
    _serve(given, DEFAULT_STATE_DIR, demo=demo)


@click.command()
@click.version_option(package_name="crewledger")
@server_options(default_host="0.0.0.0")
def sidecar(given: GivenSettings) -> None:
    """Serve the AIP sidecar API. The registry, the state file and a token are required."""
    _serve(given, None)


@click.command()
@click.option("--demo", is_flag=True, help="Run the bundled demo's jobs.")
@server_options(**_WITHOUT_HTTP)
def worker(demo: bool, given: GivenSettings) -> None:
    """Run a cluster's jobs, without serving HTTP."""
    for name in ("DATABASE_URL", "TEMPORAL_ADDRESS"):
        if not getattr(given, name.lower()):
            raise BadSetting(name, "is required for a worker; on one machine, `crewledger serve` runs the jobs")
    _serve(given, None, demo=demo, http=False)


def _serve(given: GivenSettings, fallback_dir: Path | None, *, demo: bool = False, http: bool = True) -> None:
    with ExitStack() as cleanup:
        settings = prepare(
            given.model_copy(update={"registry": registry_to_serve(given.registry, demo=demo)}),
            fallback_dir=fallback_dir,
            scratch=lambda: Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="crewledger-"))),
        )
        start_fork_server()
        from crewledger.server.service import serve_until_stopped

        serve_until_stopped(
            settings, lambda url: _announce(url, settings.registry, settings.bearer_token_file), http=http
        )


def _announce(url: str, registry: str, token_file: Path | None) -> None:
    import shlex

    click.echo(f"crewledger is ready at {url}" if url else "crewledger is ready to run jobs")
    if url:
        click.echo(
            f"crewledger's console is at {url}/console" + (f", and its token in {token_file}" if token_file else "")
        )
    if url and registry == DEMO_REGISTRY:
        token = f"$(cat {shlex.quote(str(token_file))})" if token_file else "$AIP_CREWAI_BEARER_TOKEN"
        body = '{"crew_id": "support", "action_id": "ticket-1", "input": {"order": "A-1001"}}'
        click.echo(
            f"Try it, then send it again and see that the refund is not paid twice:\n"
            f"curl -N {url}/jobs/stream -H \"Authorization: Bearer {token}\" -H 'Idempotency-Key: demo' "
            f"-H 'Content-Type: application/json' -d '{body}'"
        )
