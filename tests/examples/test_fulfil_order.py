"""The order example: as it is run, and with a kill at each point of each way that an order can go."""

import importlib
from pathlib import Path

import pytest

from crewledger.flows.testing import sweep

PAID = {"paid": {"cents": 900}}


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("fulfil_order")


def test_an_order_ships_or_is_taken_back(example, capsys):
    example.main()
    assert [line for line in capsys.readouterr().out.splitlines() if " after " in line] == [
        "shipped: completed after reserve teapot, collect 900, ship to 1 Quay Street",
        "unpaid: cancelled after reserve teapot, release hold #4",
        "no-address: failed after reserve teapot, collect 900, refund 900 of payment #7, release hold #6",
    ]


def cancel(runtime, job):
    runtime.cancel(job.action_id)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "options", "effects"),
    [
        ("1 Quay Street", {"signals": PAID, "points": "after-effect", "plain": False}, ["reserve", "collect", "ship"]),
        (
            "",
            {"signals": PAID, "expect": "failed", "points": ["after-effect", "before-settle", "*:refund"]},
            ["reserve", "collect", "refund", "release"],
        ),
        ("", {"expect": "failed", "points": "after-intent:release"}, ["reserve", "release"]),
        ("", {"on_stop": cancel, "expect": "cancelled", "points": "*:release"}, ["reserve", "release"]),
    ],
    ids=["shipped", "refused by the carrier", "never paid", "cancelled"],
)
def test_no_kill_repeats_or_loses_an_effect_or_an_undo(example, address, options, effects):
    report = sweep(example.FulfilOrder, {"address": address}, waits=False, **options)
    assert [name.partition("(")[0] for name in report.clean.effects] == effects
    assert {outcome.verdict for outcome in report.outcomes} == {"recovered"}
