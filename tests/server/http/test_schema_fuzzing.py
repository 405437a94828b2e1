"""schemathesis against a server of our own: no 500, and no answer that breaks /openapi.json."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.waiting import wait_until
from support.world import script

pytestmark = pytest.mark.slow

# The ids of what the test has stored are mixed in, so that more than refusals are checked.
CONFIG = """
[dictionaries]
{dictionaries}

[parameters]
{parameters}
"""
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_request_breaks_the_server_or_its_schema(launch, tmp_path):
    server = launch(REGISTRY="support.operated_crews:crews")
    server.run("done", {"a": script("fuzz", pay="a")}).raise_for_status()
    server.run("doubt", {"a": script("fuzz-doubt", pay="a", tool="pay_then_time_out", fail=1)})
    server.submit("asks", {}, "question")
    server.submit("gated", {"order": "fuzz", "cents": 9000}, "transfer")
    approvals = wait_until(lambda: server.http.get("/approvals").json()["approvals"])
    jobs, receipts = (server.http.get(f"/{name}").json()[name] for name in ("jobs", "receipts"))
    sources = {"action_id": jobs, "state_id": jobs, "receipt_id": receipts, "approval_id": approvals}
    (tmp_path / "schemathesis.toml").write_text(
        CONFIG.format(
            dictionaries="\n".join(f"{key}.values = {[item[key] for item in items]}" for key, items in sources.items()),
            parameters="\n".join(f'"path.{key}" = {{ dictionary = "{key}", probability = 0.7 }}' for key in sources),
        )
    )
    token = server.cli("token", "create", "all", *(f"--role={role}" for role in ("caller", "operator", "approver")))

    done = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {token.strip()}", "--checks", CHECKS),
            *("--phases", "coverage,fuzzing", "--seed", "7", "--max-examples", "15", "--no-shrink"),
            # The aliases have the same handlers.
            *("--exclude-tag", "runs", "--suppress-health-check", "all", "--request-timeout", "60"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert "met a fault" not in (tmp_path / "sidecar.log").read_text()
