"""Durable crews and Flows. Each name is imported on first use, and only running a job imports CrewAI."""

from importlib import import_module
from typing import TYPE_CHECKING

from crewledger.flows.engine.contact import databases as _databases

if TYPE_CHECKING:
    from crewledger.flows.api.following import JobEvent
    from crewledger.flows.api.server_errors import ServerUnavailable
    from crewledger.flows.client import Client
    from crewledger.flows.current import current_job
    from crewledger.flows.declarations import effect, idempotency_key, read_only, resumable
    from crewledger.flows.engine.memory.transient import transient
    from crewledger.flows.model.children import ChildFailed
    from crewledger.flows.model.errors import (
        Conflict,
        Forbidden,
        InvalidRequest,
        NoRunInScope,
        QueueFull,
        RegistryError,
        Rejected,
        UnknownId,
    )
    from crewledger.flows.model.policy import Policy
    from crewledger.flows.model.retry import Retry
    from crewledger.flows.model.schedule import Schedule
    from crewledger.flows.model.views import Job
    from crewledger.flows.registry.entries import Entry
    from crewledger.flows.runtime import Runtime
    from crewledger.flows.script.errors import JobStopped, NeedsAnswer, NeedsReview
    from crewledger.flows.script.kickoff import durable
    from crewledger.receipts.codec import register_type

# A SQLite connection can only be watched from its start, and programs open theirs at import.
_databases.install()

__all__ = [
    "ChildFailed",
    "Client",
    "Conflict",
    "Entry",
    "Forbidden",
    "InvalidRequest",
    "Job",
    "JobEvent",
    "JobStopped",
    "NeedsAnswer",
    "NeedsReview",
    "NoRunInScope",
    "Policy",
    "QueueFull",
    "RegistryError",
    "Rejected",
    "Retry",
    "Runtime",
    "Schedule",
    "ServerUnavailable",
    "UnknownId",
    "current_job",
    "durable",
    "effect",
    "idempotency_key",
    "read_only",
    "register_type",
    "resumable",
    "transient",
]
_MODULES = {
    ".api.following": ("JobEvent",),
    ".api.server_errors": ("ServerUnavailable",),
    ".client": ("Client",),
    ".current": ("current_job",),
    ".declarations": ("effect", "idempotency_key", "read_only", "resumable"),
    ".model.children": ("ChildFailed",),
    ".model.errors": (
        "Conflict",
        "Forbidden",
        "InvalidRequest",
        "NoRunInScope",
        "QueueFull",
        "RegistryError",
        "Rejected",
        "UnknownId",
    ),
    ".model.views": ("Job",),
    ".model.policy": ("Policy",),
    ".model.retry": ("Retry",),
    ".model.schedule": ("Schedule",),
    ".registry.entries": ("Entry",),
    ".engine.memory.transient": ("transient",),
    ".runtime": ("Runtime",),
    ".script.errors": ("JobStopped", "NeedsAnswer", "NeedsReview"),
    ".script.kickoff": ("durable",),
    "crewledger.receipts.codec": ("register_type",),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(module, __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
