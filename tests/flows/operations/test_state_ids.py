"""A Flow's input `id` is the id of its state, as in CrewAI."""

import pytest
from crewai.flow.flow import Flow, start
from crewai.flow.persistence import SQLiteFlowPersistence, persist

from crewledger.flows import Runtime
from support.lab import answer
from support.shapes.parts import one_step, send


def conversation(file, on="class"):
    store = persist(SQLiteFlowPersistence(str(file)))

    def turn(self):
        self.state["turns"] = self.state.get("turns", 0) + 1
        send("reply")
        return f"{self.state['id']} {self.state['turns']}"

    class Conversation(Flow):
        talk = start()(turn) if on == "class" else store(start()(turn))

    return store(Conversation) if on == "class" else Conversation


@pytest.mark.parametrize("given", ["order-7", 7])
def test_without_persistence_any_crew_may_use_any_id(open_runtime, given):
    runtime = open_runtime(one_step(lambda flow: flow.state["id"]))

    assert [answer(runtime.start(crew, {"id": given})) for crew in ("it", "other")] == [str(given)] * 2


def test_a_conversation_starts_under_the_callers_id_and_goes_on(open_runtime, tmp_path):
    runtime = open_runtime(conversation(tmp_path / "flows.db"))

    turns = [answer(runtime.start("it", {"id": thread})) for thread in ("ann", "bo", "ann")]
    assert turns == ["ann 1", "bo 1", "ann 2"]


@pytest.mark.parametrize("kill", ["after-receipt", "before-settle"])
def test_a_first_turn_that_is_cut_short_counts_once(lab, kill):
    lab.start(lambda: conversation("flows.db")(), {"id": "ann"}, kill=kill)

    assert answer(lab.resume()) == "ann 1"
    assert answer(lab.then(lambda runtime: runtime.start("target", {"id": "ann"}))) == "ann 2"


@pytest.mark.parametrize("on", ["class", "step"])
def test_an_id_belongs_to_the_crew_that_first_used_it_in_that_store(tmp_path, on):
    shared, apart = tmp_path / "flows.db", tmp_path / "apart.db"
    registry = {"first": conversation(shared), "second": conversation(shared, on), "apart": conversation(apart)}
    with Runtime(registry, tmp_path / "state") as runtime:
        first, second, elsewhere, again = (runtime.start(crew, {"id": "ann"}) for crew in [*registry, "first"])

    assert (second.status, second.error.type) == ("failed", "Conflict")
    assert [answer(job) for job in (first, elsewhere, again)] == ["ann 1", "ann 1", "ann 2"]
