"""What a principal may reach, and what a process is willing to run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from crewledger.flows.model.addresses import require_allowed
from crewledger.flows.model.errors import Conflict, Forbidden, QueueFull, UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import Principal, Role
from crewledger.flows.model.request import Request
from crewledger.flows.store.stores import Stores

#: For each kind of id, what it names and how to find the crew that this belongs to.
OWNED_BY_A_CREW: dict[str, tuple[str, Callable[[Stores, str], str | None]]] = {
    "crew_id": ("crew", lambda _, crew_id: crew_id),
    "action_id": ("job", lambda stores, action_id: stores.states.crew_of("action_id", action_id)),
    "state_id": ("Flow state", lambda stores, state_id: stores.states.crew_of("state_id", state_id)),
    "receipt_id": ("receipt", lambda stores, receipt_id: stores.ledger.get(receipt_id).crew_id),
    "approval_id": ("approval", lambda stores, approval_id: stores.ledger.approvals.get(approval_id).crew_id),
}

#: Over all its concurrency keys, a caller may queue so many times `max_queued_jobs`.
_FULL_KEYS_PER_CALLER = 10


@dataclass(frozen=True)
class Offer:
    """What a process accepts jobs for. None is no limit."""

    crews: Collection[str] | None = None
    operations: Collection[str] | None = None
    #: The models that the `test` operation may be scored by.
    eval_llms: Collection[str] | None = None
    #: For each crew, caller and concurrency key.
    max_queued_jobs: int | None = None
    #: Where a request may have its webhooks sent.
    webhook_hosts: Collection[str] | None = None

    def require_receiver(self, url: str, name: str) -> None:
        require_allowed(url, self.webhook_hosts, name)

    def require_crew(self, who: Principal, crew_id: str) -> None:
        if (self.crews is not None and crew_id not in self.crews) or not who.reaches(crew_id):
            raise UnknownId(f"no crew has the id {crew_id!r}")

    def require_operation(self, operation: str) -> None:
        if self.operations is not None and operation not in self.operations:
            raise Forbidden(f"the operation {operation} is off; AIP_CREWAI_ALLOWED_OPERATIONS turns it on")

    def require_startable(self, who: Principal, request: Request) -> None:
        self.require_operation(request.operation)
        if request.operation == "test" and self.eval_llms and request.input["eval_llm"] not in self.eval_llms:
            raise Forbidden(f"this eval_llm is off; AIP_CREWAI_ALLOWED_EVAL_LLMS allows {', '.join(self.eval_llms)}")
        self.require_crew(who, request.crew_id)
        _require_own_operation(who, request.operation)
        for name, url in request.receivers().items():
            self.require_receiver(url, name)

    def require_runnable(self, who: Principal, job: JobState) -> None:
        if self.crews is not None and job.crew_id not in self.crews:
            raise Conflict(f"the crew {job.crew_id!r} of this job is not in this server's registry")
        self.require_operation(job.operation)
        _require_own_operation(who, job.operation)

    def require_room(
        self, stores: Stores, who: Principal, crew_id: str, key: str | None, action_id: str | None
    ) -> None:
        """Refuse a new job of a customer whose queue is full. A request that is sent again still gets its job."""
        if not (most := self.max_queued_jobs) or not stores.queue.has_queued(most, crew_id, who.name):
            return
        if stores.queue.has_queued(most, crew_id, who.name, key or ""):
            full = f"{most} jobs of crew {crew_id!r} queued{' with this concurrency_key' if key else ''}"
        elif stores.queue.has_queued(most := most * _FULL_KEYS_PER_CALLER, crew_id, who.name):
            full = f"{most} jobs of crew {crew_id!r} queued over all concurrency keys"
        else:
            return
        if not (action_id and stores.states.crew_of("action_id", action_id)):
            raise QueueFull(
                f"{who.name!r} has {full}, so this one was not stored; send it again later, "
                "or raise AIP_CREWAI_MAX_QUEUED_JOBS"
            )


def require_role(who: Principal, roles: Sequence[Role], *, all_crews: bool = False) -> None:
    if set(roles).isdisjoint(who.roles):
        raise Forbidden(f"this needs the {' or '.join(roles)} role, which {who.name!r} does not hold")
    if all_crews and who.crews is not None:
        raise Forbidden(f"this concerns every crew, and {who.name!r} is limited to some")


def require_own(stores: Stores, who: Principal, **ids: str) -> None:
    """What belongs to another crew is refused in the same words as what does not exist."""
    for kind, value in ids.items() if who.crews is not None else ():
        what, crew_of = OWNED_BY_A_CREW[kind]
        with suppress(LookupError):
            if who.reaches(crew_of(stores, value)):
                continue
        raise UnknownId(f"no {what} has the id {value[:300]!r}")


def require_own_states(stores: Stores, who: Principal, request: Request) -> None:
    """A Flow loads the state that its input `id` names, and Flows under `@persist` share one file by default."""
    if who.crews is None:
        return
    for inputs in request.input["inputs"] if request.operation == "batch_run" else [request.input]:
        state_id = str(inputs.get("id", ""))
        if (owner := stores.states.crew_of("state_id", state_id)) and not who.reaches(owner):
            raise UnknownId(f"no Flow state has the id {state_id[:300]!r}")


def _require_own_operation(who: Principal, operation: str) -> None:
    if who.crews is not None and operation == "train":
        raise Forbidden(f"train writes artifacts that any crew may follow, and {who.name!r} is limited to some")
