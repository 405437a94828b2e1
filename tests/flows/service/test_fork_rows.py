"""Forking from a row of the timeline, and seeing beforehand what that would repeat."""

import pytest
from crewai.flow.flow import Flow, listen, or_, router, start

from crewledger.flows import InvalidRequest, effect
from support.flows import flow_of


@pytest.fixture
def paid():
    return []


@pytest.fixture
def runtime(open_runtime, paid):
    pay = effect(lambda month: paid.append(month))
    book = effect(lambda month: None, operation_id=lambda month: f"book:{month}")

    class Rent(Flow):
        @start()
        def begin(self):
            self.state["month"] = 0

        @listen(or_(begin, "again"))
        def instalment(self):
            self.state["month"] += 1
            book(self.state["month"])
            pay(self.state["month"])

        @router(instalment)
        def more(self):
            return "again" if self.state["month"] < 3 else "over"

    runtime = open_runtime(Rent)
    runtime.start("it", action_id="j")
    return runtime


@pytest.mark.parametrize("name", ["instalment", "<lambda>"])
def test_a_fork_from_a_row_repeats_just_what_its_preview_lists(runtime, paid, name):
    rows = [row.id for row in runtime.inspect("j").timeline if row.name == name]
    row = rows[1] if name == "instalment" else rows[3]
    assert [each.arguments for each in runtime.preview_fork("j", from_row=row)] == [{"month": 2}, {"month": 3}]
    fork = runtime.fork("j", from_row=row)
    assert (fork.status, paid) == ("completed", [1, 2, 3, 2, 3])
    whole = runtime.inspect(fork.action_id).timeline[0]
    assert whole.started_at > runtime.get("j").finished_at
    assert runtime.preview_fork("j") == []


def test_a_fork_of_a_failed_job_does_not_count_the_time_before_it(open_runtime):
    works = []
    runtime = open_runtime(flow_of(lambda: works[0]))
    source = runtime.start("it")
    works.append("done")
    fork = runtime.inspect(runtime.fork(source.action_id).action_id)
    assert fork.status == "completed" and fork.timeline[0].started_at > source.finished_at < fork.started_at


def test_a_place_that_is_ambiguous_or_unknown_is_refused(runtime, paid):
    rows = ", ".join(str(row.id) for row in runtime.inspect("j").timeline if row.name == "instalment")
    for place, message in [
        ({"from_step": "instalment"}, f"ambiguous, since it ran 3 times; give from_row, one of: {rows}"),
        ({"from_row": 10**30}, "no step, task or call"),
        ({"from_row": 1, "from_step": "begin"}, "in place of from_step"),
    ]:
        for command in (runtime.fork, runtime.preview_fork):
            with pytest.raises(InvalidRequest, match=message):
                command("j", **place)
    assert paid == [1, 2, 3]
