"""The FastAPI example against a real server, with a SIGKILL of each side."""

import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from support.receiver import SECRET
from support.sidecar import Sidecar, free_port
from support.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/backend"


@pytest.mark.slow
def test_the_backend_hears_of_each_wait_and_ending_through_kills_of_either_side(world, tmp_path):
    port = free_port()
    settings = {"REGISTRY": "crews:registry", "WEBHOOK_SECRET": SECRET, "WEBHOOK_ALLOWED_HOSTS": f"127.0.0.1:{port}"}
    server, url = Sidecar(tmp_path, world.url, **settings), f"http://127.0.0.1:{port}"
    server.env |= {"PYTHONPATH": str(EXAMPLE), "CREWLEDGER_URL": server.url, "BACKEND_URL": url}

    def refund(order):
        with suppress(httpx.TransportError):
            return backend.get(f"/refunds/{order}").json()
        return {}

    def becomes(order, status):
        return wait_until(lambda: (found := refund(order)).get("status") == status and found)

    def start_backend():
        command = [sys.executable, "-m", "uvicorn", "app:app", "--port", str(port), "--log-level", "warning"]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=server.env))
        stack.callback(process.kill)
        wait_until(lambda: refund("none"))
        return process

    def kill(process):
        process.kill()
        process.wait()

    with ExitStack() as stack:
        backend = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
        # The backend takes two refunds while the server is down, and is killed before it can submit them.
        process = start_backend()
        for order in ("A-1", "A-2"):
            backend.put(f"/refunds/{order}", json={"cents": 900}).raise_for_status()
        kill(process)
        stack.callback(server.start().kill)
        process = start_backend()
        assert becomes("A-1", "waiting")["question"] == "Refund 900 cents of order A-1?"
        request_id = becomes("A-2", "waiting")["request_id"]
        assert backend.post("/webhooks", json={"type": "job.completed"}).status_code == 401

        # One job ends while the backend is dead, and the server is killed with that webhook undelivered.
        kill(process)
        server.http.post("/jobs/refund-A-2/feedback", json={"request_id": request_id, "feedback": "no"})
        wait_until(lambda: [each for each in server.http.get("/deliveries").json()["deliveries"] if each["attempts"]])
        server.settled("refund-A-2")
        server.kill()
        start_backend()
        assert refund("A-2")["status"] == "waiting"
        server.start()
        assert becomes("A-2", "completed")["result"] == "Declined."

        backend.post("/refunds/A-1/answer", json={"text": "yes"}).raise_for_status()
        assert becomes("A-1", "completed")["result"] == "Refunded 900 cents of order A-1."
        assert [receipt["operation_id"] for receipt in server.http.get("/receipts").json()["receipts"]] == [
            "refund:A-1"
        ]
