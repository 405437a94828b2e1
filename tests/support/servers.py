"""Real PostgreSQL and Temporal servers on loopback. A missing one fails its tests: they are never skipped."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import Any

from support.sidecar import free_port
from support.waiting import wait_until

PASSWORD = "marker-of-the-database-password"


def _program(name: str, *folders: Path) -> str:
    if found := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)])):
        return found
    raise RuntimeError(f"the cluster tests need {name}; .ci/run shows how to install it")


class Postgres:
    def __init__(self) -> None:
        self._bin = Path(_program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin")))).resolve().parent
        self._folder = Path(tempfile.mkdtemp(prefix="crewledger-postgres-"))
        self._data = self._folder / "data"
        self.port = free_port()
        # PostgreSQL refuses to run as root.
        self._account: dict[str, Any] = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}
        if self._account:
            shutil.chown(self._folder, **self._account)
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        options = ["-U", "crewledger", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync"]
        if self._spawn("initdb", "-D", "data", *options).wait():
            raise RuntimeError(f"initdb failed: {(self._folder / 'log').read_text()}")

    def start(self) -> Postgres:
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-N", "200"]
        self._process = self._spawn("postgres", "-D", "data", *options)
        wait_until(self._answers, timeout=60)
        return self

    def crash(self) -> None:
        """Stop without a checkpoint, so that the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def close(self) -> None:
        self.crash()
        shutil.rmtree(self._folder)

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://crewledger:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options: str = "") -> str:
        name = f"store_{uuid.uuid4().hex}"
        query(self.url(), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    @property
    def pid(self) -> int:
        return self._process.pid

    def pgbench(self, url: str, statement: str, *options: str) -> str:
        command = [self._bin / "pgbench", "--no-vacuum", "--file=-", *options, url]
        return subprocess.run(command, input=statement, capture_output=True, text=True, check=True).stdout

    def dump(self, url: str) -> bytes:
        return subprocess.check_output([self._bin / "pg_dump", "--format=custom", url])

    def restore(self, url: str, dump: bytes) -> None:
        subprocess.run([self._bin / "pg_restore", "--clean", "--if-exists", "--dbname", url], input=dump, check=True)

    def _answers(self) -> bool:
        return self._spawn("pg_isready", "-h", "127.0.0.1", "-p", str(self.port)).wait() == 0

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("a") as log:
            command = [self._bin / program, *arguments]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **self._account)


def query(url: str, sql: str) -> list[tuple[Any, ...]]:
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


class Temporal:
    def __init__(self) -> None:
        self._program = _program("temporal")
        self._folder = Path(tempfile.mkdtemp(prefix="crewledger-temporal-"))
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"

    def start(self) -> Temporal:
        command = [
            *(self._program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(self._port)),
            *("--db-filename", "history.db", "--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
        ]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        wait_until(lambda: self.command("workflow", "count").returncode == 0, timeout=120)
        return self

    def crash(self, *, forget: bool = False) -> None:
        self._process.kill()
        self._process.wait()
        if forget:
            for file in self._folder.glob("history.db*"):
                file.unlink()

    def close(self) -> None:
        self.crash()
        shutil.rmtree(self._folder)

    @property
    def pid(self) -> int:
        return self._process.pid

    def command(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([self._program, *arguments, "--address", self.address], capture_output=True, text=True)
