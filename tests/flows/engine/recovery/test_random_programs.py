"""Generated programs end as in plain CrewAI wherever they wait. After a kill they do that, or stop."""

import importlib
import sys
from functools import partial

import pytest

from support import programs_at_random
from support.ordinary import compare

QUICK, ALL = 2, 20


def load(folder):
    sys.path.insert(0, str(folder))
    return importlib.import_module("program").Program


@pytest.mark.parametrize("way", ["kill", "wait"])
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(ALL)])
def test_no_program_ends_silently_wrong(seed, way, tmp_path):
    (tmp_path / "program.py").write_text(programs_at_random.write(seed))

    compare(partial(load, tmp_path), way, tmp_path, may_stop=True)
