import pytest

from support.chaos import run_chaos


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_random_kills_repeat_no_effect_lose_no_job_and_change_no_event(tmp_path):
    findings = run_chaos(tmp_path, kills=40, seed=7)

    assert findings.faults == []
    assert sum(count for name, count in findings.figures.items() if name.startswith("kills")) == 40
    assert findings.figures["attempts cut short"] > 0
