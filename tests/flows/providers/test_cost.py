import pytest
from crewai import BaseLLM

from crewledger.flows.model.prices import list_price
from crewledger.flows.testing import ScriptedModel
from support.shapes.parts import one_step

#: A scripted call reads 10 tokens and writes 5, and gpt-4o's list prices are 2.50 and 10 dollars for a million.
ONE_CALL = 0.000075


def asks(*models):
    return one_step(lambda _: [llm.call(str(number)) for number, llm in enumerate(models)])


class Unmetered(BaseLLM):
    def call(self, *_, **__):
        return "Done."


@pytest.mark.parametrize(
    ("models", "prices", "cost"),
    [
        ([], {}, 0),
        (["gpt-4o", "openai/gpt-4o"], {}, 2 * ONE_CALL),
        (["gpt-4o"], {"gpt-4o": {"input": 100_000, "output": 0}}, 1),
        (["gpt-4o", "home-made"], {"home-made": {"input": 100_000, "output": 0}}, 1 + ONE_CALL),
        (["home-made", "gpt-4o"], {}, None),
        (["ollama/gpt-4o"], {}, None),
    ],
)
def test_cost_comes_from_the_policy_or_the_list_and_is_otherwise_null(run, models, prices, cost):
    assert run(asks(*(ScriptedModel(model=name) for name in models)), prices=prices).job.cost == cost


def test_cached_tokens_have_their_own_price():
    usage = {"prompt_tokens": 1_000_000, "cached_prompt_tokens": 400_000}
    assert list_price("gpt-4o", "openai", usage) == 0.6 * 2.5 + 0.4 * 1.25


def test_max_cost_holds_at_list_prices(run):
    job = run(asks(*[ScriptedModel(model="gpt-4o")] * 5), max_cost=1.5 * ONE_CALL).job
    assert (job.error.type, job.cost) == ("BudgetExceeded", 2 * ONE_CALL)


def test_max_cost_stops_a_model_without_a_price_before_it_is_asked(run):
    job = run(asks(ScriptedModel(model="home-made")), max_cost=1).job
    assert (job.error.type, job.usage.total_tokens) == ("UnpricedModel", 0)


def test_max_cost_stops_a_model_that_reports_no_tokens_unless_it_is_free(run):
    flow = asks(*[Unmetered(model="gpt-4o")] * 2)
    job = run(flow, max_cost=1).job
    assert (job.error.type, "reports no tokens" in job.error.message, job.cost) == ("UnpricedModel", True, None)
    job = run(flow, max_cost=1, prices={"gpt-4o": {"input": 0, "output": 0}}).job
    assert (job.status, job.cost) == ("completed", 0)


def test_a_call_that_failed_costs_nothing(run):
    assert run(asks(ScriptedModel(TimeoutError(), model="home-made"))).job.cost == 0
