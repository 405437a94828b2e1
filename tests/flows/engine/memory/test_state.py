"""What skipped work leaves behind, and work that ran side by side."""

import asyncio
import inspect
import json
import threading
from collections import namedtuple

import pytest
from crewai.flow.flow import Flow, and_, listen, or_, start

from crewledger.flows import effect, read_only, resumable
from crewledger.flows.testing import happened
from support.lab import answer, die, first_time, stop
from support.shapes.crews import typed_tool_result
from support.shapes.flows import Books, own_persistence, post, router_loop
from support.shapes.parts import one_step, send


def test_a_job_really_goes_on_under_another_hash_seed(lab):
    def target():
        happened(str(hash("seed")))
        return typed_tool_result()

    lab.start(target, kill="before-settle")

    assert (answer(lab.recover()), lab.asked) == ("done", 2)
    assert len(set(lab.happened)) == 2


class Unstorable(Flow):
    @start()
    def first(self):
        if self.state["contact"]:
            happened("opened")
        pages = (page for page in "ab")
        match self.state["place"]:
            case "state":
                self.state["pages"] = pages
            case "attribute":
                self.pages = pages
            case "result":
                return {"pages": pages}
        return None

    @listen(first)
    def second(self, result):
        send("ready")
        return send(next(self.state.get("pages") or getattr(self, "pages", None) or result["pages"]))


PLACES = [("state", "state.pages"), ("attribute", "flow.pages"), ("result", "its result.pages")]


@pytest.mark.parametrize("place", dict(PLACES))
def test_a_step_that_lost_a_value_and_had_no_contact_is_run_again(lab, place):
    lab.start(Unstorable, {"place": place, "contact": False}, kill="after-receipt")

    assert answer(lab.recover()) == "sent a"
    assert lab.facts("left") == ["send(name='ready')", "send(name='a')"]


@pytest.mark.parametrize(("place", "named"), PLACES)
def test_a_value_that_cannot_be_stored_fails_no_live_run_and_is_named_on_resume(lab, place, named):
    lab.start(Unstorable, {"place": place, "contact": True}, kill="after-receipt")

    assert stop(lab.recover()).startswith(f"UnstorableValue: step 'first' cannot be replayed: it left {named},")
    assert (lab.happened, lab.facts("left")) == (["opened"], ["send(name='ready')"])
    assert answer(lab.resume()) == "sent a"
    assert (lab.happened, lab.facts("left")) == (["opened"] * 2, ["send(name='ready')", "send(name='a')"])


def test_an_effect_whose_result_was_not_stored_can_be_given_one(lab):
    lab.start(lambda: one_step(lambda _: str(effect(lambda: happened("a") or object())()))(), kill="after-step")
    job = lab.recover()
    assert "resolve receipt" in stop(job)
    receipt_id = job.receipts[0].receipt_id
    lab.then(lambda runtime: runtime.resolve(receipt_id, "applied", "given") and None)

    assert (answer(lab.resume()), lab.happened) == ("given", ["a"])


class Cart:
    def __init__(self):
        self.items, self.password, self._session = [], "never written down", None


@resumable
class Shopping(Flow):
    def __init__(self):
        super().__init__()
        self.cart = self.state["cart"] = Cart()

    @start()
    def choose(self):
        self.cart.items.append("tea")
        self.cart._session = threading.Lock()

    @listen(choose)
    def order(self):
        return send(" ".join(self.cart.items))


def test_changes_to_an_object_of_the_users_are_made_again_though_it_cannot_be_stored(lab):
    lab.start(Shopping, kill="before-intent")

    assert answer(lab.recover()) == "sent tea"
    stored = b"".join(file.read_bytes() for file in (lab.folder / "state").iterdir() if file.is_file())
    assert (b"tea" in stored, b"never written down" in stored) == (True, False)


@resumable
class Shared(Flow):
    @start()
    def fill(self):
        self.state["items"] = items = [{"name": name, "done": []} for name in "abcd"]
        self.state.update(current=items[0], chosen=items[1:3], dropped=items[3])
        return items[2]

    @listen(fill)
    def part(self, returned):
        self.state["items"][3] = {"name": "e", "done": []}
        self.state["chosen"] = [*self.state["chosen"], self.state["dropped"]]
        return returned

    @listen(part)
    def mark(self, returned):
        send("ready")
        for mark, item in enumerate([self.state["current"], self.state["chosen"][0], returned, self.state["dropped"]]):
            item["done"].append(mark)
        return [[f"{item['name']}{item['done']}" for item in self.state[name]] for name in ("items", "chosen")]


def test_an_object_that_skipped_steps_left_in_two_places_is_still_one_object(lab):
    lab.start(Shared, kill="after-receipt")

    assert json.loads(answer(lab.recover())) == [["a[0]", "b[1]", "c[2]", "e[]"], ["b[1]", "c[2]", "d[3]"]]


@resumable
class KeepsInnerState(Flow):
    @start()
    def inner(self):
        (flow := router_loop()).kickoff()
        return flow.state

    @listen(inner)
    def report(self, state):
        send("ready")
        return [isinstance(state, Books), state.passes, bool(state.id)]


def test_the_typed_state_of_a_nested_flow_comes_back_though_that_flow_is_skipped(lab):
    lab.start(KeepsInnerState, kill="after-receipt:send(name='ready')")

    assert json.loads(answer(lab.recover())) == [True, 3, True]


class Overlapping(Flow[Books]):
    @start()
    async def quick(self):
        await asyncio.sleep(0)
        self.state.passes += 1

    @start()
    async def slow(self):
        self.state.passes += 1
        await post("a")

    @listen(and_(quick, slow))
    def report(self):
        return self.state.passes


