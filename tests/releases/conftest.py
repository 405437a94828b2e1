from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def environments():
    """The folder of programs for the oldest release, the locked one and the newest."""
    venv = Path(__file__).parents[2] / ".venv"
    folders = [venv / "releases/oldest/bin", venv / "bin", venv / "releases/newest/bin"]
    assert all(folder.is_dir() for folder in folders), "run tests/releases/install first"
    return folders
