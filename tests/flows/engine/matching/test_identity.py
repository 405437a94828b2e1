"""A record answers only its own call, and still finds it when only what may differ does."""

import asyncio
import io
import os
import sqlite3
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from email.message import EmailMessage

import numpy
import pytest
import requests
from crewai.tools import BaseTool, tool
from pydantic import Field

from crewledger import flows
from crewledger.flows.testing import ScriptedModel, call
from crewledger.receipts import PayloadConflict
from support.ordinary import crew_of, deeds, did, effect, flow_of, pause, paused, way, ways


def step(body):
    return flows.resumable(flow_of(lambda flow: body()))


def mail_to(address):
    message = EmailMessage()
    message["To"] = address
    message.set_content("Hello")
    return message


def account_class():
    class Account:
        def __init__(self, number):
            self.number, self.withdrawals, self.opened = number, 0, time.time()
            self.token, self.session = uuid.uuid4().hex, requests.Session()

        @effect
        def withdraw(self, cents):
            self.withdrawals += 1
            did(f"withdraw {cents} from {self.number}")
            return self.number

    return Account


@ways("kill", stops="called with other arguments")
def test_one_account_does_not_take_the_record_of_another():
    account = account_class()

    def work():
        for number in "ab":
            if f"withdraw 5 from {number}" not in deeds():
                account(number).withdraw(5)
                pause()

    return step(work)


@pytest.mark.slow
@ways("kill")
def test_accounts_find_their_records_in_any_order_with_new_tokens_and_sessions():
    account = account_class()

    def work():
        paid = {number: account(number).withdraw(5) for number in ("ba" if way() == "recover" else "ab")}
        pause()
        return sorted(paid.items())

    return step(work)


@ways("kill")
def test_a_receiver_whose_counter_stood_elsewhere_finds_its_records():
    shared = account_class()("a")
    # As if other jobs had used it.
    shared.withdrawals = 0 if way() == "recover" else 17
    return step(lambda: ([shared.withdraw(cents) for cents in (1, 2)], pause(), shared.withdraw(3)))


@pytest.mark.slow
@ways("kill")
def test_a_tool_that_is_made_anew_finds_its_records():
    class Pay(BaseTool):
        name: str = "pay"
        description: str = "Pay."
        account: str
        api_key: str
        trace: str = Field(default_factory=lambda: uuid.uuid4().hex)

        def _run(self, cents: int) -> str:
            did(f"pay {cents} from {self.account}")
            return "paid"

    return lambda: crew_of([call("pay", cents=1), paused("{results}")], Pay(account="a", api_key=uuid.uuid4().hex))


@ways("kill")
def test_messages_clients_and_connections_are_known_by_their_contents():
    @effect
    def send(message, attachment, session, database):
        message["Message-ID"] = uuid.uuid4().hex
        did(f"mail {message['To']} {attachment.read()}")
        return str(message["To"])

    def work():
        order = ["a1", "b1", "a2"][:: -1 if way() == "recover" else 1]
        session, database = requests.Session(), sqlite3.connect(":memory:")
        sent = {each: send(mail_to(each[0]), io.StringIO(each[1]), session, database) for each in order}
        pause()
        return sorted(sent.items())

    return step(work)


@pytest.mark.slow
@ways("kill", stops="called with other arguments")
def test_a_message_does_not_take_the_record_of_another():
    send = effect(lambda message: did(message["To"]))
    return step(lambda: [(send(mail_to(address)), pause()) for address in "ab" if address not in deeds()])


@pytest.mark.slow
@ways("wait", "kill", stops="called with other arguments", held=True)
def test_a_generator_cannot_be_known_to_be_the_same():
    send = effect(lambda rows: did(list(rows)))
    return step(lambda: (send(row for row in "ab"), pause()))


