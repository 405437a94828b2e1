"""The sender, in this process, on a real store and real sockets."""

import asyncio
import base64
import threading
import time
from contextlib import closing, contextmanager

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from crewledger.flows.model.amp import AmpHooks
from crewledger.flows.model.errors import Conflict, Forbidden, InvalidRequest, UnknownId
from crewledger.flows.model.principal import Principal, local_principal
from crewledger.flows.model.request import Request
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.model.waits import Wait
from crewledger.flows.service.job_service import JobService
from crewledger.flows.service.maintenance import retention
from crewledger.flows.store import amp_hooks, outbox, webhook_sender
from crewledger.flows.store.records import Record, write_records
from crewledger.server.dispatch.webhooks import sender, transport
from crewledger.server.settings import Settings
from support.receiver import SECRET, Receiver
from support.sidecar import free_port
from support.waiting import wait_until

ME = local_principal()


@pytest.fixture
def jobs(connect):
    return connect()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(transport, "RETRY_DELAYS", (0.01, 0.01))
    monkeypatch.setattr(sender, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(sender, "_STANDBY_SECONDS", 0.02)
    monkeypatch.setattr(sender, "_FINISH_SECONDS", 0.01)


@contextmanager
def sending(jobs, url=None, hosts=("127.0.0.1",), secrets=(SECRET,)):
    settings = Settings.model_construct(webhook_url=url, webhook_allowed_hosts=hosts, webhook_secret=secrets)
    started, stop = threading.Event(), threading.Event()

    async def serve():
        async with sender.sending_webhooks(settings, jobs):
            started.set()
            await asyncio.to_thread(stop.wait)

    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    try:
        assert started.wait(60)
        yield
    finally:
        stop.set()
        thread.join()


def end_attempt(jobs, action_id, end):
    job = jobs.claim(action_id, "owner")
    event = end(job)
    job.event_count += 1
    jobs.states.save_attempt(job, "end", [event], lambda _: None)
    return job


def run(jobs, action_id, url=None, *, waits=False, crew="crew", answer="done"):
    jobs.admit(Request(crew, action_id, options=StartOptions(callback_url=url)))
    if waits:
        job = end_attempt(jobs, action_id, lambda job: job.leave_memory([Wait.of("feedback", "q")], None))
        jobs.settle_wait(job, "q", "yes")
    end_attempt(jobs, action_id, lambda job: job.complete({"raw": answer}))


def undelivered(jobs, who=ME, **filters):
    return JobService(jobs).deliveries(who, **filters).deliveries


def all_arrive(jobs):
    wait_until(lambda: not undelivered(jobs), pause=0.005)


def told(received):
    return [(each.body["data"]["action_id"], each.body["type"]) for each in received]


def test_both_addresses_get_the_job_view_signed_by_every_key(jobs, receiver):
    newer = "whsec_" + base64.b64encode(bytes(range(32))).decode()
    with sending(jobs, f"{receiver.url}/all", secrets=(newer, SECRET)):
        run(jobs, "job", f"{receiver.url}/own?key=a%2Fb", answer="caf\xe9")
        [to_all], [to_own] = receiver.wait("/all"), receiver.wait("/own")
    view = jobs.states.get("job").view().model_dump(mode="json")
    assert to_all.body == to_own.body == {"type": "job.completed", "timestamp": to_all.body["timestamp"], "data": view}
    assert Webhook(newer).verify(to_all.raw, to_all.headers)["data"]["output"]["raw"] == "caf\xe9"
    assert to_own.target == "/own?key=a%2Fb"


def test_a_retry_keeps_its_id_and_its_body_and_is_not_overtaken(jobs, receiver):
    receiver.answers["/own"] = [500, 404]
    run(jobs, "job", f"{receiver.url}/own", waits=True)
    with sending(jobs):
        all_arrive(jobs)
    *waiting, completed = got = receiver.got["/own"]
    assert [each.body["type"] for each in got] == ["job.waiting"] * 3 + ["job.completed"]
    assert len({(each.id, each.raw) for each in waiting}) == 1 and completed.id != waiting[0].id


def test_the_retries_last_a_day_and_respect_retry_after(jobs, receiver, monkeypatch):
    async def busy(_):
        return web.Response(status=429, headers={"Retry-After": "600"})

    monkeypatch.undo()
    assert 86_400 <= sum(transport.RETRY_DELAYS) < 90_000
    receiver.answers["/own"] = [busy]
    run(jobs, "job", f"{receiver.url}/own")
    with sending(jobs):
        [waiting] = wait_until(lambda: [each for each in undelivered(jobs) if each.attempts])
        assert (waiting.status, waiting.error) == ("pending", "HTTP 429")
        assert waiting.next_attempt_at.timestamp() > time.time() + 400
        JobService(jobs).resend(ME, waiting.delivery_id)
        all_arrive(jobs)


def test_a_failed_delivery_is_listed_without_its_secret_and_can_be_sent_again(jobs, receiver, caplog):
    service, dead = JobService(jobs), f"http://127.0.0.1:{free_port()}"
    receiver.answers["/s3cret"] = [503] * 3
    run(jobs, "job", f"{receiver.url}/s3cret", waits=True)
    run(jobs, "other", f"{dead}/s3cret", crew="other")
    with sending(jobs):
        wait_until(lambda: not undelivered(jobs, status="pending"))
        unreachable, refused = listed = undelivered(jobs, status="failed")
        assert (refused.type, refused.receiver, refused.attempts) == ("job.waiting", receiver.url, 3)
        assert (refused.error, unreachable.error) == ("HTTP 503", "ClientConnectorError")
        assert "s3cret" not in repr(listed) + caplog.text and refused.delivery_id in caplog.text
        first = service.deliveries(ME, limit=1)
        assert first.deliveries + undelivered(jobs, cursor=first.next_cursor) == listed

        limited = Principal(name="ops", roles=("operator",), crews=("crew",))
        assert undelivered(jobs, limited) == undelivered(jobs, action_id="job") == [refused]
        for other in ({"delivery_id": unreachable.delivery_id}, {"action_id": "other"}):
            with pytest.raises(UnknownId):
                service.resend(limited, **other)
        with pytest.raises(Forbidden):
            service.resend(Principal(name="app", roles=("caller",)))
        assert service.resend(limited).resent == 1
        assert receiver.wait("/s3cret", 5)[-1].id == refused.delivery_id
    [entry, *_] = service.audit(ME, action_id="job").entries
    assert (entry.actor, entry.action, entry.subject) == ("ops", "resent", refused.delivery_id)


def test_a_slow_receiver_with_a_backlog_holds_up_no_other(jobs, receiver, monkeypatch):
    monkeypatch.setattr(sender, "MAX_FOR_AN_ADDRESS", 2)
    monkeypatch.setattr(sender, "MAX_FOR_AN_ORIGIN", 3)
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 600)
    with closing(Receiver()) as stuck:
        receiver.held.add("/slow")
        for number in range(8):
            stuck.held.add(f"/{number}")
            run(jobs, f"slow-{number}", f"{receiver.url}/slow")
            run(jobs, f"stuck-{number}", f"{stuck.url}/{number}")
        run(jobs, "job", f"{receiver.url}/fast")
        with sending(jobs):
            receiver.wait("/fast")
            wait_until(lambda: (len(receiver.got["/slow"]), len(stuck.got)) == (2, 3))
            receiver.held.clear()
            stuck.held.clear()
            all_arrive(jobs)
    assert len(receiver.got["/slow"]) == len(stuck.got) == 8


