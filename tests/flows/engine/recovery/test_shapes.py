"""Every shape of crew and Flow ends after a SIGKILL as it would have without one."""

import pytest

from crewledger.flows.testing import review, sweep
from support.lab import answer
from support.shapes import crews, flows  # noqa: F401
from support.shapes.parts import SHAPES

#: Each of their processes loads a vector store.
HEAVY = ("memory", "knowledge")


def values(effects):
    return sorted(effect.split("'")[1] for effect in effects)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in HEAVY)) for name in SHAPES])
def test_killed_twice(lab, name):
    """Once between the last effect's receipt and its record, and once with all the work done."""
    shape = SHAPES[name]
    lab.start(shape.target, kill="after-receipt", nth=len(shape.effects))
    if shape.parallel:
        lab.recover_with_review(kill="before-settle")
    else:
        lab.recover(kill="before-settle")
    job = lab.recover()

    assert answer(job) == shape.raw
    assert values(lab.facts("left")) == shape.effects
    if shape.model_calls is not None:
        assert job.usage.total_tokens == 15 * shape.model_calls
        assert lab.asked == shape.model_calls + shape.failed_calls or shape.parallel


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", SHAPES)
def test_killed_at_every_boundary(name):
    shape = SHAPES[name]
    report = sweep(shape.target, on_stop=review)

    assert not report.stopped
    for outcome in report:
        assert outcome.job.output["raw"] == shape.raw, outcome.point
        assert shape.model_calls is None or outcome.job.usage.total_tokens == 15 * shape.model_calls, outcome.point
        # A person is needed only when an effect was cut short.
        assert all("may or may not have happened" in reason for reason in outcome.reviews), outcome.point
        assert shape.parallel or not outcome.reviews or outcome.point.startswith(("after-intent", "after-effect"))
