"""A registry that needs no key and no network: a support crew that refunds an order, and three Flows."""

from typing import Any

#: What each is called in a journal, by which a command knows a job of the demo's.
NAMES = {
    "support": "DemoSupport",
    "publish": "DemoPublishing",
    "shop-order": "DemoOrdering",
    "weekly-newsletter": "DemoNewsletter",
}
SAMPLE_INPUTS: dict[str, dict[str, str]] = {
    "support": {"order": "A-1001"},
    "publish": {"topic": "Durable agents", "operation_id": "post-1"},
    "shop-order": {"order": "ORD-20077"},
    "weekly-newsletter": {},
}


def __getattr__(name: str) -> Any:
    """Every command imports this module, and most need only the names above."""
    if name != "registry":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from crewledger.flows.demo.entries import registry

    return registry