def test_a_silent_receiver_times_out_and_an_endless_answer_is_not_read(jobs, receiver, monkeypatch):
    async def endless(request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(b"x" * 65_536)
            await asyncio.sleep(0)

    receiver.answers["/endless"] = [endless]
    run(jobs, "endless", f"{receiver.url}/endless")
    with sending(jobs):
        all_arrive(jobs)
    assert len(receiver.got["/endless"]) == 1

    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 0.02)
    receiver.held.add("/silent")
    run(jobs, "silent", f"{receiver.url}/silent")
    with sending(jobs):
        assert "no answer within" in wait_until(lambda: undelivered(jobs, status="failed"))[0].error


def test_nothing_reaches_an_unlisted_host_by_a_job_a_redirect_or_a_proxy(jobs, receiver, monkeypatch):
    async def redirect(_):
        return web.Response(status=307, headers={"Location": f"{unlisted.url}/redirected"})

    with closing(Receiver()) as unlisted:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, unlisted.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        receiver.answers["/moved"] = [redirect] * 3
        run(jobs, "moved", f"{receiver.url}/moved")
        run(jobs, "unlisted", f"{unlisted.url}/direct")
        with sending(jobs, hosts=(receiver.host,)):
            wait_until(lambda: not undelivered(jobs, status="pending"))
        errors = [each.error for each in undelivered(jobs)]
        assert errors == ["AIP_CREWAI_WEBHOOK_ALLOWED_HOSTS does not list its host", "HTTP 307"]
        assert not unlisted.got


