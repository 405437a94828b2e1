"""CrewAI's default knowledge store suits one process, and mixes all its crews. In a job each crew has its own."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from crewai import Crew
from crewai.knowledge.knowledge import Knowledge
from crewai.knowledge.storage import factory
from crewai.knowledge.storage.knowledge_storage import KnowledgeStorage
from crewai.rag.embeddings.factory import build_embedder
from pydantic import BaseModel

from crewledger.flows.crew_files.crew_storage import folder_of
from crewledger.flows.crew_files.knowledge_store import Embed, SharedKnowledge, erase, reading_sources
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams import moved_names
from crewledger.flows.seams.features.recall import record_result
from crewledger.flows.seams.patching import around, instead
from crewledger.flows.seams.required.crews import store_adopters
from crewledger.receipts.support.procedure import Procedure

_SECRET = re.compile("key|token|secret|credential|password|session")


def install() -> None:
    Crew.create_crew_knowledge  # noqa: B018
    moved_names.default_embedder(), moved_names.active_rag_config()
    instead(factory, "resolve_knowledge_storage", _resolve)
    around(Knowledge, ("add_sources", "aadd_sources"), _read_sources)
    around(Knowledge, ("query", "aquery"), record_result)
    store_adopters.append(_adopt)


def erase_knowledge(crew_id: str) -> None:
    erase(_file_of(crew_id))


def _adopt(crew: Any) -> None:
    """A crew that was made at import, outside any job, has read its sources into the collection of all crews."""
    if not isinstance(crew, Crew) or not crew.knowledge_sources:
        return
    stock = type(getattr(crew.knowledge, "storage", None)) is KnowledgeStorage
    if stock and moved_names.uses_default_store(moved_names.active_rag_config(), crew.embedder):
        # Reading a source adds to its chunks.
        crew.knowledge_sources = [each.model_copy(update={"chunks": [*each.chunks]}) for each in crew.knowledge_sources]
        crew.create_crew_knowledge()  # type: ignore[operator]


def _resolve(scope: Scope, original: Callable[..., Any], embedder: Any, collection_name: str | None) -> Any:
    config = moved_names.active_rag_config()
    if (own := original(embedder, collection_name)) is not None or not moved_names.uses_default_store(config, embedder):
        return own
    make: Callable[[], Embed] = partial(build_embedder, embedder) if embedder else moved_names.default_embedder()
    if config and not embedder:
        embedder = config.embedding_function
        make = lambda: partial(moved_names.embed_with, config)  # noqa: E731
    return SharedKnowledge(
        path=_file_of(scope.run.job.crew_id),
        collection_name=collection_name or "",
        embedder_id=hashlib.sha256(json.dumps(_identity(embedder), sort_keys=True).encode()).hexdigest(),
        make_embedder=make,
    )


def _identity(spec: Any) -> Any:
    """Identifies an embedding model, in a way that is the same in every process and leaves out its credentials."""
    if isinstance(spec, BaseModel):
        return [_identity(type(spec)), _identity(dict(spec))]
    if isinstance(spec, dict):
        return {str(name): _identity(value) for name, value in spec.items() if not _SECRET.search(str(name))}
    if spec is None or isinstance(spec, str | int | float):
        return spec
    return getattr(spec, "__qualname__", type(spec).__qualname__)


def _read_sources(_: Scope, original: Callable[..., Any], knowledge: Knowledge) -> Procedure[Any]:
    storage = knowledge.storage if isinstance(knowledge.storage, SharedKnowledge) else None
    if storage and knowledge.sources:
        storage.own_chunks = storage.own_chunks or {}
    token = reading_sources.set(storage)
    try:
        return (yield partial(original, knowledge))
    finally:
        reading_sources.reset(token)


def _file_of(crew_id: str) -> Path:
    return folder_of(crew_id) / "knowledge.sqlite3"
