"""A registry that needs no key and no network: a support crew that refunds an order, and a publishing Flow."""

from typing import Any

#: What each is called in a journal, by which a command knows a job of the demo's.
NAMES = {"support": "DemoSupport", "publish": "DemoPublishing"}
SAMPLE_INPUTS = {"support": {"order": "A-1001"}, "publish": {"topic": "Durable agents", "operation_id": "post-1"}}


def _support() -> Any:
    from crewledger.flows.demo.support import support_crew

    return support_crew()


def _publish() -> Any:
    from crewledger.flows.demo.publishing import DemoPublishing

    return DemoPublishing()


registry = {"support": _support, "publish": _publish}
