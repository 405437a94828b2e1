"""Flows that wait, and return the time at which they went on. peer_server.py has the same as DBOS workflows."""

from __future__ import annotations

import time

from crewai.flow.flow import Flow, listen, start

from crewledger.flows import current_job


class Listening(Flow):
    _skip_auto_memory = True

    @start()
    def wait(self) -> None:
        assert current_job().wait_for("go") == {"word": "now"}

    @listen(wait)
    def go_on(self) -> float:
        return time.time()


class Sleeping(Flow):
    _skip_auto_memory = True

    @start()
    def wait(self) -> None:
        current_job().sleep(self.state["number"])

    @listen(wait)
    def go_on(self) -> float:
        return time.time()


class Parent(Flow):
    _skip_auto_memory = True

    @start()
    def wait(self) -> None:
        count = self.state["number"]
        outputs = current_job().map("child", [{"number": number} for number in range(count)], concurrency=count)
        assert [int(output["raw"]) for output in outputs] == list(range(count))

    @listen(wait)
    def go_on(self) -> float:
        return time.time()


class Child(Flow):
    _skip_auto_memory = True

    @start()
    def echo(self) -> int:
        return int(self.state["number"])


REGISTRY = {"listening": Listening, "sleeping": Sleeping, "parent": Parent, "child": Child}
