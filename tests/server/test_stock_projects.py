"""`crewledger serve` with no registry, in each kind of folder that `crewai create` makes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.sidecar import Sidecar

BIN = Path(sys.executable).parent


@pytest.mark.slow
@pytest.mark.parametrize("template", ["crew", "crew --classic", "flow", "flow --declarative"])
def test_the_project_is_found_and_runs(world, tmp_path, template):
    kind, *flags = template.split()
    # CREWAI_DMN takes the default of every question that the command would ask.
    environment = os.environ | {"CREWAI_DMN": "1", "HOME": str(tmp_path)}
    command = [BIN / "crewai", "create", kind, "field_notes", *flags]
    subprocess.run(command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True)

    server = Sidecar(tmp_path / "field_notes", world.url, f"{BIN / 'crewledger'} serve", REGISTRY=None).start()
    try:
        assert server.http.get("/health").json()["crews"] == ["field_notes"]
        response = server.run("first", {"topic": "otters", "current_year": "2027"}, "field_notes")
        assert response.status_code == 200, server.http.get("/jobs/first/timeline").text
        assert response.json()["raw"] in ("otters", *world.answers["unscripted"])
    finally:
        server.kill()
