"""Filters, search and the overview, on each database."""

import time
from datetime import datetime, timedelta, timezone

import pytest

from crewledger.flows import Conflict, InvalidRequest, UnknownId
from crewledger.flows.model.errors import Forbidden
from crewledger.flows.model.principal import Principal, local_principal
from crewledger.flows.model.request import Request
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.model.views import JobError
from crewledger.flows.service.job_service import JobService

ME = local_principal()
CALLER = Principal(name="caller", roles=("caller",))
OF_SHOP = Principal(name="shop", roles=("operator",), crews=("shop",))


@pytest.fixture
def store(connect):
    jobs = connect()

    def add(action_id, crew_id, given, tags, error=None, cost=0.25):
        job = jobs.admit(Request(crew_id, action_id, given, options=StartOptions(tags=tags)))

        def end(job, _):
            job.begin_attempt("owner")
            job.spend({}, cost)
            return [job.fail(JobError(type=error, message="")) if error else job.complete({})]

        jobs.states.change(action_id, "end", end)
        jobs.ledger.apply_once(f"pay:{action_id}", given, lambda _: f"txn-of-{crew_id}", name="pay")
        jobs.ledger.database.write(
            lambda transaction: transaction.execute(
                "UPDATE receipts SET state_id = ?, action_id = ?, crew_id = ? WHERE operation_id = ?",
                (job.id, action_id, crew_id, f"pay:{action_id}"),
            )
        )

    add("first", "shop", {"order": "ORD-20077", "name": 'Zoë "Z"'}, {"customer": "acme", "tier": "gold"})
    add("second", "shop", {"order": "100%_off!"}, {"customer": "acme"}, "TimeoutError", cost=None)
    add("third", "bank", {"order": "ORD-30001"}, {"customer": "a=b"}, "ValueError")
    return JobService(jobs)


def found(store, who=ME, **wanted):
    return [job.action_id for job in store.jobs(who, **wanted).jobs]


def paid(store, who=ME, **wanted):
    return [receipt.action_id for receipt in store.receipts(who, **wanted).receipts]


def test_jobs_and_receipts_are_found_by_each_part_of_a_filter(store):
    everything, tomorrow = ["third", "second", "first"], datetime.now(timezone.utc) + timedelta(days=1)
    for wanted, expected in [
        ({"tags": {"customer": "acme"}}, ["second", "first"]),
        ({"tags": ["customer=acme", "tier=gold"]}, ["first"]),
        ({"tags": "customer=a=b"}, ["third"]),
        ({"tags": {"customer": "acme"}, "crew_id": "bank"}, []),
        ({"since": "2h", "until": tomorrow}, everything),
        ({"since": tomorrow}, []),
        ({"since": "2020-01-01", "until": tomorrow.isoformat().replace("+", " ")}, everything),
        ({"until": timedelta(hours=1)}, []),
        ({"search": " ord-2007 "}, ["first"]),
        ({"search": 'zoë "z'}, ["first"]),
        ({"search": "ZOË"}, ["first"]),
        ({"search": "%_off!"}, ["second"]),
        ({"search": "0%1"}, []),
        ({"search": "\0'"}, []),
        ({"search": "ORD-", "crew_id": "bank"}, ["third"]),
        ({"search": "econ"}, ["second"]),
    ]:
        assert found(store, **wanted) == paid(store, **wanted) == expected, wanted
    assert found(store, failure_class="transient", ended_since="2h") == ["second"]
    assert found(store, failure_class="transient", ended_since=tomorrow) == []
    assert found(store, search="tier=go") == paid(store, action_id="first") == ["first"]
    assert paid(store, search="txn-of-bank") == ["third"]

    page = store.receipts(ME, tags={"customer": "acme"}, limit=1)
    assert paid(store, tags={"customer": "acme"}, cursor=page.next_cursor) == ["first"]


def test_a_resumed_job_is_no_longer_a_failure(store):
    store.resume(ME, "second")
    assert found(store, failure_class="transient") == []
    assert found(store, ended_since="1h") == ["third", "first"]


