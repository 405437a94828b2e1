"""A registry of jobs that wait in their worker, or leave it worse than they found it."""

from __future__ import annotations

import multiprocessing
import os
import resource
import socket
import subprocess
import sys
import time

from crewai import Crew, Task
from crewai.flow.flow import Flow, start

from crewledger.flows import effect
from support import stock_crews

_kept: list[bytes] = []


@effect(approval=True)
def pay(name: str) -> str:
    return stock_crews.effect(name)


class Posts(Flow):
    """Posts to a chat, and then asks for an answer or an approval."""

    @start()
    def work(self) -> str | None:
        tag = self.state["tag"]
        stock_crews.effect(f"{tag}-post")
        answer = pay(tag) if self.state.get("gated") else self.ask("Refund?")
        stock_crews.effect(f"{tag}-after")
        return answer


def _fork_and_exit(*_: object) -> None:
    if not (child := os.fork()):
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def _terminate_a_child() -> None:
    context = multiprocessing.get_context("fork")
    began = context.Event()
    (child := context.Process(target=lambda: (began.set(), time.sleep(600)))).start()
    began.wait()
    child.terminate()
    child.join()


_DEEDS = {
    "nothing": lambda: None,
    "environment": lambda: os.environ.update(TENANT="acme"),
    "directory": lambda: os.chdir("/"),
    "stdout": lambda: sys.stdout.close(),
    "descriptor": lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 1),
    "memory": lambda: _kept.append(b"x" * 200_000_000),
    "timeout": lambda: socket.setdefaulttimeout(300),
    "umask": lambda: os.umask(0o027),
    "limit": lambda: resource.setrlimit(resource.RLIMIT_CPU, (3600, 3600)),
    "terminate": _terminate_a_child,
    "print": lambda: [print("noise " * 200) for _ in range(5000)],
    "program": lambda: subprocess.run("yes noise | head -c 6000000 >&2", shell=True, check=True),
}


class Unruly(Flow):
    @start()
    def work(self) -> dict[str, object]:
        print(f"said by {self.state['tag']}")
        found = {"pid": os.getpid(), "tenant": os.environ.get("TENANT"), "directory": os.getcwd()}
        _DEEDS[self.state["deed"]]()
        stock_crews.effect(self.state["tag"])
        return found


class Moves(Flow):
    """Takes on a tenant if it is given one, and tells what it sees after an effect or a question."""

    @start()
    def work(self) -> list[str | None]:
        stock_crews.effect(f"{self.state['tag']}-began")
        if folder := self.state.get("folder"):
            os.environ["TENANT"] = self.state["tag"]
            os.chdir(folder)
        if self.state.get("asks"):
            self.ask("Go on?")
        stock_crews.effect(self.state["tag"])
        in_a_child = subprocess.check_output('echo "$TENANT"', shell=True, text=True).strip()
        return [os.environ.get("TENANT", ""), in_a_child, os.getcwd(), str(os.getpid())]


class Drafts(Flow):
    """Asks a model from a step, which may have posted first."""

    @start()
    def work(self) -> str:
        if self.state.get("posts"):
            stock_crews.effect(self.state["posts"])
        return stock_crews.crew_of("{a}").kickoff({"a": self.state["a"]}).raw


def forking() -> Crew:
    task = Task(description="{a}", expected_output="Text", agent=(clerk := stock_crews.clerk()))
    return Crew(agents=[clerk], tasks=[task], after_kickoff_callbacks=[lambda output: _fork_and_exit() or output])


crews = {"posts": Posts, "unruly": Unruly, "moves": Moves, "drafts": Drafts, "forking": forking}
crews["one"] = stock_crews.crews()["one"]
