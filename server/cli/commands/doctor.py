"""`crewledger doctor`: would a server with these settings start, and is what it keeps sound and private?"""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import click

from crewledger.flows import seams
from crewledger.flows.model.errors import Refusal
from crewledger.flows.model.loopback import is_loopback
from crewledger.flows.registry.entries import Registry
from crewledger.receipts import StoreError
from crewledger.receipts.db.database import require_cluster_extra
from crewledger.server.cli.display import Exit, print_json, print_table, reserve_stdout
from crewledger.server.cli.options import allow_http_option, json_option, remote_client
from crewledger.server.cli.registries import DEMO_REGISTRY, registry_to_serve
from crewledger.server.cli.store import Store
from crewledger.server.http.tls import tls_context
from crewledger.server.settings import DEFAULT_STATE_DIR, PREFIX, BadSetting, GivenSettings
from crewledger.server.settings.flags import server_options
from crewledger.server.settings.startup import prepare, state_directory

Verdict = tuple[Literal["ok", "warning", "failed"], str]

_LOW_DISK_BYTES = 1 << 30


class _Setup(NamedTuple):
    given: GivenSettings
    store: Store
    faults: list[BadSetting]


@click.command()
@click.option("--demo", is_flag=True, help="Check the bundled demo's registry.")
@click.option("--url", help="Ask the server at this address whether it is ready, in place of the checks made here.")
@click.option("--token", help="For --url, in place of the server's own.")
@click.option("--token-file", type=click.Path(path_type=Path), help="An owner-only file that holds that token.")
@allow_http_option
@server_options(tolerant=True)
@json_option
def doctor(
    demo: bool,
    as_json: bool,
    url: str | None,
    token: str | None,
    token_file: Path | None,
    allow_http: bool,
    given: GivenSettings,
    faults: list[BadSetting],
) -> Exit:
    """Check settings, permissions, databases, CrewAI, the registry and egress. Takes the settings of `serve`."""
    if as_json:
        reserve_stdout()
    if demo:
        given = given.model_copy(update={"registry": DEMO_REGISTRY})
    directory = state_directory(given.state_dir, given.state_file) or DEFAULT_STATE_DIR
    setup = _Setup(given, Store(directory.absolute(), given.database_url), faults)
    checks = {"server": partial(_server, url, token, token_file, allow_http)} if url else _CHECKS
    findings = [(name, *_run(check, setup)) for name, check in checks.items()]
    healthy = all(status != "failed" for _, status, _ in findings)
    if as_json:
        rows = [dict(zip(("name", "status", "detail"), finding, strict=True)) for finding in findings]
        print_json({"ok": healthy, "checks": rows})
    else:
        print_table(("CHECK", "STATUS", "DETAIL"), findings)
    return Exit.DONE if healthy else Exit.FAILED


def _run(check: Callable[[_Setup], Verdict], setup: _Setup) -> Verdict:
    try:
        return check(setup)
    except (click.ClickException, Refusal, StoreError, OSError) as error:
        return "failed", str(error)


def _server(url: str, token: str | None, token_file: Path | None, allow_http: bool, setup: _Setup) -> Verdict:
    if token is None and token_file is None:
        token, token_file = setup.given.bearer_token, setup.given.bearer_token_file
    health = remote_client(url, token, token_file, setup.store.directory, allow_http=allow_http).health()
    return "ok", f"{url} is ready, can use both databases, and has {', '.join(health['crews'])}"


def _settings(setup: _Setup) -> Verdict:
    if setup.faults:
        return "failed", "; ".join(fault.message for fault in setup.faults)
    given = setup.given
    # `prepare` makes the folders and the token that are missing. A check must change nothing, so they go elsewhere.
    with tempfile.TemporaryDirectory(prefix="crewledger-") as name:
        stand_ins = {"state_dir": Path(name), "state_file": None}
        if given.training_dir and not given.training_dir.exists():
            stand_ins["training_dir"] = Path(name, "training")
        settings = prepare(given.model_copy(update=stand_ins), fallback_dir=Path(name), scratch=Path)
    if not tls_context(settings) and not is_loopback(settings.host):
        return "warning", f"{settings.host} is served without TLS; set {PREFIX}TLS_CERT_FILE, or put a proxy in front"
    kept = f"for {settings.retention_days:g} days" if settings.retention_days else "for ever"
    return "ok", f"{settings.host}:{settings.port}; content is kept {kept}"


def _permissions(setup: _Setup) -> Verdict:
    folder = setup.store.directory
    if not folder.exists():
        parent = next(parent for parent in folder.parents if parent.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            return "failed", f"{folder} cannot be made in {parent}"
        return "ok", f"{folder} will be made for its owner alone"
    if folder.is_symlink() or not folder.is_dir() or not os.access(folder, os.W_OK):
        return "failed", f"{folder} must be a folder that this user can write in, and not a link"
    private = [folder, *folder.glob("*.sqlite3*"), *folder.glob("token")]
    if exposed := [str(path) for path in private if path.stat().st_mode & 0o077]:
        return "failed", f"others have access to {', '.join(exposed)}; run chmod go= on each"
    return "ok", f"only its owner can read {folder}"


def _disk(setup: _Setup) -> Verdict:
    folder = setup.store.directory
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    return "ok" if free >= _LOW_DISK_BYTES else "warning", f"{free >> 20:,} MiB free"


def _databases(setup: _Setup) -> Verdict:
    if not setup.store.exists():
        return "ok", "none yet"
    jobs = setup.store.open()
    for database in (jobs.database, jobs.ledger.database):
        database.verify()
    if jobs.ledger.receipts(status="uncertain", limit=1):
        return "warning", "intact, but effects wait to be resolved; see crewledger receipts --status uncertain"
    return "ok", "intact, and a matching pair"


def _temporal(setup: _Setup) -> Verdict:
    if not (address := setup.given.temporal_address):
        return "ok", "not used"
    require_cluster_extra("temporalio")
    from crewledger.server.dispatch.cluster.temporal import connect

    return "ok", f"{address} has the namespace {asyncio.run(connect(address)).namespace}"


def _seams(_: _Setup) -> Verdict:
    seams.install()
    if off := seams.turned_off():
        reasons = ", ".join(f"{name} ({reason})" for name, reason in off.items())
        return "warning", f"on CrewAI {version('crewai')} these are off: {reasons}"
    return "ok", f"all fit CrewAI {version('crewai')}"


def _registry(setup: _Setup) -> Verdict:
    try:
        reference = registry_to_serve(setup.given.registry, demo=False)
    except BadSetting as refusal:
        return "warning", f"none is named, and a server needs one. {refusal}"
    return "ok", f"{reference} has {', '.join(Registry.load(reference).entries)}"


def _egress(_: _Setup) -> Verdict:
    if turned_on := seams.egress_turned_on():
        return "warning", f"CrewAI may send data of its own accord, because of {', '.join(turned_on)}"
    return "ok", "CrewAI's telemetry, tracing and version check are off"


#: Permissions come before the databases, since opening those tightens them. A registry may change the environment.
_CHECKS = {
    "settings": _settings,
    "permissions": _permissions,
    "disk": _disk,
    "database integrity": _databases,
    "Temporal": _temporal,
    "CrewAI seams": _seams,
    "registry": _registry,
    "egress": _egress,
}
