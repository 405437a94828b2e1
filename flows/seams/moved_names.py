"""What differs between the supported releases of CrewAI. No seam asks which release it is on.

- The default store for knowledge is Chroma in 1.15.30, and Qdrant from 1.15.44.
- 1.15.56 speaks MCP through a session class of its own, and so allows any version of the `mcp` package beside it.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from crewai_core.paths import db_storage_path

from crewledger.flows.seams.patching import module_exists

#: The module and the class of each session through which a tool of an MCP server may be called.
MCP_SESSIONS = {"mcp.client.session": "ClientSession"}
if module_exists("crewai.mcp.session"):
    MCP_SESSIONS["crewai.mcp.session"] = "MCPSession"


def is_mcp_error(reply: Any) -> bool:
    """Version 2 of the `mcp` package renamed the flag."""
    return bool(reply.isError if hasattr(reply, "isError") else reply.is_error)


def _rag() -> Any:
    return importlib.import_module("crewai.rag.config.utils")


def _chroma_is_default() -> bool:
    return not hasattr(_rag(), "default_embedding_function")


def default_embedder() -> Callable[[], Any]:
    """What makes the embedding function that knowledge uses if it is given none."""
    if _chroma_is_default():
        from crewai.rag.chromadb.config import _default_embedding_function

        return _default_embedding_function
    return _rag().default_embedding_function  # type: ignore[no-any-return]


def active_rag_config() -> Any:
    """What `set_rag_config` was given, or None."""
    if _chroma_is_default():
        return getattr(_rag()._rag_context.get(), "config", None)
    return _rag().get_active_rag_config()


def uses_default_store(config: Any, embedder: Any) -> bool:
    """Whether knowledge with this embedder would go to the local store that all crews share."""
    if config is None:
        return True
    if _chroma_is_default():
        from crewai.rag.chromadb.config import _default_settings

        # Knowledge that has its own embedder ignores the configuration.
        return bool(embedder) or (config.provider == "chromadb" and config.settings == _default_settings())
    return bool(config.provider == "qdrant" and config.options == {"path": os.path.join(db_storage_path(), "qdrant")})


def embed_with(config: Any, texts: list[str]) -> Any:
    """Chroma's embedding functions take a list of texts, and Qdrant's take one."""
    embed = config.embedding_function
    return embed(texts) if config.provider == "chromadb" else [embed(text) for text in texts]
