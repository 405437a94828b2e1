"""The server's life: take the state directory, start a worker, listen, and drain on a signal."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import cast

import portalocker
from aiohttp import web

from crewledger.flows.model.errors import Conflict, RegistryError
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance.legacy_import import import_journal
from crewledger.receipts.db.files import open_private
from crewledger.server.changes import Changes
from crewledger.server.dispatch.dispatcher import Dispatcher
from crewledger.server.dispatch.pruner import pruning
from crewledger.server.dispatch.supervisor import Supervisor
from crewledger.server.dispatch.webhooks.sender import sending_webhooks
from crewledger.server.dispatch.workers.describer import Describer
from crewledger.server.dispatch.workers.worker import open_jobs
from crewledger.server.http.app import build_app
from crewledger.server.http.connections import listening
from crewledger.server.http.context import Context
from crewledger.server.http.tls import tls_context
from crewledger.server.logs import configure_logging
from crewledger.server.settings import BadSetting, Settings
from crewledger.server.settings.bearer_token import MAX_TOKEN_BYTES

log = logging.getLogger("crewledger")

# Each admission blocks a thread until its write is synced. More threads let more share one sync.
_STORE_THREADS = 32


def serve_until_stopped(settings: Settings, on_ready: Callable[[str], None], *, http: bool = True) -> None:
    configure_logging(settings.log_format)
    with (
        sole_server(settings.state_dir),
        closing(open_jobs(settings)) as jobs,
        pruning(jobs, settings.retention_days, settings.state_dir),
    ):
        if settings.state_file:
            import_journal(jobs, settings.state_file)
        try:
            asyncio.run(_serve(settings, jobs, on_ready, http=http))
        except RegistryError as refusal:
            raise BadSetting("REGISTRY", f"is unusable: {refusal}") from None
        except asyncio.CancelledError:
            log.info("stopped while starting")


async def _serve(settings: Settings, jobs: Jobs, on_ready: Callable[[str], None], *, http: bool) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_STORE_THREADS, "crewledger-store"))
    stop = asyncio.Event()
    # A registry can take any time to import, and there is nothing to drain until it has.
    if starting := asyncio.current_task():
        _on_signal(starting.cancel)
    changes = Changes()
    async with Supervisor(settings, jobs, changes) as supervisor:
        _on_signal(stop.set)
        async with AsyncExitStack() as stack:
            dispatcher, trouble = await _join(stack, settings, jobs, supervisor, changes)
            await stack.enter_async_context(sending_webhooks(settings, jobs))
            describe = Describer(settings).describe
            context = Context(settings, jobs, dispatcher, changes, supervisor.crews, describe, node_trouble=trouble)
            url = await stack.enter_async_context(_serving(context)) if http else ""
            async with dispatcher:
                on_ready(url)
                await stop.wait()
                log.info("draining")
                context.draining = True


async def _join(
    stack: AsyncExitStack, settings: Settings, jobs: Jobs, supervisor: Supervisor, changes: Changes
) -> tuple[Dispatcher, Callable[[], Awaitable[str | None]] | None]:
    if not settings.database_url:
        return Dispatcher(settings, jobs, supervisor, changes), None
    from crewledger.server.dispatch.cluster.node import Node

    node = Node(settings, jobs, supervisor, changes)
    return await stack.enter_async_context(node.joined()), node.trouble


@asynccontextmanager
async def _serving(context: Context) -> AsyncIterator[str]:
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
        async with AsyncExitStack() as stack:
            yield await _listen(stack, runner, context.settings)
    finally:
        context.changes.close()
        await runner.cleanup()


def _on_signal(act: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, act)


async def _listen(stack: AsyncExitStack, runner: web.AppRunner, settings: Settings) -> str:
    tls, server = tls_context(settings), cast(web.Server, runner.server)
    try:
        port = await stack.enter_async_context(listening(server, settings.host, settings.port, tls))
    except (OSError, UnicodeError) as error:
        raise BadSetting(
            "PORT", f"or HOST is unusable: cannot listen on {settings.host}:{settings.port}: {error}"
        ) from None
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{'https' if tls else 'http'}://{host}:{port}"


@contextmanager
def sole_server(directory: Path) -> Iterator[None]:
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
