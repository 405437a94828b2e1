"""What the console reads: the inbox, and a timeline in parts. These need no browser."""

from contextlib import closing
from types import SimpleNamespace

import pytest
from crewai import Agent, Crew, Task
from crewai.flow import Flow, listen, start
from crewai.tools import tool

from crewledger.flows import Runtime, effect
from crewledger.flows.model.errors import Forbidden, InvalidRequest, UnknownId
from crewledger.flows.model.principal import ROLES, Principal
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.testing import ScriptedModel, call

EVERYONE = Principal(name="on-call", roles=ROLES)
APPROVER = Principal(name="finance", roles=("approver",))
CALLER = Principal(name="shop", roles=("caller",))


@effect(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return order


@effect
def ship(parcel: int) -> int:
    if parcel < 0:
        raise OSError("the carrier hung up")
    return parcel


class Asking(Flow):
    @start()
    def colour(self):
        return self.ask("Which colour?", timeout=self.state.get("timeout"))


class Shipping(Flow):
    @start()
    def send(self):
        return len([ship(parcel) for parcel in self.state["parcels"]])

    @listen(send)
    def confirm(self):
        return self.ask("All there?")


class Failing(Flow):
    @start()
    def fail(self):
        raise KeyError("no such shelf")


def refunding():
    model = ScriptedModel([call("refund", order="A-1"), "done"])
    agent = Agent(role="Clerk", goal="Help", backstory="Kind.", llm=model, tools=[tool("refund")(refund)])
    return Crew(agents=[agent], tasks=[Task(name="settle", description="{note}", expected_output="Text", agent=agent)])


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.cluster)])
def store(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    registry = {"asking": Asking, "shipping": Shipping, "failing": Failing, "refunding": refunding}
    with (
        Runtime(registry, url or tmp_path) as runtime,
        closing(Jobs.connect(url) if url else Jobs.open(tmp_path)) as jobs,
    ):
        yield SimpleNamespace(runtime=runtime, service=JobService(jobs))


def names(page):
    return [item.job.action_id for item in page.items]


def test_the_inbox_puts_what_lapses_first_then_the_oldest_and_pages_through_all(store):
    for name, inputs in (("old", {}), ("new", {}), ("soon", {"timeout": 900}), ("sooner", {"timeout": 600})):
        store.runtime.start("asking", inputs, action_id=name)
    first = store.service.inbox(EVERYONE, limit=3)
    assert names(first) == ["sooner", "soon", "old"]
    assert [item.due_at is None for item in first.items] == [False, False, True]
    store.runtime.feedback("old", "blue")
    last = store.service.inbox(EVERYONE, cursor=first.next_cursor)
    assert (names(last), last.next_cursor, last.sections["questions"].total) == (["new"], None, 3)
    assert names(store.service.inbox(EVERYONE, action_id="soon")) == ["soon"]
    with pytest.raises(InvalidRequest, match="next_cursor"):
        store.service.inbox(EVERYONE, cursor="page 2")


def test_each_role_is_shown_what_it_may_read_and_counted_what_it_can_act_on(store):
    store.runtime.start("asking", action_id="question")
    store.runtime.start("refunding", {"note": "confidential"}, action_id="approval")
    store.runtime.start("shipping", {"parcels": [-1]}, action_id="effect")

    def counts(who):
        sections = store.service.inbox(who).sections
        return {name: (count.can_act, count.total) for name, count in sections.items() if count.total}

    assert counts(EVERYONE) == {"approvals": (1, 1), "questions": (1, 1), "effects": (1, 1), "reviews": (0, 1)}
    assert counts(APPROVER) == {"approvals": (1, 1), "questions": (0, 1), "reviews": (0, 1)}
    assert counts(CALLER) == {"questions": (1, 1), "reviews": (0, 1)}
    assert counts(EVERYONE.model_copy(update={"crews": ("failing",)})) == {}
    page = store.service.inbox(APPROVER)
    assert names(page) == ["approval", "question", "effect"]
    assert (page.items[0].purpose.task, page.items[0].purpose.agent) == ("settle", "Clerk")
    assert "confidential" not in page.model_dump_json()


def test_an_outline_sends_only_the_pages_that_have_changed(store):
    store.runtime.start("shipping", {"parcels": list(range(210))}, action_id="long")
    rows = []

    def follow(cursor=""):
        outline = store.service.outline(EVERYONE, "long", cursor)
        for page in outline.pages:
            rows[page.start : page.start + len(page.rows)] = page.rows
        return outline

    first = follow()
    assert [page.start for page in first.pages] == [0, 100, 200]
    assert follow(first.next_cursor).pages == []
    store.runtime.feedback("long", "yes")
    follow(first.next_cursor)
    whole = store.service.timeline(EVERYONE, "long")
    assert {(r.id, r.status, r.replayed) for r in rows} == {(e.id, e.status, e.replayed) for e in whole}
    [send] = [row for row in rows if row.name == "send"]
    effects = [row for row in rows if row.parent == send.id]
    assert [row.outcome for row in effects] == ["applied"] * 210
    assert store.service.timeline_entry(EVERYONE, "long", effects[7].id) in whole
    with pytest.raises(UnknownId, match="no row"):
        store.service.timeline_entry(EVERYONE, "long", 10**30)
    with pytest.raises(Forbidden):
        store.service.outline(APPROVER, "long")


def test_an_outline_names_the_cause_of_a_failure_and_follows_a_resolution(store):
    for crew, text in (("failing", "no such shelf"), ("shipping", "the carrier hung up")):
        job = store.runtime.start(crew, {"parcels": [1, -1]}, action_id=crew)
        outline = store.service.outline(EVERYONE, crew)
        cause = store.service.timeline_entry(EVERYONE, crew, outline.cause)
        assert text in cause.error.text
    assert outline.pages[0].rows[-2].outcome == "uncertain"
    store.runtime.resolve(job.uncertain_effects[0].receipt_id, "not_applied")
    assert store.service.outline(EVERYONE, "shipping", outline.next_cursor).pages[0].rows[-2].outcome == "not_applied"
