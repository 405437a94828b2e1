"""Set-ups that would give wrong answers are refused, and `migrate` leads from one machine to several."""

import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from crewledger.flows.model.request import Request
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store.directory import LEDGER_FILE, STATE_FILE
from crewledger.flows.store.postgres import STATE_SCHEMA
from crewledger.receipts.db.postgres.database import LEDGER_SCHEMA
from support.cluster import CREWLEDGER
from support.servers import PASSWORD, query
from support.sidecar import free_port
from support.world import script

pytestmark = pytest.mark.cluster


def crewledger(*arguments, folder):
    return subprocess.run([CREWLEDGER, *map(str, arguments)], cwd=folder, capture_output=True, text=True)


def refusal(done):
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and PASSWORD not in line + done.stdout
    return line


def refused_start(node):
    return refusal(subprocess.run(node.command, env=node.env, cwd=node.folder, capture_output=True, text=True))


def test_half_a_set_up_is_refused(cluster):
    assert "needs AIP_CREWAI_DATABASE_URL" in refused_start(cluster.prepare(DATABASE_URL=None))
    assert "TEMPORAL_ADDRESS" in refused_start(cluster.prepare("worker", TEMPORAL_ADDRESS=None))
    assert "password authentication" in refused_start(cluster.prepare(DATABASE_URL=cluster.url.replace("@", "x@")))
    assert "cannot reach Temporal" in refused_start(cluster.prepare(TEMPORAL_ADDRESS=f"127.0.0.1:{free_port()}"))


def test_a_state_directory_never_changes_stores_unnoticed(cluster, postgres, tmp_path):
    Jobs.open(tmp_path / "local").close()
    assert "crewledger migrate" in refused_start(cluster.prepare(STATE_FILE=tmp_path / "local" / "runs.json"))
    Jobs.connect(cluster.url, tmp_path / "member").close()
    member = {"STATE_FILE": tmp_path / "member" / "runs.json", "TEMPORAL_ADDRESS": None}
    assert "are in PostgreSQL" in refused_start(cluster.prepare(DATABASE_URL=None, **member))
    assert "belongs to a store" in refused_start(cluster.prepare(DATABASE_URL=postgres.new_database(), **member))


def test_nodes_that_follow_an_artifact_must_share_their_training_directory(cluster, tmp_path):
    guided = {"REGISTRY": "support.cluster_crews:guided"}
    cluster.start(2, **guided, TRAINING_DIR=tmp_path / "shared")
    assert "is not the one that the cluster has used" in refused_start(cluster.prepare(**guided))


def test_a_node_with_other_files_gives_no_answer_from_them(cluster, tag):
    [first] = cluster.start(1, ALLOWED_OPERATIONS="run,train,memory_reset")
    training = {"artifact_name": "clerk.json", "n_iterations": 1, "inputs": {"a": script(tag)}}
    first.run(f"{tag}-train", training, "coached", operation="train").raise_for_status()
    first.run(tag, {}, "visits-locally").raise_for_status()
    jobs = [
        {"input": {"id": first.view(tag)["state_id"]}, "crew": "visits-locally"},
        {"input": {}, "crew": "remembers"},
        {"input": {"command_type": "memory"}, "crew": "remembers", "operation": "memory_reset"},
    ]
    for number, job in enumerate(jobs):
        first.run(f"{tag}-first-{number}", **job).raise_for_status()
    first.kill()
    assert "AIP_CREWAI_TRAINING_DIR" in refused_start(cluster.prepare(ALLOWED_OPERATIONS="train"))
    [second] = cluster.start(1, ALLOWED_OPERATIONS="run,memory_reset")
    for number, job in enumerate(jobs):
        assert second.run(f"{tag}-second-{number}", **job).json()["error_type"] == "UnsharedFolder"


def test_migrate_copies_every_row_and_the_jobs_go_on(cluster, world, tag):
    [local] = cluster.start(1, DATABASE_URL=None, TEMPORAL_ADDRESS=None)
    state = local.folder / "state"
    migrate = ("migrate", "--state-dir", state, "--database-url", cluster.url)
    done = local.run(tag, {"a": script(tag, pay=tag) + " \t\\N é\n"}).raise_for_status().json()
    world.hold(model := f"model:{tag}-cut:1")
    world.hold(effect := f"effect:{tag}-doubt")
    for action in (f"{tag}-cut", f"{tag}-doubt"):
        local.enqueue(action, {"a": script(action, pay=action)}).raise_for_status()
    for point in (model, effect):
        world.reached(point)
    assert "stop it first" in refusal(crewledger(*migrate, folder=local.folder))
    local.kill()
    for point in (model, effect):
        world.release(point)

    crewledger(*migrate, folder=local.folder).check_returncode()
    for file, schema in ((STATE_FILE, STATE_SCHEMA), (LEDGER_FILE, LEDGER_SCHEMA)):
        with closing(sqlite3.connect(state / file)) as source:
            tables = {name for (name,) in source.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            for table in tables - {"meta", "sqlite_sequence"}:
                copied = query(cluster.url, f"SELECT * FROM {schema}.{table}")
                assert set(copied) == set(source.execute(f"SELECT * FROM {table}")), table
    assert "nothing was copied" in crewledger(*migrate, folder=local.folder).stdout
    assert "are in PostgreSQL" in refused_start(local)

    [node] = cluster.start(1)
    assert node.run(tag, {"a": script(tag, pay=tag) + " \t\\N é\n"}).json() == done
    assert node.settled(f"{tag}-cut")["status"] == "completed"
    assert node.settled(f"{tag}-doubt")["phase"] == "needs_review"
    assert node.run(f"{tag}-new", {"a": script(f"{tag}-new")}).is_success
    assert [world.count[f"effect:{tag}{suffix}"] for suffix in ("", "-cut", "-doubt")] == [1, 1, 1]


def test_migrate_copies_nothing_into_a_database_in_use(cluster, tmp_path):
    with closing(Jobs.open(tmp_path / "state")) as local, closing(Jobs.connect(cluster.url)) as shared:
        local.admit(Request("crew", "action", {}))
        shared.ledger.apply_once("pay", {}, lambda _: "paid")
    done = crewledger("migrate", "state", "--database-url", cluster.url, folder=tmp_path)
    assert "already holds receipts" in refusal(done)
    assert query(cluster.url, f"SELECT * FROM {STATE_SCHEMA}.jobs") == []
    Jobs.open(tmp_path / "state").close()


def test_commands_work_on_the_database_and_leave_no_folder(cluster, world, tag, tmp_path_factory):
    [node], desk = cluster.start(1), tmp_path_factory.mktemp("desk")

    def command(*arguments):
        done = crewledger(*arguments, "--database-url", cluster.url, folder=desk)
        assert done.returncode == 0, done.stderr
        return done.stdout

    command("token", "create", "finance", "--role", "approver")
    command("pause")
    node.enqueue(tag, {"a": script(tag, pay=tag)}).raise_for_status()
    assert [job["phase"] for job in json.loads(command("list", "--json"))["jobs"]] == ["queued"]
    command("unpause")
    assert node.settled(tag)["status"] == "completed"
    assert world.answers[tag][0] in command("inspect", tag, "--json")
    assert "has the namespace default" in command(
        "doctor", "--temporal-address", node.env["AIP_CREWAI_TEMPORAL_ADDRESS"]
    )
    command("erase", tag, "--yes")
    assert node.view(tag)["output"] is None
    assert not list(desk.glob(".crewledger"))
    assert "pg_dump" in refusal(crewledger("backup", "copy", "--database-url", cluster.url, folder=desk))
