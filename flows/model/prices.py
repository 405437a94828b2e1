"""List prices in US dollars, from the table that genai-prices ships. Nothing is fetched."""

from __future__ import annotations

from collections.abc import Mapping

#: Remembered, since genai-prices searches all its patterns each time for a model that it lacks.
_unknown: set[tuple[str, str]] = set()


def list_price(model: str, provider: str, usage: Mapping[str, int]) -> float | None:
    """What one call costs, or None for a model that the table does not know."""
    if (model, provider) in _unknown:
        return None
    import genai_prices

    written = usage.get("completion_tokens", 0)
    cache_read, cache_written = usage.get("cached_prompt_tokens", 0), usage.get("cache_creation_tokens", 0)
    # Bedrock counts cached tokens in the total, and not among the prompt's.
    read = max(usage.get("prompt_tokens", 0), usage.get("total_tokens", 0) - written, cache_read + cache_written)
    tokens = genai_prices.Usage(
        input_tokens=read, output_tokens=written, cache_read_tokens=cache_read, cache_write_tokens=cache_written
    )
    try:
        price = genai_prices.calc_price(tokens, model.removeprefix(f"{provider}/"), provider_id=provider or None)
    except LookupError:
        _unknown.add((model, provider))
        return None
    return float(price.total_price)
