"""The workflow that gets a job to a node. Temporal knows only the action id; the store knows the rest."""

from __future__ import annotations

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

SUPERVISE = "supervise"
HEARTBEAT_TIMEOUT = timedelta(seconds=5)
# These retries only look for a node; the store counts the job's attempts. When they run out, a dispatcher starts a
# new workflow.
_RETRIES = RetryPolicy(
    initial_interval=timedelta(seconds=0.2), maximum_interval=timedelta(seconds=1), maximum_attempts=60
)


@workflow.defn(name="crewledger-action", sandboxed=False)
class ActionWorkflow:
    """Runs from when its job is picked until the attempt ends. A job that waits holds nothing here."""

    def __init__(self) -> None:
        self._wanted = True

    @workflow.run
    async def run(self, action_id: str) -> None:
        while self._wanted:
            self._wanted = False
            await workflow.execute_activity(
                SUPERVISE,
                action_id,
                # The job's own timeout is kept in the store.
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRIES,
            )

    @workflow.signal
    def queued(self) -> None:
        """The job was queued again, perhaps just as its last activity was returning."""
        self._wanted = True
