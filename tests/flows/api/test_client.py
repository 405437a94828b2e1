"""`Client` on a bad network: lost answers, a server that restarts, and addresses that are unfit for a token."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from crewledger.flows import Client, Forbidden, InvalidRequest, QueueFull, ServerUnavailable
from support.sidecar import TOKEN, free_port
from support.world import script


class Proxy(ThreadingHTTPServer):
    """Passes requests on to a server. `faults` has, by the last word of a POST's path, what to do to the next ones."""

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), Forward)
        self.behind, self.faults, self.posts = server, {}, Counter()
        self.url = f"http://127.0.0.1:{self.server_port}"


class Forward(BaseHTTPRequestHandler):
    def do_GET(self):
        self.forward(None)

    def do_POST(self):
        self.server.posts[word := self.path.rpartition("/")[2]] += 1
        self.forward(next(self.server.faults.get(word, iter(())), None))

    def forward(self, fault):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if isinstance(fault, tuple):
            return self.answer(*fault)
        answer = self.server.behind.http.request(self.command, self.path, content=body, headers=dict(self.headers))
        return None if fault == "lose the answer" else self.answer(answer.status_code, answer.content)

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(operated):
    with Proxy(operated) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(proxy):
    with Client(proxy.url, TOKEN) as opened:
        yield opened


def test_a_lost_answer_makes_no_second_job_fork_or_feedback(proxy, client, tag):
    proxy.faults = {
        "jobs": iter(["lose the answer", (502, b"<html>Bad Gateway</html>"), (429, b'{"detail": "full"}')]),
        **{word: iter(["lose the answer"]) for word in ("feedback", "fork")},
    }
    job = client.start("question", tags={"run": tag})
    assert client.feedback(job.action_id, "blue").output["raw"] == "You said blue"
    fork = client.fork(job.action_id)
    assert proxy.posts == {"jobs": 4, "feedback": 2, "fork": 2}
    assert [each.action_id for each in client.list(tags={"run": tag}) if not each.forked_from] == [job.action_id]
    assert [each.action_id for each in client.list() if each.forked_from == job.action_id] == [fork.action_id]


def test_what_is_not_safe_to_repeat_is_sent_once(proxy, client, tag):
    [effect] = client.start("lost-reply", {"order": tag}, action_id=tag).uncertain_effects
    proxy.faults = {"resolve": iter(["lose the answer"]), "resume": iter([(503, b'{"detail": "stopping"}')])}
    with pytest.raises(ServerUnavailable, match="may have been carried out"):
        client.resolve(effect.receipt_id, "applied", "paid")
    with pytest.raises(ServerUnavailable, match="stopping"):
        client.resume(tag)
    assert (proxy.posts["resolve"], proxy.posts["resume"]) == (1, 1)


def test_when_the_retries_run_out(proxy):
    proxy.faults = {"jobs": iter([(429, b'{"detail": "full"}'), (200, b"<html>"), (302, b""), "lose the answer"])}
    with Client(proxy.url, TOKEN, retry_seconds=0) as client:
        with pytest.raises(QueueFull):
            client.submit("question")
        for _ in range(2):
            with pytest.raises(ServerUnavailable, match="not as crewledger would"):
                client.submit("question")
        with pytest.raises(ServerUnavailable, match=r"action_id='act_\w+'") as lost:
            client.submit("question")
        assert client.cancel(str(lost.value).split("'")[-2]).status == "cancelled"


def test_a_wrong_token_is_forbidden(operated):
    with Client(operated.url, "wrong") as client, pytest.raises(Forbidden, match="bearer token"):
        client.list()


def test_a_timeout_and_a_cancel_end_a_wait_for_a_server_that_is_down():
    async def cancelled(waiting):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(waiting, 0.05)

    with Client(f"http://127.0.0.1:{free_port()}", TOKEN) as client:
        with pytest.raises(TimeoutError, match="no answer from"):
            client.wait("job", timeout=0.05)
        asyncio.run(cancelled(client.wait_async("job")))
        asyncio.run(cancelled(anext(client.events_async("job"))))


@pytest.mark.parametrize("address", ["http://crews.invalid", "127.0.0.1:8090", "http://me:word@127.0.0.1", "", None])
def test_an_address_that_is_unfit_for_a_token_is_refused_unsent(address):
    with pytest.raises(InvalidRequest, match="the url"):
        Client(address, TOKEN)


def test_a_bad_token_is_not_quoted():
    with pytest.raises(InvalidRequest, match="the token must") as refusal:
        Client("http://127.0.0.1:8090", "secret\r\nX: y")
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
def test_waits_streams_and_a_submit_ride_out_a_kill_of_the_server(launch, world, tag):
    server, has_read = launch(), threading.Semaphore(0)

    def read():
        return [has_read.release() or event for event in client.events(tag)]

    async def read_async():
        return [event async for event in client.events_async(tag)]

    with Client(server.url, TOKEN, retry_seconds=120) as client, ThreadPoolExecutor(4) as pool:
        world.hold(f"model:{tag}:1")
        client.submit("one", {"a": script(tag, pay=tag, words=5)}, action_id=tag)
        streams = [pool.submit(read), pool.submit(asyncio.run, read_async())]
        waited = pool.submit(client.wait, tag)
        world.reached(f"model:{tag}:1")
        has_read.acquire()
        server.kill()
        late = pool.submit(client.start, "one", {"a": script(f"{tag}-late")})
        world.release(f"model:{tag}:1")
        server.start()

        assert (waited.result().status, waited.result().attempt, late.result().status) == ("completed", 2, "completed")
        stored = list(client.events(tag))
    assert [event.sequence for event in stored] == list(range(waited.result().event_count))
    assert streams[0].result() == streams[1].result() == stored
    assert world.count[f"effect:{tag}"] == 1
