"""Flows that wait. Each returns the time at which it went on. peer_server.py has the same as DBOS workflows."""

from __future__ import annotations

import time

from crewai.flow.flow import Flow, listen, start

from crewledger.flows import current_job


class Listening(Flow):
    _skip_auto_memory = True

    @start()
    def wait(self) -> None:
        current_job().wait_for("go")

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
        assert len(current_job().map("child", [{}] * count, concurrency=count)) == count

    @listen(wait)
    def go_on(self) -> float:
        return time.time()


class Child(Flow):
    _skip_auto_memory = True

    @start()
    def go_on(self) -> float:
        return time.time()


REGISTRY = {"listening": Listening, "sleeping": Sleeping, "parent": Parent, "child": Child}
