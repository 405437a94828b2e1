"""A program that only calls a server pays for none of the engine."""

import subprocess
import sys

from crewledger.server.cli import COMMANDS


def test_importing_the_package_loads_neither_the_stores_nor_pydantic():
    program = "import sys, crewledger.flows; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "crewledger.flows.engine.contact.databases" in loaded
    assert not {"pydantic", "asyncio", "crewledger.receipts", "crewledger.flows.store"} & set(loaded)


def test_the_help_lists_every_command_and_imports_none():
    command = [sys.executable, "-X", "importtime", "-m", "crewledger.server", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    assert "pydantic" not in done.stderr
