"""However a tool class gets its `_run`, a call has a receipt and obeys the policy."""

import functools

import pytest
from crewai.tools import BaseTool
from pydantic import BaseModel

from crewledger.flows import Entry, Policy, Runtime
from crewledger.flows.testing import call
from support.lab import answer
from support.ordinary import did, flow_of, pause, ways
from support.shapes.parts import clerk, crew_of, one_step


class Order(BaseModel):
    order: str


class Pay(BaseTool):
    name: str = "pay"
    description: str = "Pay an order."
    args_schema: type = Order

    def _run(self, order):
        raise NotImplementedError


def static(pay):
    class Static(Pay):
        @staticmethod
        def _run(order):
            return pay(order)

    return Static()


def of_the_class(pay):
    class OfTheClass(Pay):
        @classmethod
        def _run(cls, order):
            return pay(order)

    return OfTheClass()


def partial_method(pay):
    class Partial(Pay):
        _run = functools.partialmethod(lambda self, _, order: pay(order), "EUR")

    return Partial()


def assigned_later(pay):
    class Later(Pay):
        pass

    Later._run = lambda self, order: pay(order)
    return Later()


def on_the_instance(pay):
    object.__setattr__(tool := Pay(), "_run", pay)
    return tool


USES = {
    "by an agent": lambda tool: lambda: crew_of(clerk([call("pay", order="a"), "{results}"], tool)),
    "run": lambda tool: one_step(lambda _: tool.run(order="a")),
    "structured": lambda tool: one_step(lambda _: tool.to_structured_tool().invoke({"order": "a"})),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [static, of_the_class, partial_method, assigned_later, on_the_instance])
def test_a_body_that_is_no_ordinary_method_is_an_effect_too(tmp_path, make, use):
    paid = []
    target = USES[use](make(lambda order: paid.append(order) or "paid"))
    registry = {"open": target, "closed": Entry(target, policy=Policy(allowed_tools=[]))}

    with Runtime(registry, tmp_path / "state") as runtime:
        assert (runtime.start("closed").error.type, paid) == ("ToolNotAllowed", [])
        assert (answer(runtime.start("open", action_id="job")), paid) == ("paid", ["a"])
        assert len(runtime.inspect("job").receipts) == 1


@pytest.mark.slow
@ways("wait", "kill")
def test_a_static_body_is_replayed_with_what_it_changed():
    paid = []
    tool = static(lambda order: (did(order), paid.append(order)))
    return flow_of(lambda flow: (tool.run(order="a"), pause(), paid))
