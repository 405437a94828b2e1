"""Retention, erasing, backups and doctor, on real servers and files."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from threading import Event

import portalocker
import pytest

from crewledger.flows.engine.recovery import uncertainty
from crewledger.flows.model.errors import Conflict, UnknownId
from crewledger.flows.model.request import Request
from crewledger.flows.model.views import JobError
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.service.maintenance import retention
from crewledger.flows.service.maintenance.backup import back_up
from crewledger.receipts import NotApplied, StoreError
from crewledger.receipts.db import sqlite as our_sqlite
from support.sidecar import TOKEN, Sidecar
from support.waiting import wait_until
from support.world import script

pytestmark = pytest.mark.slow

REGISTRY = "support.operated_crews:crews"


@pytest.fixture
def jobs(connect):
    return connect()


@pytest.fixture
def on_disk(tmp_path):
    with closing(Jobs.open(tmp_path / "jobs")) as opened:
        yield opened


def ended(jobs, action_id):
    return jobs.request_stop(jobs.admit(Request("crew", action_id, {"a": "secret"})).action_id, "cancel")


def attempt(jobs, operation_id, error):
    def perform(_):
        raise error

    with pytest.raises(error):
        jobs.ledger.apply_once(operation_id, {"cents": 5}, perform)
    return jobs.ledger.get(operation_id)


def test_erase_leaves_no_trace_of_a_job_or_its_copies(operated, tag):
    secret, spared = f"secret-{tag}", f"spared-{tag}"
    operated.run(f"{tag}-other", {"a": script(spared, pay=spared)}).raise_for_status()
    operated.run(tag, dict.fromkeys("abc", script(secret, pay=secret, words=3000)), "three").raise_for_status()
    for source, fork in ((tag, f"{tag}-fork"), (f"{tag}-fork", f"{tag}-grandchild")):
        operated.http.post(f"/jobs/{source}/fork", json={"action_id": fork}).raise_for_status()
        operated.settled(fork)
    last_task = [event for event in operated.events(tag) if event["event"] == "task_started"][-1]["data"]["task_id"]
    operated.run(f"{tag}-replay", {"task_id": last_task}, "three", operation="replay").raise_for_status()
    operated.http.delete(f"/jobs/{tag}-fork", headers={"X-AIP-Archive-Confirmation": f"{tag}-fork"}).raise_for_status()
    assert operated.stores(secret)

    erased = json.loads(operated.cli("erase", tag, "--json"))

    assert sorted(erased["forks"]) == [f"{tag}-fork", f"{tag}-grandchild", f"{tag}-replay"]
    assert not operated.stores(secret)
    assert spared in operated.settled(f"{tag}-other")["output"]["raw"]
    view = operated.settled(tag)
    assert (view["status"], view["content_removed"], view["output"]) == ("completed", "erased", None)
    assert operated.http.post(f"/jobs/{tag}/fork").status_code == 409
    assert operated.http.get("/audit", params={"action_id": tag}).json()["entries"][0]["action"] == "erased"


def test_an_erased_business_receipt_still_stops_a_repeat(operated, world, tag):
    inputs = {"order": tag, "cents": 9000, "memo": f"secret-{tag}"}
    operated.submit(tag, inputs, "transfer")
    [waiting] = wait_until(lambda: operated.http.get(f"/jobs/{tag}").json()["waiting_for"])
    assert "is running" in operated.cli("erase", tag, code=2)
    operated.cli("approve", waiting["approval_id"], "--note", f"secret-{tag}")
    assert operated.settled(tag)["status"] == "completed"

    operated.cli("erase", tag, "--url", operated.url)

    assert not operated.stores(f"secret-{tag}")
    assert operated.run(tag, inputs, "transfer").status_code == 409
    assert operated.run(f"{tag}-again", inputs, "transfer").json()["error_type"] == "UnstorableValue"
    assert world.count[f"effect:{tag}"] == 1


def test_erase_waits_for_an_uncertain_effect_to_be_resolved(operated, tag):
    output = operated.run(tag, {"a": script(tag, pay=f"secret-{tag}", tool="pay_then_time_out")}).json()
    [effect] = output["uncertain_effects"]
    assert effect["receipt_id"] in operated.cli("erase", tag, code=2)
    operated.cli("resolve", effect["receipt_id"], "applied", "--note", f"secret-{tag}")
    operated.cli("erase", operated.settled(tag)["state_id"])
    assert not operated.stores(f"secret-{tag}")
    assert "no job has" in operated.cli("erase", "nobody", code=2)


def test_inspect_says_that_a_job_was_erased_and_offers_no_resume(operated, tag):
    assert operated.run(tag, {}, "transfer").status_code == 502
    operated.http.post(f"/jobs/{tag}/erase").raise_for_status()
    shown = operated.cli("inspect", tag)
    assert ["Content", "erased"] in map(str.split, shown.splitlines())
    assert "crewledger resume" not in shown


def test_erase_says_when_a_reader_keeps_old_pages(on_disk, monkeypatch):
    monkeypatch.setattr(our_sqlite, "BUSY_SECONDS", 0.05)
    on_disk.database.disconnect()
    ended(on_disk, "job")
    with closing(sqlite3.connect(on_disk.database.name, isolation_level=None)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM inputs").fetchall()
        with pytest.raises(StoreError, match="try again"):
            retention.erase(on_disk, "job")
    assert retention.erase(on_disk, "job").action_id == "job"


def test_erasing_for_longer_than_sqlite_would_wait_fails_no_writer(on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(our_sqlite, "BUSY_SECONDS", 0.01)
    ended(on_disk, "job")
    # As in a store of the first release, which is written anew at its first erase.
    on_disk.database.write(lambda transaction: transaction.execute("PRAGMA user_version = 0").rowcount)
    rewriting, may_finish = Event(), Event()

    class SlowVacuum(sqlite3.Connection):
        def execute(self, sql, *parameters):
            if sql == "VACUUM":
                super().execute("BEGIN IMMEDIATE")
                rewriting.set()
                may_finish.wait(60)
                self.rollback()
            return super().execute(sql, *parameters)

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=SlowVacuum))
    on_disk.database.disconnect()
    with ThreadPoolExecutor() as pool:
        erasing = pool.submit(retention.erase, on_disk, "job")
        assert rewriting.wait(60)
        with closing(Jobs.open(tmp_path / "jobs")) as other:
            assert other.states.get("job").content_removed == "erased"
            writing = pool.submit(other.admit, Request("crew", "meanwhile"))
            assert not wait([erasing, writing], timeout=20 * our_sqlite.BUSY_SECONDS).done
            may_finish.set()
            assert (writing.result().phase, erasing.result().action_id) == ("queued", "job")


def test_a_server_stays_healthy_while_its_writers_wait_for_an_erase(operated):
    writers = [HTTPConnection("127.0.0.1", operated.http.base_url.port) for _ in range(64)]
    with portalocker.Lock(operated.folder / "state/flow-state.sqlite3-locks/writing", timeout=60):
        for writer in writers:
            writer.request("POST", "/unpause", headers={"Authorization": f"Bearer {TOKEN}"})
        assert [operated.http.get("/health").status_code for _ in range(5)] == [200] * 5
    for writer in writers:
        with closing(writer):
            assert writer.getresponse().status == 200


@pytest.mark.parametrize(
    "remove",
    [
        pytest.param(lambda jobs: jobs.states.archive("job"), id="archive"),
        pytest.param(lambda jobs: retention.erase(jobs, "job"), id="erase"),
        pytest.param(lambda jobs: retention.prune(jobs, 0), id="prune"),
    ],
)
def test_a_fork_is_refused_if_its_source_goes_after_it_was_read(jobs, remove, monkeypatch):
    ended(jobs, "job")
    insert = jobs.states.insert

    def remove_then_insert(*arguments):
        remove(jobs)
        return insert(*arguments)

    monkeypatch.setattr(jobs.states, "insert", remove_then_insert)
    with pytest.raises(Conflict, match="is gone"):
        jobs.fork("job", "fork")
    assert jobs.states.crew_of("action_id", "fork") is None
    assert jobs.database.read("SELECT * FROM inputs") == []


def test_erase_finds_an_archived_job_by_either_id(jobs):
    job = ended(jobs, "job")
    jobs.states.archive("job")
    assert [retention.erase(jobs, name).action_id for name in (" job ", job.id)] == ["job", "job"]
    with pytest.raises(UnknownId):
        retention.erase(jobs, "job\0\ud800")


def test_a_job_is_kept_while_a_receipt_that_it_does_not_own_leaves_it_in_doubt(jobs):
    receipt = attempt(jobs, "refund:1", TimeoutError)

    def fail_in_doubt(job, _):
        job.uncertain_effects = uncertainty.listed([receipt])
        return [job.fail(JobError(type="TimeoutError", message="late"))]

    jobs.states.change(jobs.admit(Request("crew", "job")).action_id, "settle", fail_in_doubt)
    assert retention.prune(jobs, 0) == 0
    with pytest.raises(Conflict, match=receipt.receipt_id):
        retention.erase(jobs, "job")
    jobs.resolve(receipt.receipt_id, "applied")
    assert retention.prune(jobs, 0) == 1


def test_an_effect_that_is_tried_again_after_an_erase_shows_its_payload(jobs):
    job = ended(jobs, "job")
    attempt(jobs, "refund:1", NotApplied)
    jobs.ledger.database.write(lambda ledger: ledger.execute("UPDATE receipts SET state_id = ?", [job.id]).rowcount)
    retention.erase(jobs, "job")
    assert jobs.ledger.get("refund:1").payload is None
    assert attempt(jobs, "refund:1", TimeoutError).payload == {"cents": 5}


def test_prune_goes_by_age_and_through_every_page(jobs, monkeypatch):
    monkeypatch.setattr(retention, "_JOBS_AT_A_TIME", 2)
    for name in "abcde":
        ended(jobs, name)
    jobs.admit(Request("crew", "queued"))
    assert [retention.prune(jobs, days) for days in (1, 0, 0)] == [0, 5, 0]
    assert [job.content_removed for job in jobs.states.page()] == [None, *["pruned"] * 5]


@pytest.mark.parametrize(
    "database", [pytest.param("sqlite", marks=pytest.mark.slow), pytest.param("postgresql", marks=pytest.mark.cluster)]
)
def test_a_server_prunes_what_is_settled_and_repeats_nothing(request, database, launch, world, tag):
    store = {"DATABASE_URL": request.getfixturevalue("postgres").new_database()} if database == "postgresql" else {}
    server = launch(REGISTRY=REGISTRY, **store)
    server.submit("waits", {}, "question")
    server.run("doubt", {"a": script(f"{tag}-doubt", pay="x", tool="pay_then_time_out")}).raise_for_status()
    server.run("tool", {"a": script(tag, pay=f"{tag}-tool")}).raise_for_status()
    first = server.run("business", {"order": tag}, "transfer").json()
    wait_until(lambda: server.http.get("/jobs/waits").json()["waiting_for"])
    server.kill()

    # A server with so short a period could prune an answer before its caller had read it.
    server = launch(REGISTRY=REGISTRY, RETENTION_DAYS=1e-9, **store)
    wait_until(lambda: "pruned 2 jobs" in (server.folder / "sidecar.log").read_text())
    server.kill()
    server = launch(REGISTRY=REGISTRY, **store)

    kept = [job["action_id"] for job in server.http.get("/jobs").json()["jobs"] if not job["content_removed"]]
    assert kept == ["doubt", "waits"]
    assert server.events("business") == []
    assert server.run("business", {"order": tag}, "transfer").status_code == 409
    assert server.run("again", {"order": tag}, "transfer").json()["raw"] == first["raw"]
    assert world.count[f"effect:{tag}"] == 1
    assert f"{tag}-tool" not in server.http.get("/receipts").text
    assert [r["action_id"] for r in server.http.get("/receipts").json()["receipts"]] == ["business", "tool", "doubt"]


def test_a_restored_job_waits_for_review_and_keeps_its_receipts(operated, world, tag, tmp_path):
    operated.run(f"{tag}-done", {"a": script(f"{tag}-done")}).raise_for_status()
    world.hold(f"model:{tag}:1")
    operated.submit(tag, {"a": script(tag, pay=tag)})
    world.reached(f"model:{tag}:1")
    made = json.loads(operated.cli("backup", str(tmp_path / "state"), "--json"))
    world.release(f"model:{tag}:1")
    assert tag in made["unfinished"] and operated.settled(tag)["status"] == "completed"
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "state", *(tmp_path / "state").iterdir())} == {0}
    assert "not empty" in operated.cli("backup", str(tmp_path / "state"), code=2)

    restored = Sidecar(tmp_path, world.url, REGISTRY=REGISTRY).start()
    try:
        held = restored.settled(tag)
        assert (held["phase"], held["error"]["type"], held["uncertain_outcome"]) == ("needs_review", "Restored", True)
        assert restored.settled(f"{tag}-done") == operated.settled(f"{tag}-done")
        restored.http.post(f"/jobs/{tag}/resume").raise_for_status()
        assert restored.settled(tag)["status"] == "completed"
        assert world.count[f"effect:{tag}"] == world.count[f"model:{tag}:0"] == 1
    finally:
        restored.kill()


def test_a_backup_has_the_receipts_of_work_done_while_it_was_taken(on_disk, tmp_path, monkeypatch):
    job, copy_state = on_disk.admit(Request("crew", "job")), on_disk.database.copy_to

    def copy_then_work(path):
        copy_state(path)
        on_disk.ledger.apply_once("meanwhile", {}, lambda _: "paid")
        on_disk.ledger.raise_fence(job.id, 9)

    monkeypatch.setattr(on_disk.database, "copy_to", copy_then_work)
    back_up(on_disk, tmp_path / "copy")
    with closing(Jobs.open(tmp_path / "copy")) as copy:
        assert copy.ledger.get("meanwhile").result == "paid"
        assert copy.states.get("job").phase == "needs_review"
        assert copy.ledger.database.read("SELECT * FROM fences") == []


def test_a_backup_can_be_fetched_from_a_server(operated, tag, tmp_path):
    output = operated.run(tag, {"order": tag}, "transfer").json()
    operated.cli("backup", str(tmp_path / "copy"), "--url", operated.url)
    with closing(Jobs.open(tmp_path / "copy")) as copy:
        assert copy.states.get(tag).output == output
        assert copy.ledger.get(f"transfer:{tag}").status == "applied"
    assert not list((operated.folder / "state").glob(".partial-*"))


def test_doctor_passes_a_sound_server_and_makes_nothing(operated, tmp_path):
    folder = tmp_path / "new"
    report = json.loads(operated.cli("doctor", "--json", "--state-file", str(folder / "runs.json")))
    assert report["ok"] and not folder.exists()
    assert "transfer" in {check["name"]: check["detail"] for check in report["checks"]}["registry"]


def test_doctor_asks_a_server_whether_it_is_ready(operated):
    assert "is ready" in operated.cli("doctor", "--url", operated.url)
    assert "bearer token" in operated.cli("doctor", "--url", operated.url, "--token", "wrong", code=1)


def test_doctor_names_each_fault(operated, tmp_path, monkeypatch):
    folder = tmp_path / "copy"
    operated.cli("backup", str(folder))
    folder.chmod(0o755)
    with open(folder / "flow-state.sqlite3", "r+b") as file:
        file.seek(-4096, 2)
        file.write(b"\xff" * 4096)
    shutil.copy(folder / "flow-state.sqlite3", tmp_path / "before")
    monkeypatch.setitem(operated.env, "CREWAI_DISABLE_TELEMETRY", "false")
    flags = ["--state-file", str(folder / "runs.json"), "--registry", "nowhere:crews", "--allowed-operations", "fly"]

    report = json.loads(operated.cli("doctor", "--json", *flags, code=1))

    statuses = {check["name"]: check["status"] for check in report["checks"]}
    failed = dict.fromkeys(("settings", "permissions", "database integrity", "registry"), "failed")
    assert statuses.items() >= (failed | {"CrewAI seams": "ok", "egress": "warning"}).items()
    assert (folder / "flow-state.sqlite3").read_bytes() == (tmp_path / "before").read_bytes()
