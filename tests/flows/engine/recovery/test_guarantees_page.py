"""The table of guarantees claims nothing without a test, and leaves no shape out."""

import re
from pathlib import Path

from support.shapes import crews, flows  # noqa: F401
from support.shapes.parts import SHAPES

TESTS = Path(__file__).parents[3]
PAGE = (TESTS.parent / "docs/reference/features.md").read_text()
ROWS = [re.findall(r"`(.+?)`", line.split("|")[-2]) for line in PAGE.splitlines() if line.startswith("| ")][1:]
NAMES = {name for row in ROWS for name in row}


def test_every_row_names_tests_that_exist_and_kill_a_process():
    files = [*TESTS.glob("flows/**/test_*.py"), TESTS / "server/dispatch/test_recovery.py"]
    cases = "".join(map(Path.read_text, files))
    tests = re.findall(r"^def (test_\w+)(.*?)(?=^\S|\Z)", cases, re.M | re.S)
    killers = {name for name, body in tests if re.search(r"kill=|kill_the_worker|restarted", body)}
    killers |= set(re.findall(r'^@ways\(.*"kill".*\ndef (test_\w+)', cases, re.M))

    assert all(ROWS)
    assert {name for name in NAMES if not name.startswith("[")} - killers == set()


def test_the_table_names_every_shape_and_no_other():
    assert {name.strip("[]") for name in NAMES if name.startswith("[")} == set(SHAPES)
