"""Nodes that share a database and a Temporal, and no folder, as separate machines would."""

from __future__ import annotations

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from support.sidecar import Sidecar

CREWLEDGER = str(Path(sys.executable).with_name("crewledger"))


class Node(Sidecar):
    def enqueue(self, action: str, input: object, crew: str = "one", **more: object) -> Any:
        body = {"crew_id": crew, "action_id": action, "input": input, **more}
        return self.http.post("/jobs", json=body, headers={"Idempotency-Key": "k", "Prefer": "respond-async"})

    def view(self, action: str) -> dict[str, Any]:
        return dict(self.http.get(f"/jobs/{action}").raise_for_status().json())

    def log(self) -> str:
        return (self.folder / "sidecar.log").read_text()


class Cluster:
    def __init__(self, folder: Path, world_url: str, url: str, temporal_address: str | None) -> None:
        self.url = url
        self.nodes: list[Node] = []
        self._folder, self._world_url = folder, world_url
        self._shared = {
            "DATABASE_URL": url,
            "TEMPORAL_ADDRESS": temporal_address,
            "REGISTRY": "support.cluster_crews:crews",
            "ALLOWED_OPERATIONS": "run",
        }

    def prepare(self, *command: str, **settings: object) -> Node:
        """A node that has not been started; `command` is the arguments of `crewledger`."""
        folder = self._folder / f"node-{len(self.nodes)}"
        folder.mkdir()
        line = shlex.join([CREWLEDGER, *command]) if command else ""
        self.nodes.append(Node(folder, self._world_url, line, **self._shared | settings))
        return self.nodes[-1]

    def start(self, count: int, **settings: object) -> list[Node]:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(Node.start, [self.prepare(**settings) for _ in range(count)]))

    def close(self) -> None:
        for node in self.nodes:
            if hasattr(node, "process"):
                node.kill()