def test_turning_on_skips_the_history_and_a_restart_loses_nothing(jobs, receiver, monkeypatch):
    monkeypatch.setattr(outbox, "_NUMBERED_AT_A_TIME", 2)
    for number in range(5):
        run(jobs, f"history-{number}")
    url = f"{receiver.url}/all"
    with sending(jobs, url):
        run(jobs, "first")
        receiver.wait("/all")
        all_arrive(jobs)
    run(jobs, "while down")
    with sending(jobs, url):
        receiver.wait("/all", 2)
        all_arrive(jobs)

    # Of the time without the setting, only the last day is made up for.
    with sending(jobs, hosts=()):
        run(jobs, "long ago")
        long_ago = "UPDATE outbox SET time = time - ? WHERE sequence IS NULL"
        jobs.database.write(lambda change: change.execute(long_ago, [webhook_sender.CATCH_UP_SECONDS + 60]).rowcount)
        run(jobs, "lately")
    with sending(jobs, url):
        receiver.wait("/all", 3)
        all_arrive(jobs)
    assert [action for action, _ in told(receiver.got["/all"])] == ["first", "while down", "lately"]


def test_what_is_pending_goes_to_a_changed_url_and_a_fork_keeps_its_own(jobs, receiver):
    receiver.held.add("/old")
    with sending(jobs, f"{receiver.url}/old"):
        run(jobs, "job", f"{receiver.url}/own")
        [old] = receiver.wait("/old")
    jobs.fork("job", "fork")
    end_attempt(jobs, "fork", lambda job: job.complete({}))
    with sending(jobs, f"{receiver.url}/new"):
        assert old.id in [each.id for each in receiver.wait("/new", 2)]
        all_arrive(jobs)
    assert ("fork", "job.completed") in told(receiver.got["/own"])


def test_two_servers_send_each_webhook_once_and_one_takes_over(connect, receiver):
    jobs, url = connect(), f"{receiver.url}/all"
    with sending(jobs, url):
        run(jobs, "first")
        receiver.wait("/all")
        (standby := sending(connect(), url)).__enter__()
        for number in range(10):
            run(jobs, str(number), waits=True)
        receiver.wait("/all", 21)
        all_arrive(jobs)
    try:
        run(jobs, "last")
        got = told(receiver.wait("/all", 22))
    finally:
        standby.__exit__(None, None, None)
    assert len(set(got)) == len(got) == 22
    assert all(got.index((str(n), "job.waiting")) < got.index((str(n), "job.completed")) for n in range(10))


