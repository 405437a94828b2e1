"""An effect waits until a synchronous standby has its intent. Otherwise a failover would let it happen again."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from crewledger.receipts import Ledger
from support.servers import Postgres, query
from support.waiting import wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture
def primary():
    with closing(Postgres().start()) as server:
        yield server


def configure(server, name, value):
    query(server.url(), f"ALTER SYSTEM SET {name} = '{value}'")
    query(server.url(), "SELECT pg_reload_conf()")
    wait_until(lambda: query(server.url(), f"SHOW {name}") == [(value,)])


def waiting_for_standby(server):
    with suppress(psycopg.OperationalError):
        return {pid for (pid,) in query(server.url(), "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'")}
    return set()


def committing(server, other_than=()):
    """The backends whose write to the ledger waits for the standby."""
    sql = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE 'INSERT INTO last_commits%'"
    return {pid for (pid,) in query(server.url(), sql)} - set(other_than)


def restart(server, _pid):
    server.crash()
    server.start()


def cancel(server, pid):
    query(server.url(), f"SELECT pg_cancel_backend({pid})")


def terminate(server, pid):
    query(server.url(), f"SELECT pg_terminate_backend({pid})")


@pytest.mark.parametrize(
    ("setting", "disturb"),
    [("on", restart), ("on", cancel), ("on", terminate), ("local", None), ("off", None), ("later local", None)],
)
def test_no_effect_is_performed_while_the_standby_is_away(primary, setting, disturb):
    performed = []
    if " " not in setting:
        configure(primary, "synchronous_commit", setting)
    with Ledger(primary.url()) as ledger, ThreadPoolExecutor(1) as pool:
        ledger.apply_once("first", {}, lambda key: None)
        configure(primary, "synchronous_commit", setting.split()[-1])
        configure(primary, "synchronous_standby_names", "standby")
        try:
            # The renewal of owners shows when the server has begun to hold commits back.
            wait_until(lambda: waiting_for_standby(primary), timeout=20)
            payment = pool.submit(ledger.apply_once, "pay", {}, performed.append)
            first = wait_until(lambda: performed or committing(primary))
            assert performed == []
            if disturb:
                disturb(primary, *first)
                wait_until(lambda: performed or committing(primary, other_than=first))
                assert performed == []
        finally:
            configure(primary, "synchronous_standby_names", "")
        assert (payment.result().status, performed) == ("applied", ["pay"])