def test_a_search_shows_only_what_the_principal_may_read(store):
    assert found(store, OF_SHOP, search="ORD-") == paid(store, OF_SHOP, search="ORD-") == ["first"]
    assert paid(store, OF_SHOP, crew_id="bank") == []
    assert (found(store, CALLER, search="ORD-"), found(store, CALLER, search="gold")) == ([], ["first"])
    assert store.input(OF_SHOP, "second").input == {"order": "100%_off!"}
    with pytest.raises(Forbidden):
        store.input(CALLER, "first")
    with pytest.raises(UnknownId):
        store.input(OF_SHOP, "third")


def test_erased_content_cannot_be_found(store):
    store.erase(ME, "first")
    for wanted in ({"search": "20077"}, {"search": "gold"}, {"tags": {"tier": "gold"}}):
        assert found(store, **wanted) == paid(store, **wanted) == []
    assert store.get(ME, "first").view().tags == {}
    with pytest.raises(Conflict, match="gone"):
        store.input(ME, "first")


def test_the_overview_sums_each_crew(store):
    overview = store.overview(ME, hours=24)
    bank, shop = overview.crews
    figures = {"jobs": 2, "completed": 1, "failed": 1, "cancelled": 0, "cost": 0.25, "unpriced": 1}
    assert shop.total.model_dump(exclude={"mean_seconds"}) == figures
    assert (bank.crew_id, bank.total.failed) == ("bank", 1) and 0 <= bank.total.mean_seconds < 60
    assert len(shop.periods) == len(overview.starts) == 25 and sum(each.jobs for each in shop.periods[-2:]) == 2
    assert 0 <= time.time() - overview.starts[-1].timestamp() < overview.period_seconds + 60
    assert [crew.crew_id for crew in store.overview(OF_SHOP).crews] == ["shop"]


@pytest.mark.parametrize(
    ("wanted", "complaint"),
    [
        ({"tags": "customer"}, "name=value"),
        ({"tags": ["a=1", "a=2"]}, "each name once"),
        ({"since": "2027-01-01T00:00:00"}, "since: .* timezone"),
        ({"since": "99999d"}, "before 1970"),
        ({"failure_class": "passing"}, "failure_class: .*transient"),
        ({"search": "  "}, "search"),
        ({"search": "\ud800"}, "search"),
        ({"customer": "acme"}, "customer"),
    ],
)
def test_a_bad_filter_is_refused_by_name(wanted, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        JobService(None).jobs(ME, **wanted)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tags": {str(n): "" for n in range(33)}}, "tags: .*at most 32"),
        ({"tags": {"a": 1}}, r"tags\.a: .*string"),
        ({"tags": {"a=b": "c"}}, "tags"),
        ({"priority": True}, "priority"),
        ({"start_at": datetime(2030, 1, 1)}, "start_at: .* timezone"),
        ({"session_id": ""}, "session_id"),
    ],
)
def test_bad_start_options_are_refused_by_name(options, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        StartOptions.of(options)


def test_over_http(sidecar, tag):
    body = {"action_id": tag, "tags": {"run": tag, "k": "v"}, "input": {"order": f"in-{tag}"}}
    body["crew_id"] = sidecar.http.get("/health").json()["crews"][0]
    headers = {"Idempotency-Key": tag, "Prefer": "respond-async"}
    assert sidecar.http.post("/jobs", json=body, headers=headers).json()["tags"] == body["tags"]
    assert sidecar.http.post("/jobs", json=body | {"tags": {}}, headers=headers).status_code == 409
    for query in ({"tag": [f"run={tag}", "k=v"], "since": "1h"}, {"search": f"in-{tag}"}):
        assert [job["action_id"] for job in sidecar.http.get("/jobs", params=query).json()["jobs"]] == [tag]
    assert sidecar.http.get(f"/jobs/{tag}/input").json()["input"] == body["input"]
    assert body["crew_id"] in [crew["crew_id"] for crew in sidecar.http.get("/overview").json()["crews"]]
    assert sidecar.http.get("/jobs", params={"tag": "bare"}).status_code == 422
    sidecar.http.post(f"/jobs/{tag}/cancel", json={"crew_id": body["crew_id"], "action_id": tag})
