"""The benchmarks still run and still get right answers. Nothing here depends on how fast."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("rows", [("wired", "streams", "stop"), ("flow", "apply-once", "replay"), ("stored",)])
def test_each_row_gives_figures(rows, tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--quick", "--no-peers", f"--dir={tmp_path}", *rows]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {line.split("`")[1] for line in done.stdout.splitlines() if line.startswith("| `")} == set(rows)
