"""Clean processes, a few milliseconds each.

A child forked after a Flow has run hangs, and a fresh interpreter takes seconds to import CrewAI. So one fork
server imports CrewAI, runs nothing, and is forked for every piece of work.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

from crewledger.flows.runner.interpreter import module_command
from crewledger.flows.testing.pickling import Parcel

Item = TypeVar("Item")
Result = TypeVar("Result")


class ProcessFailed(Exception):
    """Work in a clean process raised or died. The text is its traceback."""


class _ForkServer:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        flags = [*["-O"] * sys.flags.optimize, *(f"-W{option}" for option in sys.warnoptions)]
        with theirs:
            self._process = subprocess.Popen(
                [*module_command("crewledger.flows.testing.preloaded", *flags), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        atexit.register(self.end)

    def end(self) -> None:
        atexit.unregister(self.end)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()


_idle: list[_ForkServer] = []
_lock = threading.Lock()


def each_in_clean_process(
    work: Callable[[Item], Result], items: Sequence[Item], *, workers: int = 1
) -> Iterator[tuple[Item, Result]]:
    """Yield each item with `work(item)` as that ends. Every call has a process of its own, which may fork again."""
    parcel = Parcel.of((work, items))
    with _lock:
        server = _idle.pop() if _idle else _ForkServer()
    try:
        with tempfile.TemporaryDirectory(prefix="crewledger-") as folder:
            server.connection.send((parcel, len(items), workers, Path(folder)))
            while (ended := server.connection.recv()) is not None:
                index, code = ended
                answer = Path(folder, str(index))
                result = pickle.loads(answer.read_bytes()) if code == 0 else ProcessFailed(f"it ended with code {code}")
                if isinstance(result, ProcessFailed):
                    raise result
                yield items[index], result
    except BaseException as error:
        server.end()
        if isinstance(error, EOFError | ConnectionError):
            raise ProcessFailed("the process that preloads CrewAI died; its error is on standard error") from error
        raise
    _idle.append(server)


def in_clean_process(work: Callable[[], Result]) -> Result:
    [(_, result)] = each_in_clean_process(lambda _: work(), [None])
    return result


def fork(work: Callable[[], object]) -> int:
    """Start `work` in a child, and return the child's id."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        work()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def exit_code(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def serve(connection: Connection) -> None:
    """The fork server's main loop. When its caller disconnects, it ends every process that it started."""
    with suppress(EOFError, ConnectionError):
        while True:
            host = partial(_host, connection, *connection.recv())
            if exit_code(fork(partial(host, load_once=True))) and exit_code(fork(partial(host, load_once=False))):
                break
    os.killpg(0, signal.SIGKILL)


def _host(connection: Connection, parcel: Parcel, count: int, workers: int, folder: Path, *, load_once: bool) -> None:
    parcel.move_in()
    loaded: Any = None
    if load_once:
        threads = psutil.Process().num_threads()
        with suppress(BaseException):
            loaded = parcel.open()
        if loaded is None or psutil.Process().num_threads() > threads:
            # Importing the caller's code failed, or started threads that a fork would lose. Each child imports it.
            os._exit(1)

    def answer(index: int) -> None:
        connection.close()
        try:
            work, items = loaded or parcel.open()
            result = pickle.dumps(work(items[index]))
        except BaseException:
            result = pickle.dumps(ProcessFailed(traceback.format_exc()))
        (folder / str(index)).write_bytes(result)

    waiting = list(reversed(range(count)))
    running: dict[int, int] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                index = waiting.pop()
                running[fork(partial(answer, index))] = index
            pid, status = os.wait()
            if pid in running:
                connection.send((running.pop(pid), os.waitstatus_to_exitcode(status)))
        connection.send(None)
    except OSError:
        os.killpg(0, signal.SIGKILL)
