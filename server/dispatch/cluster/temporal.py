"""This node's connection to Temporal: it starts workflows, polls for activities, and goes on through an outage."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from crewledger.server.dispatch.cluster.workflow import ActionWorkflow
from crewledger.server.settings import BadSetting

log = logging.getLogger("crewledger")

_CALL_TIMEOUT = timedelta(seconds=3)
_RETRY_SECONDS = 0.5
_SENDERS = 8


async def connect(address: str) -> Client:
    """The namespace, TLS and an API key come from Temporal's own TEMPORAL_ variables."""
    # The SDK's own log would repeat each failed poll of an outage.
    quiet = LoggingConfig(filter=TelemetryFilter(core_level="ERROR", other_level="ERROR"))
    try:
        options = ClientConfig.load_client_connect_config(disable_file=True)
        options["target_host"] = address
        # Temporal Cloud refuses an API key on a call that names no namespace. The SDK names none on a health check.
        namespace = options.setdefault("namespace", "default")
        options["rpc_metadata"] = {"temporal-namespace": namespace, **options.get("rpc_metadata", {})}
        connecting = Client.connect(**options, runtime=Runtime(telemetry=TelemetryConfig(logging=quiet)))
        client = await asyncio.wait_for(connecting, 15)
        request = DescribeNamespaceRequest(namespace=client.namespace)
        await asyncio.wait_for(client.workflow_service.describe_namespace(request), 5)
    except (RuntimeError, ValueError, RPCError, asyncio.TimeoutError) as error:
        reason = " ".join(str(error).split()) or "no answer"
        raise BadSetting("TEMPORAL_ADDRESS", f"is unusable: cannot reach Temporal at {address}: {reason}") from None
    return client


class Temporal:
    def __init__(self, client: Client, store_id: str) -> None:
        self._client, self._store_id = client, store_id
        # Stores that share a Temporal namespace never see each other's jobs.
        self._task_queue = f"crewledger-{store_id}"
        #: Action ids, and whether a workflow that is running must be told as well.
        self._outbox: asyncio.Queue[tuple[str, bool]] = asyncio.Queue()
        self._senders = [asyncio.create_task(self._keep_sending()) for _ in range(_SENDERS)]
        self._stop = asyncio.Event()
        self._unreachable = False

    async def reachable(self) -> bool:
        with suppress(RPCError):
            return await self._client.service_client.check_health(timeout=_CALL_TIMEOUT)
        return False

    @property
    def is_behind(self) -> bool:
        return not self._outbox.empty()

    def offer(self, action_id: str, *, again: bool) -> None:
        """Give the job a workflow if it has none. `again` is for a job whose last workflow may be just ending."""
        self._outbox.put_nowait((action_id, again))

    def start_working(self, supervise: Callable[[str], Awaitable[None]], slots: int) -> None:
        self._working = asyncio.create_task(self._keep_working(supervise, slots))

    def stop_working(self) -> None:
        """Take no more activities. Those in hand go on."""
        self._stop.set()

    async def close(self) -> None:
        """Finish the activities and starts in hand. If Temporal is down, other nodes find those jobs in the store."""
        sent = asyncio.create_task(self._outbox.join())
        await asyncio.wait([self._working, sent], timeout=_CALL_TIMEOUT.total_seconds())
        for task in (self._working, sent, *self._senders):
            task.cancel()

    async def _keep_sending(self) -> None:
        while True:
            await self._start(*await self._outbox.get())
            self._outbox.task_done()

    async def _start(self, action_id: str, signal: bool) -> None:
        """A start that fails is not retried here. The job stays queued, and so is picked again."""
        digest = hashlib.sha256(f"{self._store_id} {action_id}".encode()).hexdigest()
        try:
            await self._client.start_workflow(
                ActionWorkflow.run,
                action_id,
                id=f"{action_id[:128]}:{digest[:24]}",
                task_queue=self._task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal="queued" if signal else None,
                task_timeout=timedelta(seconds=5),
                rpc_timeout=_CALL_TIMEOUT,
            )
        except RPCError as error:
            if not self._unreachable:
                log.error("Temporal takes no workflows (%s); jobs stay queued until it does", error.status.name)
            self._unreachable = True
        else:
            self._unreachable = False

    async def _keep_working(self, supervise: Callable[[str], Awaitable[None]], slots: int) -> None:
        while not self._stop.is_set():
            worker = Worker(
                self._client,
                task_queue=self._task_queue,
                workflows=[ActionWorkflow],
                activities=[supervise],
                max_concurrent_activities=slots,
                # A cached workflow would wait for this node after its death, and each open poll of a frozen node
                # swallows one task until that times out.
                max_cached_workflows=0,
                activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
                workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
                disable_eager_activity_execution=True,
                max_heartbeat_throttle_interval=timedelta(seconds=1),
                graceful_shutdown_timeout=timedelta(hours=2),
            )
            running, stopping = asyncio.create_task(worker.run()), asyncio.create_task(self._stop.wait())
            await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
            stopping.cancel()
            if running.done():
                log.error("polling Temporal failed, and starts again: %s", running.exception())
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await worker.shutdown()
