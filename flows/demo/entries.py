"""The demo's registry. CrewAI is imported only when a job is built."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from crewledger.flows import Entry, Schedule


def _factory(name: str) -> Callable[[], Any]:
    return lambda: resolve_name(f"crewledger.flows.demo.{name}")()


registry = {
    "support": _factory("support:support_crew"),
    "publish": _factory("publishing:DemoPublishing"),
    "shop-order": _factory("ordering:DemoOrdering"),
    "weekly-newsletter": Entry(
        _factory("newsletter:DemoNewsletter"), version="1", schedules=[Schedule("mondays", "0 8 * * 1")]
    ),
}
