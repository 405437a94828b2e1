"""The server's life: take the state directory, start a worker, listen, and drain on a signal."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import portalocker
from aiohttp import web

from crewledger.flows.errors import Conflict, RegistryError
from crewledger.flows.jobs import Jobs
from crewledger.receipts.owners import open_private
from crewledger.server.app import build_app
from crewledger.server.changes import Changes
from crewledger.server.context import Context
from crewledger.server.dispatcher import LocalDispatcher
from crewledger.server.logs import configure_logging
from crewledger.server.pruner import pruning
from crewledger.server.settings import MAX_TOKEN_BYTES, BadSetting, Settings
from crewledger.server.supervisor import Supervisor

log = logging.getLogger("crewledger")


def serve_until_stopped(settings: Settings, on_ready: Callable[[str], None]) -> None:
    configure_logging(settings.log_format)
    with (
        _sole_server(settings.state_dir),
        closing(Jobs.open(settings.state_dir)) as jobs,
        pruning(jobs, settings.retention_days),
    ):
        try:
            asyncio.run(_serve(settings, jobs, on_ready))
        except RegistryError as refusal:
            raise BadSetting("REGISTRY", f"is unusable: {refusal}") from None
        except asyncio.CancelledError:
            log.info("stopped while starting")


async def _serve(settings: Settings, jobs: Jobs, on_ready: Callable[[str], None]) -> None:
    stop = asyncio.Event()
    # A registry can take any time to import, and there is nothing to drain until it has.
    if starting := asyncio.current_task():
        _on_signal(starting.cancel)
    changes = Changes()
    async with Supervisor(settings, jobs, changes) as supervisor:
        _on_signal(stop.set)
        dispatcher = LocalDispatcher(settings, jobs, supervisor, changes)
        context = Context(settings, jobs, dispatcher, changes, supervisor.crews)
        runner = web.AppRunner(
            build_app(context),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=1,
            max_field_size=MAX_TOKEN_BYTES + 64,
            auto_decompress=False,
        )
        await runner.setup()
        try:
            url = await _listen(runner, settings)
            async with dispatcher:
                on_ready(url)
                await stop.wait()
                log.info("draining")
                context.draining = True
        finally:
            changes.close()
            await runner.cleanup()


def _on_signal(act: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, act)


async def _listen(runner: web.AppRunner, settings: Settings) -> str:
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=2048).start()
    except (OSError, UnicodeError) as error:
        raise BadSetting(
            "PORT", f"or HOST is unusable: cannot listen on {settings.host}:{settings.port}: {error}"
        ) from None
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"http://{host}:{runner.addresses[0][1]}"


@contextmanager
def _sole_server(directory: Path) -> Iterator[None]:
    try:
        lock = open_private(directory / "server.lock")
    except OSError as error:
        raise BadSetting("STATE_DIR", f"is unusable: cannot write in {directory}: {error.strerror}") from None
    with lock:
        try:
            portalocker.lock(lock, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.LockException:
            raise Conflict(f"another server is using the state directory {directory}; stop it first") from None
        yield
