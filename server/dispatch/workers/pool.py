"""The worker processes, as the server sees them."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from crewledger.flows.model.errors import RegistryError
from crewledger.flows.model.plans import CrewPlan
from crewledger.server.dispatch.workers.fork_server import processes
from crewledger.server.dispatch.workers.killing import kill_tree
from crewledger.server.dispatch.workers.messages import Ending, Order
from crewledger.server.dispatch.workers.output_relay import OutputRelay
from crewledger.server.dispatch.workers.reaper import Reaper
from crewledger.server.dispatch.workers.worker import work
from crewledger.server.settings import Settings

log = logging.getLogger("crewledger")

_tickets = itertools.count()


@dataclass(eq=False)
class Assignment:
    """One attempt on one worker."""

    worker: Worker
    action_id: str
    on_events: Callable[[], None]
    #: Told "borrow", "give_back", "held", "throttled" or "woken".
    on_slots: Callable[[str], None] = lambda _: None
    ticket: int = field(default_factory=lambda: next(_tickets))
    ending: asyncio.Future[Ending] = field(default_factory=asyncio.Future)
    #: Whether it was told to stop, and has not done so in time.
    overstayed: bool = False
    #: The attempt's owner token, which comes with the report "abandoned".
    owner: str | None = None
    #: Whether its job waits in place for a person.
    held: bool = False

    def order(self, order: Order) -> None:
        self.worker.send(order, self.ticket, self.action_id)


class Worker:
    def __init__(self, settings: Settings, on_pid: Callable[[], None], plans: dict[str, CrewPlan]) -> None:
        self.assignments: dict[int, Assignment] = {}
        #: A retired worker takes no more jobs, and is killed as soon as no healthy job is on it.
        self.retired = False
        self.crews: list[str] | None = None
        self.refusal = "a worker died while loading the registry"
        self.answered = asyncio.Event()
        self.pid: int | None = None
        self.output = OutputRelay(settings.max_printed_mb)
        self._on_pid, self._plans = on_pid, plans
        self._killed = False
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []
        self.life = asyncio.create_task(self._live(settings))

    def send(self, *message: Any) -> None:
        self._unsent.append(json.dumps(message).encode() + b"\n")
        self._flush()

    def retire(self) -> None:
        self.retired = True
        others = [assignment for assignment in self.assignments.values() if not assignment.overstayed]
        # Held jobs do not keep alive a worker whose tool will not stop, because they may wait for days.
        if not others or (len(others) < len(self.assignments) and all(assignment.held for assignment in others)):
            self.kill()

    def kill(self) -> None:
        self.retired = self._killed = True
        if self.pid:
            kill_tree(self.pid)

    async def _live(self, settings: Settings) -> None:
        loop = asyncio.get_running_loop()
        try:
            ours, theirs = socket.socketpair()
            with ours:
                with theirs, self.output.pipe_to(1) as stdout, self.output.pipe_to(2) as stderr:
                    arguments = (theirs, [stdout, stderr], settings)
                    process = processes.Process(target=work, args=arguments, name="crewledger-worker")
                    await asyncio.to_thread(process.start)
                self.pid = process.pid
                self._on_pid()
                if self._killed:
                    self.kill()
                reader, self._writer = await asyncio.open_connection(sock=ours, limit=1 << 24)
                self._flush()
                listening = asyncio.create_task(self._listen(reader))
                exited = asyncio.Event()
                loop.add_reader(process.sentinel, exited.set)
                await exited.wait()
                loop.remove_reader(process.sentinel)
                # Programs that its tools started may still hold its locks and its end of the channel.
                self.kill()
                await asyncio.wait([listening], timeout=1)
                self._writer.close()
                process.join()
                process.close()
                await asyncio.to_thread(self.output.finish)
        except (OSError, EOFError) as error:
            self.refusal = f"cannot start a worker: {error}"
        finally:
            self.pid, self._writer, self.retired = None, None, True
            self._on_pid()
            self.answered.set()
            if self.crews is None and self.assignments:
                log.error("%s", self.refusal)
            for ticket in list(self.assignments):
                self._end(ticket, "failed_to_start" if self.crews is None else "died")

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                report, subject = json.loads(line)
                if report == "ready":
                    self.crews = list(subject)
                    self._plans.update({name: CrewPlan.model_validate(plan) for name, plan in subject.items()})
                    self.answered.set()
                elif report == "refused":
                    self.refusal = subject
                    self.kill()
                elif report == "spent":
                    if not self.retired:
                        log.info("a worker is replaced, as %s", subject)
                    self.retire()
                elif report in ("borrow", "give_back", "held", "throttled", "woken"):
                    if assignment := self.assignments.get(subject):
                        assignment.on_slots(report)
                elif report == "abandoned":
                    ticket, owner = subject
                    if assignment := self.assignments.get(ticket):
                        assignment.owner = owner
                    self._end(ticket, report)
                elif report != "events":
                    self._end(subject, report)
                elif assignment := self.assignments.get(subject):
                    assignment.on_events()

    def _end(self, ticket: int, ending: Ending) -> None:
        if assignment := self.assignments.pop(ticket, None):
            if not assignment.ending.cancelled():
                assignment.ending.set_result(ending)
            if self.retired or ending == "abandoned":
                self.retire()

    def _flush(self) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.writelines(self._unsent)
            self._unsent.clear()


def _load(worker: Worker) -> tuple[int, int]:
    return sum(not assignment.held for assignment in worker.assignments.values()), len(worker.assignments)


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        #: By crew, as the newest worker found them in the registry.
        self.plans: dict[str, CrewPlan] = {}
        self._workers: list[Worker] = []
        self._reaper = Reaper()

    async def start(self) -> None:
        """Start the first worker, and wait until it has loaded the registry."""
        worker = self._spawn()
        try:
            await worker.answered.wait()
        finally:
            if worker.crews is None:
                await self.close()
        if worker.crews is None:
            raise RegistryError(worker.refusal)

    def assign(self, action_id: str, on_events: Callable[[], None]) -> Assignment:
        """A job has a worker to itself up to the limit on workers, and beyond that shares the least busy one."""
        usable = [worker for worker in self._workers if not worker.retired]
        worker = min(usable, key=_load, default=None)
        if worker is None or (worker.assignments and len(usable) < self._settings.workers):
            worker = self._spawn()
        assignment = Assignment(worker, action_id, on_events)
        worker.assignments[assignment.ticket] = assignment
        worker.output.renew(action_id)
        assignment.order("run")
        return assignment

    async def close(self) -> None:
        workers = list(self._workers)
        for worker in workers:
            worker.kill()
        await asyncio.gather(*(worker.life for worker in workers))
        self._reaper.close()

    def _spawn(self) -> Worker:
        worker = Worker(self._settings, self._tell_reaper, self.plans)
        self._workers.append(worker)
        worker.life.add_done_callback(lambda _: self._workers.remove(worker))
        return worker

    def _tell_reaper(self) -> None:
        self._reaper.watch(worker.pid for worker in self._workers if worker.pid)
