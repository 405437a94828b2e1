"""What a worker imports for itself, it holds for itself."""

import subprocess
import sys

import pytest

# The OpenAI SDK does this to each async client that is collected while an event loop runs.
CLOSING_A_CLIENT = """
import asyncio, sys
from crewledger.flows.runner.preload import preload
preload()
import httpx
before = set(sys.modules)
asyncio.run(httpx.AsyncClient().aclose())
print(sorted(name for name in set(sys.modules) - before if name.startswith("anyio")))
"""


@pytest.mark.slow
def test_closing_a_model_client_imports_no_backend_after_the_fork():
    done = subprocess.run([sys.executable, "-c", CLOSING_A_CLIENT], capture_output=True, text=True, check=True)

    assert done.stdout.splitlines()[-1] == "[]"
