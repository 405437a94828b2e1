"""Fixtures for crash tests. pytest loads this in every project, so it imports nothing of ours until one is used.

It lives here, and not with the kit, because importing any module of `crewledger.flows` imports that package.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from crewledger.flows import Runtime
    from crewledger.flows.testing import Report, ScriptedModel

_PROPERTY = "crash sweep"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("crewledger").addoption(
        "--sweep-point",
        action="append",
        metavar="POINT",
        help="Crash only at this point, in tests that use the sweep fixture. May be repeated.",
    )


@pytest.fixture
def sweep(request: pytest.FixtureRequest) -> Callable[..., Report]:
    """`crewledger.flows.testing.sweep`, with its result in pytest's summary."""
    from crewledger.flows import testing

    def run(*args: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        if points := request.config.getoption("sweep_point"):
            options["points"] = points
        report = testing.sweep(*args, **options)
        request.node.user_properties.append((_PROPERTY, report.summary()))
        return report

    return run


@pytest.fixture
def scripted_model() -> type[ScriptedModel]:
    """`crewledger.flows.testing.ScriptedModel`."""
    from crewledger.flows.seams import keep_crewai_offline

    keep_crewai_offline()
    from crewledger.flows.testing import ScriptedModel

    return ScriptedModel


@pytest.fixture
def make_runtime(tmp_path: Path) -> Iterator[Callable[..., Runtime]]:
    """Takes a registry, and gives a `Runtime` on this test's own state directory."""
    from crewledger.flows import Runtime

    with ExitStack() as opened:

        def make(registry: Mapping[str, Any], **options: Any) -> Runtime:
            return opened.enter_context(Runtime(registry, tmp_path / "crewledger", **options))

        yield make


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    lines = [
        f"{report.nodeid}: {summary}"
        for report in terminalreporter.stats.get("passed", ())
        for name, summary in report.user_properties
        if name == _PROPERTY
    ]
    if lines:
        terminalreporter.section("crash sweeps")
        terminalreporter.line("\n".join(lines))
