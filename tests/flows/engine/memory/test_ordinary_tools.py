"""Keeping a tool's fields must cost an ordinary tool nothing: no stop, no leak, no failed or slow call."""

import logging
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pytest
from crewai.tools import BaseTool, tool

from crewledger.flows import Runtime
from crewledger.flows.testing import happened
from crewledger.receipts import codec
from support.lab import answer, stop
from support.shapes.parts import clerk, crew_of, one_step, pay, pays


class Kit(BaseTool):
    name: str = "pay"
    description: str = "Do what `body` does."
    body: Any
    data: Any = None
    connected: bool = False
    _made: Any = None
    _token: Any = None
    _expires_at: int = 0

    def _run(self, name: str) -> str:
        happened(name)
        return str(self.body(self, name))


def killed_before_the_third_call(lab, body, data=lambda: None):
    lab.start(lambda: crew_of(clerk(pays(*"abc"), Kit(body=body, data=data()))), kill="after-receipt", nth=2)
    return lab.recover()


def stored(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir() if file.is_file())


class BankClient:
    last = None

    def pay(self, name):
        self.last = name
        return name


def test_a_client_that_later_calls_used_is_made_again(lab):
    def body(kit, name):
        if not kit.connected:
            kit._made, kit.connected = BankClient(), True
        return kit._made.pay(name)

    assert answer(killed_before_the_third_call(lab, body)) == "a, b, c"


def test_so_are_a_logger_a_pattern_and_another_tool(lab):
    def body(kit, name):
        kit._made = kit._made or (logging.getLogger("bank"), re.compile("."), tool("inner")(pay.func))
        return kit._made[1].match(name)[0]

    assert answer(killed_before_the_third_call(lab, body)) == "a, b, c"


def test_a_dict_that_was_rebuilt_around_a_lock_keeps_that_lock(lab):
    def body(kit, name):
        with kit.data["lock"]:
            kit.data = kit.data | {"paid": kit.data["paid"] + name}
        return kit.data["paid"]

    job = killed_before_the_third_call(lab, body, lambda: {"lock": threading.Lock(), "paid": ""})

    assert answer(job) == "a, ab, abc"


def test_a_cache_that_an_earlier_job_began_stops_no_job_in_a_process_without_it(tmp_path):
    def body(kit, name):
        kit._made = kit._made or {}
        return kit._made.setdefault(name, name.upper())

    kits = [Kit(body=body)]
    with Runtime(
        {"flow": one_step(lambda flow: kits[-1].run(name="b")), "crew": lambda: crew_of(clerk(pays("a"), kits[-1]))},
        tmp_path,
    ) as runtime:
        runtime.start("flow")
        job = runtime.start("crew")
        kits.append(Kit(body=body))

        assert answer(runtime.fork(job.action_id)) == "A"


def test_credentials_that_a_tool_fetched_are_not_stored_and_are_fetched_again(lab):
    def body(kit, name):
        if kit._expires_at == 0:
            os.environ["BANK_API_KEY"] = "hush-from-the-environment"
            kit._token, kit._expires_at = "hush-token", 2**40
            kit.data["Authorization"] = "hush-header"
            kit._made = {"url": f"/pay?k={os.environ['BANK_API_KEY']}"}
        return len(kit._token + kit.data["Authorization"] + kit._made["url"])

    assert answer(killed_before_the_third_call(lab, body, dict)) == "53, 53, 53"
    assert b"hush" not in stored(lab.folder / "state")


def test_data_that_has_a_credential_in_it_is_named_and_not_stored(lab):
    job = killed_before_the_third_call(lab, lambda kit, name: kit.data.append({"user": name, "password": "hush"}), list)

    assert "it left Kit.data," in stop(job)
    assert b"hush" not in stored(lab.folder / "state")


@pytest.mark.parametrize("share", ["the tool", "its list"])
def test_what_one_job_writes_to_a_shared_tool_is_not_recorded_by_another(tmp_path, share):
    waiting, written = threading.Event(), threading.Event()

    def body(kit, name):
        if name == "wait":
            waiting.set()
            return written.wait(60)
        return kit.data.append("of the other job")

    shared = Kit(body=body, data=[])

    def run(name):
        def crew():
            return crew_of(clerk(pays(name), shared if share == "the tool" else Kit(body=body, data=shared.data)))

        with Runtime({"crew": crew}, tmp_path / name) as runtime:
            return answer(runtime.start("crew"))

    with ThreadPoolExecutor() as pool:
        first = pool.submit(run, "wait")
        assert waiting.wait(60)
        run("write")
        written.set()

    assert first.result() == "True"
    assert b"of the other job" not in stored(tmp_path / "wait")


@dataclass(eq=False)
class Town:
    roads: list[Any] = field(default_factory=list)


def road_map():
    towns = [Town() for _ in range(30)]
    for town in towns:
        town.roads += towns
    return towns


class Unbound:
    """Like a web framework's proxy for the current request."""

    @property
    def __class__(self):
        raise RuntimeError("there is no request")


class Catalog:
    def __init__(self):
        self.rows = [{"price": price} for price in range(30_000)]


@pytest.mark.parametrize("data", [Unbound, road_map])
def test_a_field_that_cannot_be_looked_into_fails_no_call_and_hides_no_other_field(lab, data):
    def body(kit, name):
        kit._made = (kit._made or "") + name
        return kit._made

    assert answer(killed_before_the_third_call(lab, body, data)) == "a, ab, abc"


def test_an_object_that_answers_for_any_attribute_can_lend_a_method(tmp_path):
    class Settings:
        def __getattr__(self, name):
            return {"currency": "EUR"}[name]

        def pay(self, name: str) -> str:
            """Pay someone."""
            return f"{name} {self.currency}"

    with Runtime({"crew": lambda: crew_of(clerk(pays("a"), tool("pay")(Settings().pay)))}, tmp_path) as runtime:
        assert answer(runtime.start("crew")) == "a EUR"


def test_reference_data_is_not_encoded_for_each_call(tmp_path, monkeypatch):
    kit, encoded, tree = Kit(body=lambda kit, name: len(encoded), data=Catalog()), [], codec.Encoder.tree
    monkeypatch.setattr(codec.Encoder, "tree", lambda self, value: encoded.append(None) or tree(self, value))

    with Runtime({"crew": lambda: crew_of(clerk(pays("a", "b"), kit))}, tmp_path) as runtime:
        first, second = map(int, answer(runtime.start("crew")).split(","))

    assert second - first < 5000


def test_adding_to_a_list_does_not_hash_all_of_it(tmp_path, monkeypatch):
    kit, sizes, digest = Kit(body=lambda kit, name: kit.data.append(name), data=["x" * 100] * 1000), [], codec.digest
    monkeypatch.setattr(codec, "digest", lambda tree: sizes.append(len(codec.dumps(tree))) or digest(tree))

    with Runtime({"crew": lambda: crew_of(clerk(pays("a"), kit))}, tmp_path) as runtime:
        answer(runtime.start("crew"))

    assert max(sizes) < 5000