def test_a_step_that_wrote_the_same_field_as_an_unfinished_one_is_run_again_with_it(lab):
    lab.start(Overlapping, kill="after-receipt")

    assert answer(lab.recover()) == "2"


class Fallback(Flow):
    @start()
    def begin(self):
        pass

    @listen(begin)
    async def primary(self):
        happened("primary")
        raise ConnectionError

    @listen(begin)
    async def spare(self):
        self.state["source"] = await post("spare")

    @listen(or_(primary, spare))
    def use(self):
        happened("used")
        self.state["used"] = True

    @listen(use)
    @resumable
    def report(self):
        return send(self.state["source"])


def test_a_racer_that_failed_does_not_keep_later_steps_from_being_recorded(lab):
    lab.start(Fallback, kill="after-receipt:send")

    assert (answer(lab.recover()), lab.happened) == ("sent posted spare", ["primary", "used"])


@resumable
class ParallelWriters(Flow[Books]):
    """`b` is cut short after `a` has finished, and comes first on replay."""

    @start()
    def work(self):
        first, a_is_recorded, b_has_written = first_time("attempt"), threading.Event(), threading.Event()

        @read_only
        def note(name):
            self.state.log.append(name)
            b_has_written.set()

        @read_only
        def slow_note():
            if first:
                a_is_recorded.wait()
                die()
            self.state.log.append("b")
            b_has_written.set()

        def a():
            b_has_written.wait(0 if first else 0.2)
            note("a")
            a_is_recorded.set()

        async def both():
            await asyncio.gather(asyncio.to_thread(slow_note), asyncio.to_thread(a))

        asyncio.run(both())
        return sorted(self.state.log)


def test_a_new_write_is_not_undone_by_the_replay_of_a_call_beside_it(lab):
    lab.start(ParallelWriters, kill="by itself")

    assert json.loads(answer(lab.recover())) == ["a", "b"]


class SlowToRecord(namedtuple("SlowToRecord", "")):
    """A result that holds up its own record, after what its call wrote has been noted."""

    noted, may_go_on = threading.Event(), threading.Event()

    def _asdict(self):
        if any(frame.function == "returned" for frame in inspect.stack(0)):
            self.noted.set()
            self.may_go_on.wait()
        return {}


@resumable
class RecordedOutOfOrder(Flow[Books]):
    @start()
    async def work(self):
        first = first_time("attempt")

        def second_write():
            SlowToRecord.noted.wait(None if first else 0)
            read_only(lambda name: self.state.log.append(name))("b")
            SlowToRecord.may_go_on.set()

        first_write = read_only(lambda: self.state.log.append("a") or SlowToRecord())
        await asyncio.gather(asyncio.to_thread(first_write), asyncio.to_thread(second_write))
        return self.state.log


def test_writes_go_back_in_the_order_they_were_made_not_recorded(lab):
    lab.start(RecordedOutOfOrder, kill="after-step")

    assert json.loads(answer(lab.recover())) == ["a", "b"]


@resumable
class Gathering(Flow):
    @start()
    async def work(self):
        self.state.update(results=[], total=0, calls=0, row={"notes": []})
        first_done = asyncio.Event()

        @effect
        async def pay(cents, row):
            if cents == 4:
                await first_done.wait()
                row["notes"].append("paid")
                self.state["calls"] += 1
            return cents

        async def settle(cents):
            paid = await pay(cents, self.state["row"] if cents == 4 else None)
            self.state["results"].append(paid)
            self.state["total"] += paid
            first_done.set()

        await asyncio.gather(settle(4), settle(1))
        return [sorted(self.state["results"]), self.state["total"], self.state["calls"], self.state["row"]]


def test_what_a_step_writes_while_one_of_its_calls_is_in_flight_is_not_written_twice(lab):
    lab.start(Gathering, kill="after-step")

    assert json.loads(answer(lab.recover())) == [[1, 4], 5, 1, {"notes": ["paid"]}]


@resumable
class Ranking(Flow):
    @start()
    def score(self):
        self.state["scores"] = {"low": 1, "high": 2}

    @listen(score)
    def rank(self):
        self.state["scores"] = dict(sorted(self.state["scores"].items(), key=lambda pair: -pair[1]))

    @listen(rank)
    def award(self):
        return send(next(iter(self.state["scores"])))


def test_a_dict_that_a_skipped_step_sorted_is_sorted(lab):
    lab.start(Ranking, kill="before-intent")

    assert answer(lab.recover()) == "sent high"


@resumable
class Reconciled(Flow[Books]):
    @start()
    def work(self):
        effect(reconcile=lambda: self.state.log.append("found"))(lambda: self.state.log.append("paid"))()
        return self.state.log


@pytest.mark.parametrize("kill", ["after-receipt", "after-step"])
def test_what_reconcile_wrote_is_kept_like_the_effects_own_writes(lab, kill):
    lab.start(Reconciled, kill="after-effect")
    lab.recover(kill=kill)

    assert json.loads(answer(lab.recover())) == ["found"]


def test_an_id_in_the_inputs_names_state_that_the_flows_own_persistence_holds(lab):
    def target():
        flow = own_persistence()
        if first_time("seeded"):
            flow.persistence.save_state("known", "seed", {"id": "known", "passes": 5, "log": []})
        return flow

    lab.start(target, {"id": "known"}, kill="after-receipt", nth=2)
    job = lab.recover()
    assert (answer(job), job.state["passes"], job.state["log"]) == ("sent b", 5, ["sent a", "sent b"])
