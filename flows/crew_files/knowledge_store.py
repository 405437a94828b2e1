"""One registry entry's knowledge, in a file that every worker opens. A chunk is embedded once, when first needed."""

from __future__ import annotations

import asyncio
import hashlib
import sqlite3
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from crewai.knowledge.storage.base_knowledge_storage import BaseKnowledgeStorage
from crewai.rag.types import SearchResult
from pydantic import Field

from crewledger.flows.model import gateway_json

Embed = Callable[[list[str]], Sequence[Any]]

#: The storage whose `Knowledge` is reading its sources. A source object may be shared by jobs that do so at once.
reading_sources: ContextVar[SharedKnowledge | None] = ContextVar("crewledger_reading_sources", default=None)

_BATCH = 100
_SCHEMA = """
CREATE TABLE IF NOT EXISTS chunks (
    collection TEXT NOT NULL, id TEXT NOT NULL, content TEXT NOT NULL, of_source INTEGER NOT NULL,
    PRIMARY KEY (collection, id)
);
CREATE TABLE IF NOT EXISTS vectors (
    collection TEXT NOT NULL, embedder TEXT NOT NULL, id TEXT NOT NULL, vector BLOB NOT NULL,
    PRIMARY KEY (collection, embedder, id)
);
"""


class SharedKnowledge(BaseKnowledgeStorage):
    path: Path
    collection_name: str
    #: Tells apart the vectors of different models.
    embedder_id: str
    make_embedder: Callable[[], Embed] = Field(exclude=True)
    #: The chunks of this storage's own sources, kept in memory so that another job's reset cannot remove them. If it
    #: has any, a search ignores other sources in the file, such as an old edition or another job's document.
    own_chunks: dict[str, str] | None = Field(default=None, exclude=True)

    def save(self, documents: list[str]) -> None:
        reader = reading_sources.get()
        storage, chunks = reader or self, {_id(text): text for text in map(gateway_json.text, documents)}
        with _transaction(storage.path) as connection:
            connection.executemany(
                "INSERT INTO chunks VALUES (?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET of_source = 0 WHERE of_source AND NOT excluded.of_source",
                [(storage.collection_name, key, text, reader is not None) for key, text in chunks.items()],
            )
        if reader and reader.own_chunks is not None:
            reader.own_chunks.update(chunks)

    def search(
        self,
        query: list[str],
        limit: int = 5,
        metadata_filter: dict[str, Any] | None = None,
        score_threshold: float = 0.6,
    ) -> list[SearchResult]:
        # Chunks have no metadata that a filter could match.
        if metadata_filter or not query or not (chunks := self._chunks()):
            return []
        embed = self.make_embedder()
        vectors, wanted = self._vectors(chunks, embed), _unit(embed([" ".join(query)])[0])
        # Cosine similarity on the scale of 0 to 1 that CrewAI's default store gives.
        scores = np.clip((np.stack([vectors[key] for key in chunks]) @ wanted + 1) / 2, 0, 1)
        best = sorted(zip(scores.tolist(), chunks, strict=True), key=lambda pair: -pair[0])[:limit]
        return [
            {"id": key, "content": chunks[key], "metadata": {}, "score": score}
            for score, key in best
            if score >= score_threshold
        ]

    def reset(self) -> None:
        erase(self.path, self.collection_name)
        if self.own_chunks:
            self.own_chunks.clear()

    async def asave(self, documents: list[str]) -> None:
        await asyncio.to_thread(self.save, documents)

    async def asearch(self, *args: Any, **kwargs: Any) -> list[SearchResult]:
        return await asyncio.to_thread(self.search, *args, **kwargs)

    async def areset(self) -> None:
        await asyncio.to_thread(self.reset)

    def _chunks(self) -> dict[str, str]:
        with _transaction(self.path) as connection:
            sql = "SELECT id, content FROM chunks WHERE collection = ? AND (? OR NOT of_source) ORDER BY id"
            stored = dict(connection.execute(sql, [self.collection_name, self.own_chunks is None]))
        return stored | (self.own_chunks or {})

    def _vectors(self, chunks: dict[str, str], embed: Embed) -> dict[str, Any]:
        place = (self.collection_name, self.embedder_id)
        with _transaction(self.path) as connection:
            rows = connection.execute("SELECT id, vector FROM vectors WHERE collection = ? AND embedder = ?", place)
            vectors = {key: np.frombuffer(vector, np.float32) for key, vector in rows if key in chunks}
        missing = [key for key in chunks if key not in vectors]
        for start in range(0, len(missing), _BATCH):
            keys = missing[start : start + _BATCH]
            vectors.update(zip(keys, map(_unit, embed([chunks[key] for key in keys])), strict=True))
            with _transaction(self.path) as connection:
                connection.executemany(
                    "INSERT OR IGNORE INTO vectors VALUES (?, ?, ?, ?)",
                    [(*place, key, vectors[key].tobytes()) for key in keys],
                )
        return vectors


def erase(path: Path, collection: str | None = None) -> None:
    with _transaction(path) as connection:
        connection.execute("PRAGMA secure_delete = ON")
        for table in ("chunks", "vectors"):
            connection.execute(f"DELETE FROM {table} WHERE collection = COALESCE(?, collection)", [collection])


@contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=60, isolation_level="IMMEDIATE")) as connection:
        connection.executescript(_SCHEMA)
        with connection:
            yield connection


def _id(text: str) -> str:
    return str(uuid.UUID(bytes=hashlib.sha256(text.encode()).digest()[:16]))


def _unit(vector: Any) -> Any:
    array = np.asarray(vector, np.float32)
    return array / (np.linalg.norm(array) or np.float32(1))
