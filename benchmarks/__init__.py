"""crewledger beside its peers. `python -m benchmarks --help` says how to run it; docs/benchmarks.md has the method."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = ROOT / "benchmarks" / ".peers"

# The scripted model and the server launcher are those of the tests.
sys.path += [str(ROOT / "tests"), str(PEERS)]
