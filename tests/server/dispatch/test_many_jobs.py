"""More jobs at once than a shell's limit on descriptors has room for."""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.sidecar import Sidecar
from support.world import script


@pytest.mark.slow
def test_jobs_are_not_failed_by_a_low_soft_limit_on_descriptors(world, tmp_path, tag):
    program = str(Path(sys.executable).with_name("aip-crewai-sidecar"))
    command = shlex.join(["sh", "-c", 'ulimit -Sn 128; exec "$0"', program])
    server = Sidecar(tmp_path, world.url, command, MAX_CONCURRENCY=40, WORKERS=1).start()
    world.hold(f"model:{tag}:0")
    try:
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(lambda number: server.submit(f"job-{number}", {"a": script(tag)}), range(40)))
        world.reached(f"model:{tag}:0", 40, timeout=120)
        world.release(f"model:{tag}:0")
        assert {server.settled(f"job-{number}", 120)["status"] for number in range(40)} == {"completed"}
    finally:
        server.kill()
