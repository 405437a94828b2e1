"""The way in for a new user. It installs this repository's last commit, so it needs a package index."""

import os
import subprocess
from pathlib import Path

import pytest

from support.sidecar import Sidecar

pytestmark = [pytest.mark.releases, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]


def test_uv_adds_it_to_an_unedited_project_which_then_serves(environments, world, tmp_path):
    oldest, locked, _ = environments
    # CREWAI_DMN takes the default of every question that the command would ask.
    environment = os.environ | {"CREWAI_DMN": "1", "HOME": str(tmp_path)}
    create = [oldest / "crewai", "create", "crew", "field_notes"]
    subprocess.run(create, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True)
    project = tmp_path / "field_notes"
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    add = [locked / "uv", "add", "--quiet", "--python", oldest / "python", f"git+{ROOT.as_uri()}@{commit}"]
    subprocess.run(add, cwd=project, check=True)

    server = Sidecar(project, world.url, f"{project / '.venv/bin/crewledger'} serve", REGISTRY=None).start()
    try:
        response = server.run("first", {"topic": "otters", "current_year": "2027"}, "field_notes")
        assert response.status_code == 200, server.http.get("/jobs/first/timeline").text
        assert response.json()["raw"] in world.answers["unscripted"]
    finally:
        server.kill()
