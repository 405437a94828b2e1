"""CrewAI derives the class of a Flow's state from the user's. What the state leads to is in a step's reach even so."""

import queue
from contextlib import closing

from crewai.flow.flow import Flow, listen, start
from pydantic import BaseModel, ConfigDict, Field

from crewledger.flows import Runtime
from crewledger.flows.service.jobs import Jobs

SEEN = []


class Notes(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    outbox: queue.SimpleQueue = Field(default_factory=queue.SimpleQueue)

    def remember(self, word):
        SEEN.append(word)


class Noting(Flow[Notes]):
    _skip_auto_memory = True

    @start()
    def note(self):
        self.state.remember("word")

    @listen(note)
    def send(self):
        self.state.outbox.put("word")


def steps(tmp_path):
    with Runtime({"noting": Noting}, tmp_path) as runtime:
        job = runtime.start("noting")
    assert job.status == "completed"
    with closing(Jobs.open(tmp_path)) as jobs:
        return {record.name: record.body for record in jobs.records(jobs.states.get(job.action_id))}


def test_a_global_that_a_method_of_the_state_changes_is_recorded(tmp_path):
    [change] = steps(tmp_path)["note"]["writes"]["changes"]
    assert change["at"] == [{"global": [__name__, "SEEN"]}, "SEEN"]


def test_a_way_out_of_the_process_that_the_state_holds_counts_as_contact(tmp_path):
    recorded = steps(tmp_path)
    assert "SimpleQueue" in recorded["send"]["contact"]["target"]
    assert "contact" not in recorded["note"]
