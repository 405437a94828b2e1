import pytest

from support.chaos.killing import run_chaos
from support.chaos.orders import ENDINGS, WAITS


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_random_kills_repeat_no_effect_lose_no_job_and_change_no_event(tmp_path):
    findings = run_chaos(tmp_path, kills=40, seed=7, server_every=15)
    figures = findings.figures

    assert findings.faults == []
    assert sum(count for name, count in figures.items() if name.startswith("kills")) == 40
    assert figures["attempts cut short in jobs that do not wait"] > 0
    assert all(figures[f"waits: {kind}"] for kind in WAITS)
    assert all(figures[f"jobs undone after a {ending}"] for ending in ENDINGS)
