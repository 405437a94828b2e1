"""What only a database across a network can do: lose a reply, go away, and be unable to tell who is dead."""

import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from crewledger.flows import Runtime, demo
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import IncompatibleStore, Ledger, NotApplied, OutcomeUncertain, StoreError
from crewledger.receipts.support.errors import StoreUnavailable
from support.servers import PASSWORD, query
from support.waiting import wait_until

pytestmark = pytest.mark.cluster

COUNT = "INSERT INTO fences VALUES ('count', 1) ON CONFLICT (state_id) DO UPDATE SET fence = fences.fence + 1"


class Relay:
    """Passes connections on to PostgreSQL, and can cut one just before or just after its next commit."""

    def __init__(self, port):
        self.cut = None
        self._upstream, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._upstream))
                threading.Thread(target=self._pass_on, args=(*ends, "before"), daemon=True).start()
                threading.Thread(target=self._pass_on, args=(*reversed(ends), "after"), daemon=True).start()

    def _pass_on(self, source, sink, moment):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if self.cut == moment and b"COMMIT\0" in data:
                    self.cut = None
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_commit_that_gets_no_reply_counts_once(postgres, url, connect, moment):
    with closing(Relay(postgres.port)) as relay:
        ledger = connect(url=url.replace(f":{postgres.port}/", f":{relay.port}/")).ledger
        relay.cut = moment
        assert ledger.database.write(lambda transaction: transaction.execute(COUNT).rowcount) == 1
        assert relay.cut is None and ledger.database.read("SELECT fence FROM fences") == [{"fence": 1}]

        performed, relay.cut = [], moment

        def perform(key):
            performed.append(relay.cut)
            relay.cut = moment
            return "paid"

        assert ledger.apply_once("pay", {}, perform).result == "paid"
        assert (performed, relay.cut, ledger.get("pay").status) == ([None], None, "applied")


def test_a_frozen_writer_loses_its_locks_and_writes_once_when_it_wakes(connect):
    frozen, other = connect().ledger.database, connect().ledger.database
    holding, wake = threading.Event(), threading.Event()

    def freeze(transaction):
        transaction.execute(COUNT)
        holding.set()
        wake.wait()

    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(frozen.write, freeze)
        holding.wait()
        try:
            other.write(lambda transaction: transaction.execute(COUNT).rowcount)
        finally:
            wake.set()
        stuck.result()
    assert other.read("SELECT fence FROM fences") == [{"fence": 2}]


def test_a_result_outlasts_an_outage(postgres, connect):
    jobs, down = connect(), threading.Event()

    with ThreadPoolExecutor(1) as pool:
        applied = pool.submit(jobs.ledger.apply_once, "pay", {}, lambda _: postgres.crash() or down.set() or "paid")
        try:
            # A renewal can fail while the old server is still ending, and no new one starts before it has.
            wait_until(down.is_set)
            wait_until(lambda: jobs.database.connections.last_failure > 0)
            with pytest.raises(StoreUnavailable):
                jobs.check()
        finally:
            postgres.start()
        assert applied.result().result == "paid"
    assert connect().ledger.get("pay").result == "paid"


def not_found(_):
    raise NotApplied


@pytest.fixture
def silent(connect, tmp_path):
    """An effect in flight on a node that has stopped renewing its owners. Calling this lets the effect return."""
    ledger, began, go_on = connect(tmp_path / "silent", renew_leases=False).ledger, threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(ledger.apply_once, "pay", {}, lambda _: (began.set(), go_on.wait()) and "late")
        began.wait()
        other = connect().ledger
        wait_until(lambda: other.get("pay").status == "uncertain")
        yield lambda: go_on.set() or late.result()
        go_on.set()


def test_the_effect_of_a_silent_owner_is_not_performed_and_its_late_result_counts(connect, silent):
    ledger, performed = connect().ledger, []
    for conduct in ({}, {"reconcile": not_found}, {"idempotent": True}, {"reconcile": not_found, "idempotent": True}):
        with pytest.raises(OutcomeUncertain):
            ledger.apply_once("pay", {}, performed.append, **conduct)
    assert silent().result == ledger.apply_once("pay", {}, performed.append).result == "late"
    assert not performed


def test_a_yes_settles_the_effect_of_a_silent_owner_for_good(connect, silent):
    ledger = connect().ledger
    assert ledger.apply_once("pay", {}, pytest.fail, reconcile=lambda _: "found").result == "found"
    with pytest.raises(OutcomeUncertain):
        silent()
    assert ledger.get("pay").result == "found"


def test_only_its_own_node_can_declare_an_owner_dead(connect, tmp_path):
    owners = connect(tmp_path / "node", renew_leases=False).database.owners
    owner = owners.take()
    shutil.copytree(tmp_path / "node", tmp_path / "clone")
    clone, elsewhere = connect(tmp_path / "clone").database.owners, connect().database.owners
    clone.renew_leases()
    assert not clone.dead(owner.token)
    owner.end()
    assert not elsewhere.dead(owner.token)
    owners.renew_leases()
    assert elsewhere.dead(owner.token)


def test_commits_are_synced_whatever_the_server_prefers(url, connect):
    query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    assert connect().database.read("SHOW synchronous_commit") == [{"synchronous_commit": "on"}]


def test_a_lost_ledger_and_a_narrow_encoding_are_refused(postgres, url, connect):
    connect()
    query(url, "DROP SCHEMA crewledger_receipts CASCADE")
    with pytest.raises(IncompatibleStore, match="every effect could happen again"):
        connect()
    with pytest.raises(StoreError, match="LATIN1"):
        connect(url=postgres.new_database("ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0"))


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://crewledger:wrong-{password}@{server}/postgres",
        "postgresql://crewledger:{password}@{server}/absent",
        "postgresql://crewledger:{password}%zz@{server}/postgres",
        "postgresql://crewledger:a@{password}@{server}/postgres",
        "postgresql://crewledger:{password}/a@{server}/postgres",
        "postgresql://crewledger@{server}/postgres?password={password}&unknown=1",
        "mysql://crewledger:{password}@{server}/postgres",
    ],
)
def test_a_bad_url_is_refused_without_its_password(postgres, template):
    with pytest.raises(StoreError) as refusal:
        Jobs.connect(template.format(password=PASSWORD, server=f"127.0.0.1:{postgres.port}"))
    assert PASSWORD not in str(refusal.value) and refusal.value.__cause__ is None


def test_python_takes_a_url_in_place_of_a_path(url):
    with Runtime(demo.registry, url) as runtime, Ledger(url) as ledger:
        job = runtime.start("support", {"order": "A-1001"})
        assert job.status == "completed" and ledger.of_job(job.state_id)


def test_the_flow_persistence_keeps_state_and_pending_feedback(url):
    from crewai.flow.async_feedback.types import PendingFeedbackContext

    from crewledger.flows.postgres_persistence import PostgresFlowPersistence

    persistence = PostgresFlowPersistence(url)
    asked = PendingFeedbackContext("flow", "Drafting", "review", "a draft", "Is it good?")
    persistence.save_state("flow", "draft", {"step": 1})
    persistence.save_pending_feedback("flow", asked, {"step": 2})
    assert persistence.load_pending_feedback("flow") == ({"step": 2}, asked)
    persistence.clear_pending_feedback("flow")
    assert (persistence.load_state("flow"), persistence.load_pending_feedback("flow")) == ({"step": 2}, None)
    assert persistence.load_state("another") is None and PASSWORD not in f"{persistence!r}{persistence.model_dump()}"
