"""Finds a crew's input names, when they are first asked for.

That takes building the crew, which runs the user's code. So it is done in a process of its own: the server imports
no CrewAI, and no job's worker is changed by it.
"""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import threading
from contextlib import suppress

from crewledger.flows import seams
from crewledger.flows.model.crew_description import CrewDescription
from crewledger.flows.registry.entries import Registry
from crewledger.server.dispatch.workers.fork_server import processes
from crewledger.server.dispatch.workers.killing import kill_tree
from crewledger.server.dispatch.workers.worker import set_environment
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")

#: Less than the 30 s for which CrewAI's own client waits for a kickoff.
_PATIENCE_SECONDS = 20.0
#: How long a crew that could not be built is not tried again.
_REST_SECONDS = 60.0
_AT_ONCE = 4


class Describer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._found: dict[str, asyncio.Task[CrewDescription | None]] = {}
        self._room = asyncio.Semaphore(_AT_ONCE)

    async def describe(self, crew_id: str) -> CrewDescription | None:
        """None if the crew cannot be built outside a job."""
        if crew_id not in self._found:
            self._found[crew_id] = asyncio.create_task(self._find(crew_id))
        return await asyncio.shield(self._found[crew_id])

    async def _find(self, crew_id: str) -> CrewDescription | None:
        try:
            return CrewDescription.model_validate_json(await asyncio.wait_for(self._ask(crew_id), _PATIENCE_SECONDS))
        except (asyncio.TimeoutError, OSError, EOFError, ValueError):
            log.warning("the crew %r could not be built outside a job, so its input names are unknown", crew_id)
            asyncio.get_running_loop().call_later(_REST_SECONDS, self._found.pop, crew_id)
            return None

    async def _ask(self, crew_id: str) -> bytes:
        async with self._room:
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    process = processes.Process(target=_answer, args=(theirs, self._settings, crew_id))
                    await asyncio.to_thread(process.start)
                reader, writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
                try:
                    return await reader.readline()
                finally:
                    writer.close()
                    if process.pid and process.is_alive():
                        kill_tree(process.pid)


def _answer(channel: socket.socket, settings: Settings, crew_id: str) -> None:
    os.setsid()
    channel.setblocking(True)
    channel.set_inheritable(False)
    threading.Thread(target=_die_with_server, args=[channel], daemon=True).start()
    # What the registry prints, and the text of what it raises, stay out of the log.
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    set_environment(settings)
    line = b""
    try:
        seams.install()
        from crewledger.flows.registry.describing import describe

        line = describe(Registry.load(settings.registry).build(crew_id)).model_dump_json().encode()
    finally:
        channel.sendall(line + b"\n")
        kill_tree(os.getpid())


def _die_with_server(channel: socket.socket) -> None:
    with suppress(OSError):
        channel.recv(1)
    kill_tree(os.getpid())
