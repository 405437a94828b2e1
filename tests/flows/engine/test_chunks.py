"""The gateway cancels a job whose stream passes 100,000 events, which a wide batch would reach in minutes."""

from contextlib import closing

from crewai.flow import Flow, start
from crewai.llms.base_llm import llm_call_context

from crewledger.flows.engine.calls import models
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.testing import ScriptedModel

WORDS = [f"word-{number} " for number in range(30)]


class SlowModel(ScriptedModel):
    def call(self, *_, **__):
        with llm_call_context():
            for word in WORDS:
                self._emit_stream_chunk_event(word)
                current_scope.get().run.recorder.save()
        return "".join(WORDS)


class AsksTwice(Flow):
    @start()
    def ask_twice(self):
        return SlowModel().call("First?") + SlowModel().call("Second?")


def test_a_long_log_gets_the_rest_of_each_answer_in_one_chunk(open_runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_LIVE_EVENTS", 10)
    job = open_runtime(AsksTwice).start("it")
    with closing(Jobs.open(tmp_path / "state")) as jobs:
        events = [event.to_dict() for event in jobs.events(jobs.find(job.action_id))]
    chunks = [event["data"]["content"] for event in events if event["event"] == "chunk"]
    assert "".join(chunks) == job.output["raw"]
    assert (chunks[0], chunks[-1]) == (WORDS[0], "".join(WORDS)) and len(chunks) <= 10
