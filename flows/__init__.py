"""Durable crews and Flows. Importing this does not import CrewAI; running a job does."""

from crewledger.flows.authority.policy import Policy
from crewledger.flows.declarations import effect, idempotency_key, read_only, resumable
from crewledger.flows.errors import Conflict, InvalidRequest, NoRunInScope, RegistryError, UnknownId
from crewledger.flows.job import Job
from crewledger.flows.registry import Entry
from crewledger.flows.replay.contact import databases as _databases
from crewledger.flows.runtime import Runtime
from crewledger.receipts.codec import register_type

# A SQLite connection can only be watched from its start, and programs open theirs at import.
_databases.install()

__all__ = [
    "Conflict",
    "Entry",
    "InvalidRequest",
    "Job",
    "NoRunInScope",
    "Policy",
    "RegistryError",
    "Runtime",
    "UnknownId",
    "effect",
    "idempotency_key",
    "read_only",
    "register_type",
    "resumable",
]
