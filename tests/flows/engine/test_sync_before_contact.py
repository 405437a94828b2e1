"""What contact is built on is stored before it is made, also where the contact may be made again."""

from contextlib import closing
from uuid import uuid4

import pytest
from crewai.flow.flow import Flow, start

from crewledger.flows import Runtime, resumable
from crewledger.flows.engine.journal import recorder
from crewledger.flows.service.jobs import Jobs


class Numbering(Flow):
    _skip_auto_memory = True

    @start()
    def number(self):
        return uuid4().hex


@pytest.mark.parametrize("declare", [resumable, lambda step: step], ids=["resumable", "plain"])
def test_a_crash_just_after_contact_would_not_make_its_id_anew(declare, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder.Recorder, "_save_within", lambda *_: None)
    orders = 2 if declare is resumable else 1

    def stored_ids():
        return [each.body.get("result") for each in jobs.records(jobs.states.get("job")) if each.name == "number"]

    class Ordering(Flow):
        _skip_auto_memory = True

        @start()
        @declare
        def place(self):
            found = []
            for _ in range(orders):
                (tmp_path / (order := Numbering().kickoff())).write_text("placed")
                found.append(order in stored_ids())
            return found.count(True)

    with Runtime({"ordering": Ordering}, tmp_path / "state") as runtime, closing(Jobs.open(tmp_path / "state")) as jobs:
        assert runtime.start("ordering", action_id="job").output["raw"] == str(orders)
