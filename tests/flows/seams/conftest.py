"""Seams are inert outside a run, so the same code run there shows what stock CrewAI does."""

import pytest
from crewai.flow.flow import Flow, start
from crewai_core.printer import set_suppress_console_output


@pytest.fixture(autouse=True)
def no_console():
    set_suppress_console_output(True)
    yield
    set_suppress_console_output(False)


@pytest.fixture
def in_job(open_runtime):
    """Call a function in the one step of a new job, and return or raise what it does."""

    def call(function):
        outcome = []

        class Host(Flow):
            @start()
            def step(self):
                try:
                    outcome.extend([function(), None])
                except Exception as error:
                    outcome.extend([None, error])

        assert open_runtime(Host).start("it").status == "completed"
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    return call


@pytest.fixture(params=["stock", "in a job"])
def either_way(request, in_job):
    return in_job if request.param == "in a job" else lambda function: function()
