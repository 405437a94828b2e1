"""What Prometheus scrapes. It is all read from the store, at a cost that depends on the unfinished work alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from crewledger.flows.model.phases import WAITING
from crewledger.flows.service.jobs import Jobs
from crewledger.flows.store import deliveries, index
from crewledger.flows.store.counters import BUCKETS, read_counters

_OPEN_PHASES = ("queued", "executing", *WAITING, "cancelling", "compensating", "needs_review")
_OUTCOMES = ("completed", "failed", "cancelled", "rejected", "needs_review")
#: Each family's name and help, the counter behind it, and the values of its `outcome` label if it has one.
_COUNTERS = (
    ("jobs", "Jobs that ended. A resumed job ends again.", "jobs", _OUTCOMES),
    ("recoveries", "Attempts that were found dead.", "recoveries", ("resumed", "needs_review")),
    ("tokens_spent", "Tokens of the model calls that were made.", "tokens_spent", ()),
    ("tokens_saved", "Tokens of the model calls that replay answered from the journal.", "tokens_saved", ()),
)
_HISTOGRAMS = (
    ("queue_wait_seconds", "From a job's admission to its start.", "wait"),
    ("job_duration_seconds", "From a job's admission to its end.", "duration"),
)


class StoreCollector(Collector):
    def __init__(self, jobs: Jobs, crews: Sequence[str]) -> None:
        self._jobs, self._crews = jobs, crews

    def collect(self) -> Iterator[Metric]:
        yield from self._open_work()
        yield from self._totals()

    def _open_work(self) -> Iterator[Metric]:
        rows = index.count_by_phase(self._jobs.database, _OPEN_PHASES)
        counts = {(row["crew_id"], row["phase"]): row["jobs"] for row in rows}
        since = {row["crew_id"]: datetime.fromisoformat(row["since"]) for row in rows if row["phase"] == "queued"}
        depth = GaugeMetricFamily("crewledger_queue_depth", "Jobs that wait for a slot.", labels=["crew"])
        age = GaugeMetricFamily("crewledger_queue_age_seconds", "The longest wait among them.", labels=["crew"])
        phases = GaugeMetricFamily("crewledger_open_jobs", "Jobs that run or wait.", labels=["crew", "phase"])
        now = datetime.now(timezone.utc)
        for crew in sorted({*self._crews, *(crew for crew, _ in counts)}):
            depth.add_metric([crew], counts.get((crew, "queued"), 0))
            age.add_metric([crew], (now - since.get(crew, now)).total_seconds())
            for phase in _OPEN_PHASES:
                phases.add_metric([crew, phase], counts.get((crew, phase), 0))
        yield from (depth, age, phases)
        uncertain = self._jobs.ledger.receipts(status="uncertain", limit=1_000_000)
        yield GaugeMetricFamily("crewledger_uncertain_effects", "Effects that nobody has resolved.", len(uncertain))
        webhooks = GaugeMetricFamily("crewledger_undelivered_webhooks", "Webhooks yet to arrive.", labels=["status"])
        for status, count in deliveries.count(self._jobs.database).items():
            webhooks.add_metric([status], count)
        yield webhooks

    def _totals(self) -> Iterator[Metric]:
        totals = read_counters(self._jobs.database)
        totals |= {crew: {} for crew in self._crews if crew not in totals}
        for name, description, counter, outcomes in _COUNTERS:
            family = CounterMetricFamily(f"crewledger_{name}", description, labels=["crew", "outcome"])
            for crew, counts in totals.items():
                for outcome in outcomes or [""]:
                    family.add_metric([crew, outcome] if outcome else [crew], counts.get((counter, outcome), 0))
            yield family
        for name, description, counter in _HISTOGRAMS:
            histogram = HistogramMetricFamily(f"crewledger_{name}", description, labels=["crew"])
            for crew, counts in totals.items():
                within = accumulate(counts.get((counter, str(bound)), 0) for bound in BUCKETS)
                buckets = list(zip(map(floatToGoString, BUCKETS), within, strict=True))
                histogram.add_metric([crew], buckets, counts.get((counter, "sum"), 0))
            yield histogram
