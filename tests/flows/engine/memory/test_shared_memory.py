"""Values that outlive a job: other jobs change them too, and a replay may find its own changes there already."""

import json
import os

from crewai.flow.flow import Flow, listen, start
from crewai.tools import tool

from crewledger.flows import Runtime, effect
from crewledger.flows.engine.memory import heap
from crewledger.flows.testing import call, happened
from support.lab import JOB, answer, stop
from support.shapes.parts import clerk, crew_of, one_step, send

SETTINGS = {}
PRICES = {f"item-{number}": {"cents": number} for number in range(3_000)}


def two_steps(first, second):
    class Steps(Flow):
        _skip_auto_memory = True

        @start()
        def one(self):
            first(self)

        @listen(one)
        def two(self):
            return second(self)

    return Steps


def test_a_fork_in_the_same_process_neither_repeats_a_change_nor_brings_back_one_that_was_cleared(tmp_path):
    outbox = []
    with Runtime({"mail": one_step(lambda _: effect(lambda: outbox.append("mail"))())}, tmp_path) as runtime:
        job = runtime.start("mail")
        assert (runtime.fork(job.action_id).status, outbox) == ("completed", ["mail"])

        outbox.clear()
        assert (runtime.fork(job.action_id).status, outbox) == ("completed", [])


def test_what_the_factory_clears_is_put_back_in_the_same_process(tmp_path):
    cart = []

    def factory():
        cart.clear()
        return two_steps(lambda _: cart.append(7), lambda _: list(cart))()

    with Runtime({"shop": factory}, tmp_path) as runtime:
        job = runtime.start("shop")

        assert answer(runtime.fork(job.action_id, from_step="two")) == "[7]"


def killed_after_another_job(lab, first):
    lab.target = two_steps(first, lambda _: [send("ready"), SETTINGS])

    def both(runtime):
        runtime.start("target")
        runtime.start("target", action_id=JOB)

    lab.then(both, kill="after-receipt", nth=2)
    return lab.recover()


def test_a_step_that_wrote_what_an_earlier_job_had_left_is_run_again(lab):
    job = killed_after_another_job(lab, lambda _: SETTINGS.update(dry_run=True))

    assert json.loads(answer(job))[1] == {"dry_run": True}


def test_with_contact_it_is_named(lab):
    job = killed_after_another_job(lab, lambda _: (happened("loaded"), SETTINGS.update(dry_run=True)))

    assert "SETTINGS, which may have been given a value that an earlier job" in stop(job)


def test_a_large_table_that_is_only_read_is_never_looked_into(tmp_path, monkeypatch):
    @tool("quote")
    def quote(item: str) -> str:
        """Quote a price."""
        row = PRICES.get(item)
        return f"{row['cents']} of {len(PRICES)}" if item in PRICES else "unknown"

    opened, open_node = [], heap.Heap.open
    monkeypatch.setattr(heap.Heap, "open", lambda self, node: opened.append(node.value) or open_node(self, node))
    with Runtime(
        {"crew": lambda: crew_of(clerk([call("quote", item="item-5"), "{results}"], quote))}, tmp_path
    ) as runtime:
        assert answer(runtime.start("crew")) == "5 of 3000"

    assert opened
    assert not any(value is PRICES for value in opened)


def test_secrets_in_the_state_are_not_stored_and_one_from_the_environment_comes_back(lab):
    def target():
        os.environ["BANK_API_KEY"] = "hush-from-the-environment"

        def first(flow):
            happened("logged in")
            flow.state.update(url=f"/pay?k={os.environ['BANK_API_KEY']}", password="hush-typed-in")

        return two_steps(first, lambda flow: [send("ready"), len(flow.state["url"])])()

    lab.start(target, kill="after-receipt")
    job = lab.recover()

    assert (json.loads(answer(job))[1], job.state["url"]) == (32, "/pay?k=[redacted]")
    assert not any(b"hush" in file.read_bytes() for file in (lab.folder / "state").iterdir() if file.is_file())