@pytest.mark.parametrize(("archive", "erase"), [(True, False), (False, True), (True, True)])
def test_a_removed_job_is_told_by_its_ids_and_only_an_erase_drops_its_own_address(jobs, receiver, archive, erase):
    webhook_sender.turn_on(jobs.database)
    run(jobs, "job", f"{receiver.url}/own", answer="private")
    ids = {"action_id": "job", "state_id": jobs.states.get("job").id, "crew_id": "crew"}
    webhook_sender.queue_new_entries(jobs.database)
    if archive:
        jobs.states.archive("job")
    if erase:
        retention.erase(jobs, "job")
    with sending(jobs, f"{receiver.url}/all"):
        all_arrive(jobs)
    got = {path: [each.body["data"] for each in received] for path, received in receiver.got.items()}
    assert got == {"/all": [ids]} | ({} if erase else {"/own": [ids]})


def test_a_job_is_pruned_only_when_its_webhooks_have_arrived_or_failed(jobs, receiver):
    receiver.answers["/gone"] = [410]
    run(jobs, "own", f"{receiver.url}/own")
    run(jobs, "refused", f"{receiver.url}/gone")
    webhook_sender.turn_on(jobs.database)
    run(jobs, "not yet queued")
    assert retention.prune(jobs, 0) == 0
    with sending(jobs, f"{receiver.url}/all"):
        got = receiver.wait("/own") + receiver.wait("/all")
        wait_until(lambda: not undelivered(jobs, status="pending"), pause=0.005)
    assert [each.body["data"]["output"]["raw"] for each in got] == ["done", "done"]
    assert (retention.prune(jobs, 0), undelivered(jobs)) == (3, [])


def test_a_webhook_that_no_server_sends_does_not_keep_its_job_for_ever(jobs, receiver, monkeypatch):
    webhook_sender.turn_on(jobs.database)
    run(jobs, "job", f"{receiver.url}/own")
    monkeypatch.setattr(retention, "_WEBHOOK_GRACE_SECONDS", 0)
    assert (retention.prune(jobs, 0), undelivered(jobs)) == (1, [])


@pytest.mark.parametrize("late_answer", ["red", "blue"])
def test_a_resume_that_loses_a_race_changes_no_address(jobs, late_answer):
    job = jobs.admit(Request("crew", "job", amp_hooks=AmpHooks()))
    question = Record(began=1, key="feedback:q#0", kind="feedback", name="feedback", attempt=1, started_at=0, ref="q")
    jobs.database.write(lambda transaction: write_records(transaction, [question.row(job.id)]))
    end_attempt(jobs, "job", lambda job: job.leave_memory([Wait.of("feedback", "q")], None))
    JobService(jobs).resume_kickoff(ME, "job", "q", "red", "", first := {"amp.crew": "http://127.0.0.1/first"})
    with pytest.raises(Conflict):
        JobService(jobs).resume_kickoff(ME, "job", "q", late_answer, "", {"amp.crew": "http://127.0.0.1/late"})
    assert amp_hooks.read_hooks(jobs.database, job.id).urls == first


def test_without_webhooks_nothing_is_queued_or_numbered(jobs):
    with sending(jobs, hosts=()):
        run(jobs, "job")
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("crewledger-webhooks")]
    assert [jobs.database.read(f"SELECT * FROM {table}") for table in ("deliveries", "webhook_sender")] == [[], []]
    assert [row["sequence"] for row in jobs.database.read("SELECT sequence FROM outbox")] == [None]


def test_the_feed_moves_a_limited_reader_past_other_crews_and_bounds_a_page(jobs):
    service, limited = JobService(jobs), Principal(name="app", roles=("caller",), crews=("mine",))
    for number, crew in enumerate(["other", "mine", "other", "mine", "other"]):
        run(jobs, str(number), crew=crew, answer="x" * 600_000)

    def page(who, **options):
        found = service.feed(who, **options)
        return [event.sequence for event in found.events], found.next_cursor, found.has_more

    assert page(limited, limit=1) == ([2], 2, True)
    assert page(limited, cursor=2) == ([4], 5, False)
    assert page(limited, cursor=5) == ([], 5, False)
    assert page(ME) == ([1, 2], 2, True)
    for bad in ({"cursor": 6}, {"cursor": -1}, {"cursor": "1"}, {"limit": 0}):
        with pytest.raises(InvalidRequest):
            service.feed(ME, **bad)
