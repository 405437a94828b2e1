"""Delegation to a remote agent, which answers on loopback and keeps its own count."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from crewai.a2a import A2AClientConfig
from crewai.a2a.utils import delegation

from crewledger.flows import Entry, Policy
from support.lab import JOB, answer, first_time, stop
from support.shapes.parts import clerk, crew_of, one_step

pytestmark = pytest.mark.slow


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        modes = {"defaultInputModes": ["text/plain"], "defaultOutputModes": ["text/plain", "application/json"]}
        about = {"name": "Shop", "description": self.server.description, "version": "1", "skills": []}
        self.reply(about | modes | {"url": self.server.url, "capabilities": {"streaming": False}})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.orders.append(request["params"]["message"]["parts"][0]["text"])
        if not self.server.hangs_up:
            said = {"kind": "message", "messageId": "m", "role": "agent", "parts": [{"kind": "text", "text": "No. 41"}]}
            self.reply({"jsonrpc": "2.0", "id": request["id"], "result": said})

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def shop():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Shop)
    server.orders, server.hangs_up, server.description = [], False, "Takes orders"
    server.url = f"http://127.0.0.1:{server.server_port}/"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def buyer(url, before_turn=lambda: None, **options):
    """Orders until it is told an order's number, or that it must not order again."""
    endpoint = f"{url}.well-known/agent-card.json"

    def turn(messages):
        before_turn()
        heard = next((words for words in ("No. 41", "was not performed again") if words in str(messages)), None)
        return {"a2a_ids": [] if heard else [endpoint], "message": heard or "Ten chairs", "is_a2a": not heard}

    return clerk([turn], a2a=A2AClientConfig(endpoint=endpoint, **options))


def buying(url, **options):
    return lambda: crew_of(buyer(url), **options)


WAYS = {
    "crew": buying,
    "async crew": lambda url: one_step(lambda _: asyncio.run(crew_of(buyer(url)).akickoff()).raw),
    "agent": lambda url: one_step(lambda _: buyer(url, trust_remote_completion_status=True).kickoff("Buy").raw),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_message_is_sent_once_though_the_remote_agent_has_changed_since(lab, shop, way):
    lab.start(WAYS[way](shop.url), kill="after-receipt")
    shop.description = "Closed"

    assert (answer(lab.recover()), shop.orders) == ("No. 41", ["Ten chairs"])


def test_a_message_cut_short_is_uncertain_until_a_person_gives_the_reply(lab, shop):
    lab.start(buying(shop.url), kill="after-effect")
    job = lab.recover()
    assert "'a2a_delegation'" in stop(job)

    receipt = job.uncertain_effects[0].receipt_id
    job = lab.then(lambda runtime: (runtime.resolve(receipt, "applied", "No. 41"), runtime.resume(JOB))[1])
    assert (answer(job), shop.orders) == ("No. 41", ["Ten chairs"])


def test_a_message_whose_reply_was_lost_is_not_sent_again(lab, shop):
    shop.hangs_up = True
    lab.start(buying(shop.url), kill="before-settle")
    job = lab.recover()

    assert (answer(job), shop.orders, len(job.uncertain_effects)) == ("was not performed again", ["Ten chairs"], 1)


def rejects_once(output):
    return not first_time("check"), output.raw


def test_a_guardrails_retry_does_not_order_again(lab, shop):
    job = lab.start(buying(shop.url, guardrail=rejects_once))

    assert (answer(job), shop.orders) == ("No. 41", ["Ten chairs"])


def test_a_turn_that_is_retried_after_a_provider_error_orders_once(lab, shop):
    url, orders_due = shop.url, iter([False, True])

    def target():
        return crew_of(buyer(url, lambda: next(orders_due, False) and first_time("outage") and 1 / 0))

    lab.start(target, kill="before-settle")

    assert (answer(lab.recover()), shop.orders) == ("No. 41", ["Ten chairs"])


def test_an_error_before_the_message_is_sent_leaves_no_doubt(lab, shop):
    url = shop.url

    def target():
        delegation.validate_auth_against_agent_card = lambda *_: first_time("refusal") and 1 / 0
        return buying(url)()

    job = lab.start(target)
    assert (job.phase, job.error.type, job.uncertain_effects, shop.orders) == ("done", "ZeroDivisionError", [], [])

    assert (answer(lab.resume()), shop.orders) == ("No. 41", ["Ten chairs"])


@pytest.mark.parametrize(
    ("policy", "ending"),
    [
        (Policy(allowed_tools=[]), "ToolNotAllowed"),
        (Policy(max_tool_calls=0), "BudgetExceeded"),
        (Policy(needs_approval=["a2a_delegation"]), "awaiting_approval"),
    ],
    ids=["allowed", "budget", "approval"],
)
def test_a_policy_sees_a_delegation_as_a_tools_call(lab, shop, policy, ending):
    job = lab.start(Entry(buying(shop.url), policy=policy))

    assert (job.error.type if job.error else job.phase, shop.orders) == (ending, [])


def test_a_remote_agent_is_allowed_and_declared_read_only_by_its_endpoint(lab, shop):
    names = [f"{shop.url}.well-known/agent-card.json"]
    job = lab.start(Entry(buying(shop.url), read_only=names, policy=Policy(allowed_tools=names)))

    assert (answer(job), job.receipts) == ("No. 41", [])
