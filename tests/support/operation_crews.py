"""A registry for the operations other than `run`: crews with knowledge, memory, feedback and an artifact."""

from __future__ import annotations

import re
import zlib
from contextvars import ContextVar
from importlib.metadata import version

from crewai import Agent, Crew, Task
from crewai.flow import Flow, start
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.memory.unified_memory import Memory
from crewai.rag.embeddings.providers.custom.embedding_callable import CustomEmbeddingFunction

from crewledger.flows import Entry
from support import stock_crews
from support.stock_crews import clerk, crew_of, effect

BASES = [CustomEmbeddingFunction]
if version("crewai") == "1.15.30":
    # This release takes a custom embedder only if it is one of Chroma's too.
    from chromadb.api.types import EmbeddingFunction

    BASES.append(EmbeddingFunction)


class WordCounts(*BASES):
    """A local embedder. A word such as `gate:x` is reported to the world, where a test can hold it."""

    def __init__(self, **_: object) -> None:
        pass

    def __call__(self, input: list[str]) -> list[list[float]]:
        vectors = [[0.0] * 256 for _ in input]
        for vector, text in zip(vectors, input, strict=True):
            for gate in re.findall(r"gate:(\w+)", text):
                effect(gate)
            for word in re.findall(r"\w+", text.lower()):
                vector[zlib.crc32(word.encode()) % 256] += 1
        return vectors


EMBEDDER = {"provider": "custom", "config": {"embedding_callable": WordCounts}}


def crew_with(agent: Agent | None = None, **options: object) -> Crew:
    agent = agent or clerk()
    return Crew(agents=[agent], tasks=[Task(description="{a}", expected_output="Text", agent=agent)], **options)


def knowing(*facts: str) -> Crew:
    return crew_with(knowledge_sources=[StringKnowledgeSource(content=fact) for fact in facts], embedder=EMBEDDER)


def reviewed() -> Crew:
    crew = crew_of("{a}")
    crew.tasks[0].human_input = True
    return crew


class Impatient(Flow):
    @start()
    def offer(self) -> str:
        return self.ask("Anyone?", timeout=0.2) or "nobody"


SET_AT_IMPORT: ContextVar[str] = ContextVar("set_at_import", default="lost")
SET_AT_IMPORT.set("kept")


class Configured(Flow):
    @start()
    def read(self) -> str:
        return SET_AT_IMPORT.get()


class GatedMemory:
    """A memory backend whose reset is reported to the world."""

    def reset(self, scope_prefix: str | None = None) -> None:
        effect("memory-reset")


def gated_memory() -> Crew:
    return crew_with(memory=Memory(storage=GatedMemory()))


def crews() -> dict[str, object]:
    return {
        **stock_crews.crews(),
        "coached": Entry(lambda: crew_of("{a}"), feedback=lambda task, answer: "shorter"),
        "reviewed": reviewed,
        "configured": Configured,
        "impatient": Impatient,
        "library": lambda: knowing("Otters hold hands while they sleep"),
        "forgetful": gated_memory,
    }
