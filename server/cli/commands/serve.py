"""`crewledger serve`, `crewledger worker` and `aip-crewai-sidecar`."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from crewledger.flows.registry.project import find_project
from crewledger.server.cli.registries import DEMO_REGISTRY
from crewledger.server.dispatch.workers.fork_server import start_fork_server
from crewledger.server.settings import DEFAULT_STATE_DIR, BadSetting, read_settings, server_options

_WITHOUT_HTTP = {
    "host": "127.0.0.1",
    "port": 0,
    "bearer_token": None,
    "bearer_token_file": None,
    "allow_unauthenticated": True,
    "allow_ephemeral": False,
}


@click.command()
@click.option("--demo", is_flag=True, help="Serve the bundled demo, which needs no model key.")
@server_options(host="127.0.0.1")
def serve(demo: bool, **options: Any) -> None:
    """Serve the HTTP API."""
    if demo:
        options["registry"] = DEMO_REGISTRY
    _serve(options, DEFAULT_STATE_DIR)


@click.command()
@click.version_option(package_name="crewledger")
@server_options(host="0.0.0.0")
def sidecar(**options: Any) -> None:
    """Serve the AIP sidecar API. The registry, the state file and a token are required."""
    _serve(options, None)


@click.command()
@click.option("--demo", is_flag=True, help="Run the bundled demo's jobs.")
@server_options(host="127.0.0.1")
def worker(demo: bool, **options: Any) -> None:
    """Run a cluster's jobs, without serving HTTP."""
    for name in ("DATABASE_URL", "TEMPORAL_ADDRESS"):
        if not options[name.lower()]:
            raise BadSetting(name, "is required for a worker; on one machine, `crewledger serve` runs the jobs")
    if demo:
        options["registry"] = DEMO_REGISTRY
    _serve(options | _WITHOUT_HTTP, None, http=False)


# A worker takes the same settings as the other nodes, and ignores those of HTTP.
for _option in worker.params:
    if isinstance(_option, click.Option) and _option.name in _WITHOUT_HTTP:
        _option.hidden = True


def _serve(options: dict[str, Any], fallback_dir: Path | None, *, http: bool = True) -> None:
    options["registry"] = options["registry"] or find_project()
    with ExitStack() as cleanup:
        settings = read_settings(
            options,
            fallback_dir=fallback_dir,
            scratch=lambda: Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="crewledger-"))),
        )
        start_fork_server()
        from crewledger.server.service import serve_until_stopped

        serve_until_stopped(settings, lambda url: _announce(url, settings.registry, settings.token_file), http=http)


def _announce(url: str, registry: str, token_file: Path | None) -> None:
    import shlex

    click.echo(f"crewledger is ready at {url}" if url else "crewledger is ready to run jobs")
    if url and registry == DEMO_REGISTRY:
        token = f"$(cat {shlex.quote(str(token_file))})" if token_file else "$AIP_CREWAI_BEARER_TOKEN"
        body = '{"crew_id": "support", "action_id": "ticket-1", "input": {"order": "A-1001"}}'
        click.echo(
            f"Try it, then send it again and see that the refund is not paid twice:\n"
            f"curl -N {url}/jobs/stream -H \"Authorization: Bearer {token}\" -H 'Idempotency-Key: demo' "
            f"-H 'Content-Type: application/json' -d '{body}'"
        )