@pytest.mark.slow
@ways("kill", stops="called with other arguments")
def test_records_of_two_classes_with_equal_fields_are_two_calls():
    @dataclass
    class Charge:
        cents: int

    @dataclass
    class Refund:
        cents: int

    carry_out = effect(lambda order: did(type(order).__name__))
    return step(lambda: [(carry_out(kind(5)), pause()) for kind in (Charge, Refund) if kind.__name__ not in deeds()])


@pytest.mark.slow
@ways("kill", stops="called with other arguments")
def test_a_nested_flow_is_known_by_an_input_that_cannot_be_stored():
    send = effect(lambda address: did(address))
    inner = flow_of(lambda flow: send(str(flow.state["message"]["To"])))
    return step(lambda: [(inner().kickoff({"message": mail_to(to)}), pause()) for to in "ab" if to not in deeds()])


@pytest.mark.slow
@ways("live")
def test_a_message_that_is_refused_before_any_contact_leaves_the_others_and_no_doubt():
    @effect
    def send(message):
        if message["To"] == "bad":
            raise ValueError("no such address")
        did(message["To"])

    def work():
        for address in ("a", "bad", "b"):
            with suppress(ValueError):
                send(mail_to(address))

    return step(work)


@pytest.mark.slow
@ways("wait", held=True)
def test_a_new_id_in_a_prompt_outlives_a_wait():
    pay = tool("pay")(effect(_pay))
    return step(
        lambda: crew_of([call("pay", name="a"), paused("{results}")], pay, text=uuid.uuid4().hex[:8]).kickoff().raw
    )


@pytest.mark.slow
@ways("wait", held=True)
def test_the_current_time_in_an_effects_arguments_outlives_a_wait():
    stamp = effect(lambda at: did("stamped"))
    return step(lambda: (stamp(datetime.now()), pause()))


@pytest.mark.slow
@ways("wait", held=False)
def test_an_id_that_a_finished_step_made_holds_nothing():
    stamp = effect(lambda reference: did("stamped"))
    return flow_of(
        lambda flow: flow.state.update(ref=str(uuid.uuid4())), lambda flow: (stamp(flow.state["ref"]), pause())
    )


def _pay(name: str) -> str:
    """Pay."""
    did(name)
    return "paid"


def asks_about(first, later):
    def work():
        subject = later if way() != "kill" else first
        answer = ScriptedModel(lambda messages: messages[-1]["content"]).call(f"Look at {subject}")
        pause()
        return answer

    return step(work)


@pytest.mark.slow
@ways("kill")
def test_a_prompt_with_another_date_as_data_is_new_work():
    return asks_about("the invoices of 2019-03-01", "the invoices of 2019-03-02")


@pytest.mark.slow
@ways("kill")
def test_a_prompt_with_another_id_or_hash_is_new_work():
    return asks_about(f"{uuid.UUID(int=1)} 0xdeadbeef01", f"{uuid.UUID(int=1)} 0xdeadbeef02")


@ways("kill")
def test_the_current_time_and_crewais_own_ids_may_differ():
    @tool("pay")
    def pay(name: str) -> str:
        """Pay."""
        did(name)
        return "paid"

    def work():
        crew = crew_of(
            [call("pay", name="a"), paused("{results}")], pay, text="At {now}, pay the bill of {due} for {who}."
        )
        return crew.kickoff({"now": datetime.now().isoformat(), "due": "2019-03-01", "who": str(crew.id)}).raw

    return step(work)


@pytest.mark.slow
@ways("kill", stops="the prompt of a model call")
def test_a_finished_task_is_not_asked_anew_if_a_later_one_paid():
    @tool("pay")
    def pay(name: str) -> str:
        """Pay."""
        did(name)
        return "paid"

    def factory():
        crew, payer = crew_of("Pay a."), crew_of([call("pay", name="a"), paused("done")], pay, text="Pay.")
        crew.agents[0].backstory = way()
        crew.tasks += payer.tasks
        crew.agents += payer.agents
        return crew

    return factory


