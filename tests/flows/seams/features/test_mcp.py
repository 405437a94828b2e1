"""Tools of an MCP server, which runs as a process of its own and keeps its own count."""

import re
import threading
from functools import partial
from http.server import ThreadingHTTPServer

import pytest
from crewai.mcp import MCPServerHTTP, client
from crewai.tools.mcp_tool_wrapper import MCPToolWrapper

from crewledger.flows import Entry
from crewledger.flows.testing import happened
from support import mcp_bank
from support.lab import answer, stop
from support.shapes.crews import mcp_crew
from support.shapes.parts import clerk, crew_of, pay, pays


def payments(lab):
    return (lab.folder / "payments").read_text().split()


def test_a_call_cut_short_is_uncertain_and_is_named_without_its_servers_command_line(lab):
    lab.start(lambda: mcp_crew("a"), kill="after-effect")

    assert re.match(r"OutcomeUncertain: the effect 'mcp_\w{6}_pay'", stop(lab.recover()))
    assert payments(lab) == ["a"]


def test_a_call_that_times_out_or_reports_an_error_is_sent_once(lab):
    def target():
        ask = client.MCPClient._call_tool_impl

        async def times_out_on_slow(self, name, arguments):
            reply = await ask(self, name, arguments)
            if arguments["name"] == "slow":
                raise TimeoutError
            return reply

        client.MCPClient._call_tool_impl = times_out_on_slow
        return mcp_crew("slow", "fails", "slow", "fails")

    lab.start(target, kill="before-settle")
    job = lab.recover()

    assert "no reply from the bank" in answer(job)
    assert (payments(lab), len(job.uncertain_effects)) == (["slow", "fails"], 2)


def test_a_tool_is_declared_read_only_by_the_name_that_its_server_gives_it(lab):
    job = lab.start(Entry(lambda: mcp_crew("a"), read_only=["pay"]))

    assert (answer(job), job.receipts) == ("paid a", [])


def test_a_call_to_a_server_named_by_its_address_is_not_sent_again_either(lab):
    def target():
        async def lose_the_reply(_, **arguments):
            happened("sent")
            raise TimeoutError

        MCPToolWrapper._execute_tool = lose_the_reply
        remote = MCPToolWrapper(mcp_server_params={}, tool_name="pay", tool_schema={}, server_name="bank")
        return crew_of(clerk(pays("a", tool="bank_pay"), remote))

    job = lab.start(target)

    assert (lab.happened, len(job.uncertain_effects)) == (["sent"], 1)


@pytest.fixture
def http_bank(lab):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(mcp_bank.OverHttp, lab.folder / "payments"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}/mcp"
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("given_as", ["configuration", "address"])
def test_over_http_a_call_is_sent_once_and_a_reported_error_stays_uncertain(lab, http_bank, given_as):
    def target():
        if given_as == "address":
            # What CrewAI makes of an address, which it takes only if that begins with https.
            remote = MCPToolWrapper({"url": http_bank}, "pay", {"args_schema": pay.args_schema}, "bank")
        else:
            [remote] = clerk("idle").get_mcp_tools([MCPServerHTTP(url=http_bank)])
        remote.name = "pay"
        return crew_of(clerk(pays("fails", "a", "fails", "b"), remote))

    lab.start(target, kill="after-receipt")
    job = lab.recover()

    assert re.fullmatch("no reply from the bank, paid a, .*was not performed again.*, paid b", answer(job))
    assert (payments(lab), len(job.uncertain_effects)) == (["fails", "a", "b"], 1)
