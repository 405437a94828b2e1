"""CrewAI's live objects are pydantic models that reach a provider key, so the codec must not store them."""

from crewai import Crew, Task
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.agents.cache.cache_handler import CacheHandler
from crewai.flow.runtime import Flow
from crewai.knowledge.knowledge import Knowledge
from crewai.llms.base_llm import BaseLLM
from crewai.memory.unified_memory import Memory
from crewai.tools import BaseTool

from crewledger.receipts.codec import NEVER_STORED


def install() -> None:
    NEVER_STORED.update((BaseAgent, BaseLLM, BaseTool, CacheHandler, Crew, Flow, Knowledge, Memory, Task))