def outcomes_of(tmp_path, work):
    with flows.Runtime({"case": flow_of(lambda flow: work())}, tmp_path) as runtime:
        job = runtime.start("case", {})
    assert job.status == "completed", job.error
    return job.output["raw"]


def test_other_values_under_one_business_key_conflict(tmp_path):
    paid = []

    @flows.effect(operation_id=lambda order: order)
    def refund(order, what):
        paid.append(order)

    def work():
        seen = []
        for order, make, values in (("o1", numpy.int64, (500, 500, 900)), ("o2", mail_to, "aab")):
            for value in values:
                try:
                    seen.append(refund(order, make(value)) or "done")
                except PayloadConflict:
                    seen.append("conflict")
        return seen

    assert (outcomes_of(tmp_path, work), paid) == (str(["done", "done", "conflict"] * 2), ["o1", "o2"])


def test_a_call_that_raised_is_not_repeated_though_it_changed_its_objects(tmp_path):
    tries = []

    class Mailer:
        def __init__(self, host):
            self.host, self.log = host, []

        @flows.effect
        def send(self, message):
            self.log.append("sending")
            message["X-Try"] = "1"
            tries.append((self.host, message["To"]))
            raise TimeoutError

    def work():
        mailer, message = Mailer("one"), mail_to("a")
        for sender, each in [
            *[(mailer, message)] * 2,
            (Mailer("one"), mail_to("a")),
            (mailer, mail_to("b")),
            (Mailer("two"), mail_to("a")),
        ]:
            with suppress(Exception):
                sender.send(each)

    outcomes_of(tmp_path, work)
    assert tries == [("one", "a"), ("one", "b"), ("two", "a")]


def test_no_credential_of_a_receiver_is_stored(tmp_path):
    class Client:
        def __init__(self):
            self.key_under_another_name = "hunter2-hunter2"

        @flows.effect
        async def send(self):
            return "sent"

    assert outcomes_of(tmp_path, lambda: asyncio.run(Client().send())) == "sent"
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_an_effect_that_raised_after_contact_is_listed_though_the_job_completes(tmp_path):
    @flows.effect
    def send():
        (tmp_path / "outbox").write_text("sent")
        raise TimeoutError

    def work(flow):
        with suppress(TimeoutError):
            send()

    with flows.Runtime({"case": flow_of(work)}, tmp_path / "state") as runtime:
        job = runtime.start("case", {})
    assert (job.status, [each.name for each in job.uncertain_effects]) == ("completed", ["send"])


def mailer_class():
    class Mailer:
        def __init__(self, host, key):
            self.host, self.api_key = host, key

        @effect
        def send(self):
            did(self.api_key[:1])

    return Mailer


@ways("kill", stops="another credential (api_key)")
def test_accounts_that_differ_only_in_their_keys_do_not_take_each_others_records():
    mailer = mailer_class()
    return step(lambda: [(mailer("smtp", key).send(), pause()) for key in "ab" if key not in deeds()])


@pytest.mark.slow
@ways("kill")
def test_a_key_of_the_environment_may_be_rotated():
    os.environ["MAIL_KEY"] = f"key-of-{way()}-attempt"
    mailer = mailer_class()
    return step(lambda: (mailer("smtp", os.environ["MAIL_KEY"]).send(), pause()))


@pytest.mark.slow
@ways("kill", stops="another value of 'ticket'")
def test_a_closure_does_not_take_the_record_of_another():
    def closer(ticket):
        return effect(lambda: did(ticket))

    return step(lambda: [(closer(ticket)(), pause()) for ticket in "ab" if ticket not in deeds()])


@pytest.mark.slow
@ways("kill")
def test_a_closure_from_before_the_step_may_have_another_address():
    port = os.getpid()

    @tool("ping")
    def ping() -> str:
        """Ping."""
        did(f"ping {port > 0}")
        return "pong"

    pong = effect(lambda: did(f"pong {port > 0}"))
    return step(lambda: (pong(), crew_of([call("ping"), paused("done")], ping).kickoff().raw))
