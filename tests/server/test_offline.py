"""From start-up to shutdown, the server reaches nothing beyond loopback and asks its terminal nothing."""

import os
import pty
import threading
from contextlib import suppress

import psutil

from support.offline import guard
from support.sidecar import Sidecar
from support.waiting import wait_until
from support.world import script


def test_a_first_run_on_a_terminal_with_tracing_asked_for(world, tmp_path, tag):
    server = Sidecar(tmp_path, world.url, REGISTRY="support.awkward_crews:crews")
    # Nothing that tells CrewAI to be quiet, or that it is under test.
    kept = ("AIP_CREWAI_", "OPENAI_", "WORLD_URL", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
    env = {name: value for name, value in server.env.items() if name.startswith(kept)}
    env |= {"HOME": str(tmp_path), "TERM": "xterm"}
    attempts = guard(env, tmp_path / "guard")
    screen, terminal = pty.openpty()
    server.process = psutil.Popen(
        server.command, env=env, cwd=tmp_path, stdin=terminal, stdout=terminal, stderr=terminal
    )
    os.close(terminal)
    shown = bytearray()

    def read_screen():
        with suppress(OSError):
            while text := os.read(screen, 4096):
                shown.extend(text)

    reader = threading.Thread(target=read_screen, daemon=True)
    reader.start()
    try:
        wait_until(lambda: b"is ready" in shown or not reader.is_alive(), timeout=120)
        for crew, given in (("tools", {"a": script(tag, pay=tag)}), ("rounds", {"tag": tag})):
            assert list(server.stream(f"{tag}-{crew}", given, crew))[-1]["event"] == "completed"
        server.process.terminate()
        assert server.process.wait(60) == 0
        reader.join(60)
    finally:
        server.kill()
        os.close(screen)
    assert attempts() == {"127.0.0.1"}
    assert all(b"crewledger" in line for line in shown.splitlines()), shown.decode()
