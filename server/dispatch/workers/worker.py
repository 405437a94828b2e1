"""A worker process: it runs the attempts that the server sends it, each on a thread, and dies with the server."""

from __future__ import annotations

import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from crewledger.flows import seams
from crewledger.flows.crew_files.shared_folders import TRAINING, require_shared
from crewledger.flows.engine.attempt import Attempt
from crewledger.flows.engine.scopes.control import GRACE_SECONDS, TAKEN, Control
from crewledger.flows.engine.scopes.slots import Slots
from crewledger.flows.model.errors import Refusal
from crewledger.flows.registry.entries import Registry
from crewledger.flows.runner.execution import execute
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import StoreError
from crewledger.server.dispatch.workers.baseline import Baseline
from crewledger.server.dispatch.workers.environments import Environments, JobEnvironment, current_environment
from crewledger.server.dispatch.workers.killing import kill_tree
from crewledger.server.dispatch.workers.messages import Ending, Order, Report
from crewledger.server.logs import configure_logging, current_action
from crewledger.server.settings import PREFIX, Settings

log = logging.getLogger("crewledger")

#: How long a shutdown gives a model call that is in flight to return.
_MODEL_GRACE_SECONDS = 2.0


def open_jobs(settings: Settings) -> Jobs:
    if settings.database_url:
        # The server renews its workers' leases, because a tool in a worker could delay a renewal.
        return Jobs.connect(settings.database_url, settings.state_dir, renew_leases=False)
    return Jobs.open(settings.state_dir)


