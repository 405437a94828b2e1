"""`crewledger serve` and `aip-crewai-sidecar`."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from crewledger.server.settings import DEFAULT_STATE_DIR, read_settings, server_options

DEMO_REGISTRY = "crewledger.flows.demo:registry"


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


def _serve(options: dict[str, Any], fallback_dir: Path | None) -> None:
    with ExitStack() as cleanup:
        settings = read_settings(
            options,
            fallback_dir=fallback_dir,
            scratch=lambda: Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="crewledger-"))),
        )
        from crewledger.server.service import serve_until_stopped

        serve_until_stopped(settings, lambda url: _announce(url, settings.registry, settings.token_file))


def _announce(url: str, registry: str, token_file: Path | None) -> None:
    import shlex

    click.echo(f"crewledger is ready at {url}")
    if registry == DEMO_REGISTRY:
        token = f"$(cat {shlex.quote(str(token_file))})" if token_file else "$AIP_CREWAI_BEARER_TOKEN"
        body = '{"crew_id": "support", "action_id": "ticket-1", "input": {"order": "A-1001"}}'
        click.echo(
            f"Try it, then send it again and see that the refund is not paid twice:\n"
            f"curl -N {url}/jobs/stream -H \"Authorization: Bearer {token}\" -H 'Idempotency-Key: demo' "
            f"-H 'Content-Type: application/json' -d '{body}'"
        )
