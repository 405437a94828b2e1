"""Copies a worker's output to the server's, up to a limit. Pipes catch what its child programs print as well."""

from __future__ import annotations

import io
import logging
import multiprocessing
import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

log = logging.getLogger("crewledger")

_CHUNK_BYTES = 64 * 1024


class OutputRelay:
    """A worker may print this many megabytes. The count starts again whenever a job begins in it."""

    def __init__(self, megabytes: int) -> None:
        self._megabytes = megabytes
        self._threads: list[threading.Thread] = []
        self.renew(None)

    def renew(self, action_id: str | None) -> None:
        self._action_id, self._left = action_id, self._megabytes * 1024 * 1024

    def pipe_to(self, descriptor: int) -> Connection:
        """The writing end of a pipe whose lines go to this descriptor of the server."""
        reader, writer = multiprocessing.Pipe(duplex=False)
        thread = threading.Thread(target=self._relay, args=(reader, descriptor), name="crewledger-output", daemon=True)
        thread.start()
        self._threads.append(thread)
        return writer

    def finish(self) -> None:
        """Let the last lines of a dead worker through. A program that it started may still hold the pipes."""
        for thread in self._threads:
            thread.join(0.5)

    def _relay(self, reader: Connection, descriptor: int) -> None:
        with reader, io.BufferedReader(io.FileIO(reader.fileno(), closefd=False), _CHUNK_BYTES) as pipe:
            while pipe.peek(1):
                if self._left < 0:
                    pipe.read1()
                    continue
                line = pipe.readline(_CHUNK_BYTES)
                self._left -= len(line)
                if self._left >= 0:
                    _write(descriptor, line)
                else:
                    message = "job %r has printed over %d MB, and the rest is dropped"
                    log.warning(message, self._action_id, self._megabytes, extra={"action_id": self._action_id})


def _write(descriptor: int, data: bytes) -> None:
    # The pipe must be emptied even when nobody reads the server's output any more.
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]