def work(channel: socket.socket, output: list[Connection], settings: Settings) -> None:
    """The main function of a worker process."""
    os.setsid()
    channel.setblocking(True)
    channel.set_inheritable(False)
    # A handler, unlike an ignored signal, is not passed on to the programs that tools start.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=partial(_detach_child, channel))
    own_log = os.fdopen(os.dup(2), "w", errors="backslashreplace")
    for descriptor, pipe in enumerate(output, 1):
        with pipe:
            os.dup2(pipe.fileno(), descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    set_environment(settings)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    configure_logging(settings.log_format, own_log)
    _Worker(channel, settings).serve()


def set_environment(settings: Settings) -> None:
    """What the registry's code finds of the settings: the folders, and none of the secrets."""
    for secret in ("BEARER_TOKEN", "DATABASE_URL", "WEBHOOK_SECRET", "WEBHOOK_URL"):
        os.environ.pop(PREFIX + secret, None)
    os.environ[f"{PREFIX}STATE_DIR"] = str(settings.state_dir)
    os.environ[f"{PREFIX}TRAINING_DIR"] = str(settings.training_dir or "")


def _detach_child(channel: socket.socket) -> None:
    """A process that a job forks is no worker: it cannot speak to the server, and SIGTERM ends it."""
    if (descriptor := channel.detach()) >= 0:
        os.close(descriptor)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Worker:
    def __init__(self, channel: socket.socket, settings: Settings) -> None:
        self._channel, self._settings = channel, settings
        self._pid = os.getpid()
        self._baseline: Baseline | None = None
        self._sending = threading.Lock()
        self._attempts: dict[int, tuple[Attempt, JobEnvironment]] = {}
        self._environments = Environments(partial(self._send, "spent", "its jobs need different environments"))
        self._orders: SimpleQueue[list[Any]] = SimpleQueue()
        # Listening starts first, so that the server's death is noticed even while the registry is being imported.
        threading.Thread(target=self._listen, name="crewledger-orders", daemon=True).start()

    def serve(self) -> None:
        settings = self._settings
        self._environments.install()
        try:
            seams.install()
            from crewledger.flows.seams.required.console import silence

            silence()
            jobs = open_jobs(settings)
            registry = Registry.load(settings.registry)
            guided = any(entry.artifact for entry in registry.entries.values())
            if settings.training_dir and (guided or "train" in settings.allowed_operations):
                require_shared(jobs.ledger.database, TRAINING, settings.training_dir, claim=guided)
        except (Refusal, StoreError) as refusal:
            self._send("refused", str(refusal))
            return
        self._send("ready", {name: plan.model_dump(mode="json") for name, plan in registry.plans().items()})
        for order, ticket, action_id in iter(self._orders.get, None):
            if order == "run" and self._report_if_spent():
                self._send("ended", ticket)
            elif order == "run":
                self._begin(ticket, action_id, jobs, registry)
            elif running := self._attempts.get(ticket):
                self._obey(order, ticket, *running)

    def _begin(self, ticket: int, action_id: str, jobs: Jobs, registry: Registry) -> None:
        self._baseline = self._baseline or Baseline(self._settings.max_worker_growth_mb)
        environment = JobEnvironment()

        def on_held() -> None:
            self._environments.leave(environment)
            self._send("held", ticket)

        attempt = Attempt(
            jobs,
            action_id,
            control=Control(disposable=True),
            on_events=partial(self._send, "events", ticket),
            slots=Slots(1, partial(self._send, "borrow", ticket), partial(self._send, "give_back", ticket)),
            on_held=on_held,
            on_throttled=partial(self._send, "throttled", ticket),
            ask_for_slot=partial(self._send, "woken", ticket),
        )
        attempt.waiter.may_hold = self._settings.max_held_jobs > 0
        self._attempts[ticket] = attempt, environment
        # The copied context has what the registry set as it was imported, such as CrewAI's RAG configuration.
        threading.Thread(target=copy_context().run, args=(self._run, ticket, registry), daemon=True).start()

    def _obey(self, order: Order, ticket: int, attempt: Attempt, environment: JobEnvironment) -> None:
        if order == "lend":
            attempt.slots.lend()
        elif order == "go":
            with self._environments.lock:
                # The job may have been held again since it asked for the slot.
                if not attempt.waiter.held_since:
                    self._environments.enter(environment, attempt.waiter.grant_slot)
        elif order == "release":
            attempt.waiter.release()
        elif order == "park":
            attempt.control.draining = True
            threading.Thread(target=self._abandon_slow_models, args=(ticket, attempt), daemon=True).start()
        elif order == "stop":
            attempt.control.stop(TAKEN)
            threading.Thread(target=self._report_stop, args=(ticket, attempt, environment), daemon=True).start()
        attempt.waiter.nudge()

    def _run(self, ticket: int, registry: Registry) -> None:
        attempt, environment = self._attempts[ticket]
        current_action.set(attempt.action_id)
        current_environment.set(environment)
        self._environments.enter(environment, (turn := threading.Event()).set)
        turn.wait()
        ending: Ending = "broken"
        try:
            execute(attempt, registry)
            ending = "ended"
        except (Refusal, StoreError) as error:
            log.error("job %r could not be recorded: %s", attempt.action_id, error)
        except Exception:
            log.exception("job %r met a fault in crewledger", attempt.action_id)
        finally:
            del self._attempts[ticket]
            self._report_if_spent()
            self._environments.leave(environment)
            self._send(ending, ticket)

    def _report_if_spent(self) -> bool:
        """A worker that its jobs have changed finishes those, and takes no more."""
        if reason := self._baseline and self._baseline.difference():
            self._send("spent", reason)
        return bool(reason)

    def _report_stop(self, ticket: int, attempt: Attempt, environment: JobEnvironment) -> None:
        if attempt.control.wait_until_stopped(GRACE_SECONDS) == "abandoned":
            self._environments.leave(environment)
            self._send("abandoned", [ticket, attempt.owner])

    def _abandon_slow_models(self, ticket: int, attempt: Attempt) -> None:
        """A shutdown does not wait long for a model, since the next attempt can ask it again."""
        time.sleep(min(_MODEL_GRACE_SECONDS, self._settings.drain_seconds / 2))
        while not attempt.control.ended:
            if attempt.control.abandon_model_calls():
                self._send("abandoned", [ticket, attempt.owner])
                return
            time.sleep(0.05)

    def _send(self, report: Report, subject: Any) -> None:
        # In a forked child the lock may be held by a thread that is not there.
        if os.getpid() != self._pid:
            return
        with self._sending, suppress(OSError):
            self._channel.sendall(json.dumps([report, subject]).encode() + b"\n")

    def _listen(self) -> None:
        for order in self._read_orders():
            self._orders.put(order)
        kill_tree(os.getpid())

    def _read_orders(self) -> Iterator[list[Any]]:
        with suppress(OSError), self._channel.makefile("rb") as lines:
            yield from (json.loads(line) for line in lines if line.endswith(b"\n"))
