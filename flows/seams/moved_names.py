"""What differs between the supported releases of CrewAI. No seam asks which release it is on.

Up to 1.15.30 at least, the default store for knowledge is Chroma. By 1.15.44 it is Qdrant.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from crewai.rag.config import utils
from crewai_core.paths import db_storage_path

_rag: Any = utils
_CHROMA_IS_DEFAULT = not hasattr(utils, "default_embedding_function")


def default_embedder() -> Callable[[], Any]:
    """What makes the embedding function that knowledge uses if it is given none."""
    if _CHROMA_IS_DEFAULT:
        from crewai.rag.chromadb.config import _default_embedding_function

        return _default_embedding_function
    return _rag.default_embedding_function  # type: ignore[no-any-return]


def active_rag_config() -> Any:
    """What `set_rag_config` was given, or None."""
    if _CHROMA_IS_DEFAULT:
        return getattr(_rag._rag_context.get(), "config", None)
    return _rag.get_active_rag_config()


def uses_default_store(config: Any, embedder: Any) -> bool:
    """Whether knowledge with this embedder would go to the local store that all crews share."""
    if config is None:
        return True
    if _CHROMA_IS_DEFAULT:
        from crewai.rag.chromadb.config import _default_settings

        # Knowledge that has its own embedder ignores the configuration.
        return bool(embedder) or (config.provider == "chromadb" and config.settings == _default_settings())
    return bool(config.provider == "qdrant" and config.options == {"path": os.path.join(db_storage_path(), "qdrant")})


def embed_with(config: Any, texts: list[str]) -> Any:
    """Chroma's embedding functions take a list of texts, and Qdrant's take one."""
    embed = config.embedding_function
    return embed(texts) if config.provider == "chromadb" else [embed(text) for text in texts]
