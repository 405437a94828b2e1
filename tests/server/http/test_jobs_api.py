"""Jobs that nobody waits for, the list of jobs, and payments through a server that stays up."""

import pytest

from support.world import script


@pytest.mark.parametrize("root", ["/jobs", "/runs"])
def test_respond_async_answers_before_the_job_has_run(sidecar, world, tag, root):
    world.hold(f"model:{tag}:0")
    body = {"crew_id": "one", "action_id": f"{tag} é", "input": {"a": script(tag)}}
    headers = {"Idempotency-Key": "k", "Prefer": "wait=1, Respond-Async"}
    first, again = (sidecar.http.post(root, json=body, headers=headers) for _ in range(2))
    assert (first.status_code, again.status_code, first.json()["status"]) == (202, 202, "running")
    assert first.headers["Location"] == f"{root}/{tag}%20%C3%A9"
    assert first.json()["state_id"] == again.json()["state_id"]
    world.release(f"model:{tag}:0")
    output = sidecar.run(body["action_id"], body["input"]).raise_for_status().json()
    assert sidecar.http.get(first.headers["Location"]).json()["output"] == output
    assert [output["raw"]] == world.answers[tag]


def test_jobs_are_listed_newest_first_in_pages(sidecar, tag):
    names = [f"{tag}-{number}" for number in range(3)]
    for name in names:
        assert sidecar.run(name, {"wrong": "input"}, "three").status_code == 502
    sidecar.run(tag, {"a": script(tag)}).raise_for_status()
    query = {"status": "failed", "phase": "done", "crew_id": "three", "limit": 2}
    first = sidecar.http.get("/jobs", params=query).json()
    second = sidecar.http.get("/jobs", params=query | {"cursor": first["next_cursor"]}).json()
    assert [job["action_id"] for job in first["jobs"] + second["jobs"]][:3] == names[::-1]
    assert sidecar.http.get("/jobs", params={"crew_id": tag}).json() == {"jobs": [], "next_cursor": None}


@pytest.mark.parametrize(
    ("calls", "plan", "payments", "doubts"),
    [(1, {"fail": 1}, 1, 0), (2, {}, 2, 0), (2, {"tool": "pay_then_time_out"}, 1, 1)],
    ids=["a retried task", "two that are meant", "one that raised"],
)
def test_equal_payments(sidecar, world, tag, calls, plan, payments, doubts):
    output = sidecar.run(tag, {"a": script(tag, pay=",".join([tag] * calls), **plan)}).raise_for_status().json()
    assert (world.count[f"effect:{tag}"], len(output["uncertain_effects"])) == (payments, doubts)


@pytest.mark.parametrize("path", ["/jobs", "/runs", "/receipts", "/approvals", "/audit", "/pauses", "/jobs/x/events"])
@pytest.mark.parametrize(("query", "named"), [("state=failed", "state"), ("cursor=1&cursor=2", "cursor")])
def test_a_filter_that_is_unknown_or_given_twice_is_refused(sidecar, path, query, named):
    answer = sidecar.http.get(f"{path}?{query}")
    assert (answer.status_code, answer.json()["detail"][0]["loc"]) == (422, ["query", named])
