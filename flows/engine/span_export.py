"""Where spans go, and the thread that takes them there without holding up a job or overrunning the SDK's queue."""

from __future__ import annotations

import atexit
import contextvars
import logging
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from queue import SimpleQueue

from opentelemetry import trace

log = logging.getLogger("crewledger")

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
#: The SDK waits five seconds by default, and a kill would lose all that ended in them.
_DELAY_MS = 500
#: The SDK drops spans once it holds 2,048, so they are handed to it no faster than it sends them.
_BETWEEN_FLUSHES = 512
#: What waits here while a collector is down. A job at the default budgets needs 30,000.
_MOST_WAITING = 100_000
_EXIT_SECONDS = 10


def own_provider() -> trace.TracerProvider | None:
    """The provider that the user's code has set."""
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider


def configured_provider() -> trace.TracerProvider | None:
    """A provider for the exporters that the environment names."""
    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if any(map(os.environ.get, _ENDPOINTS)) else "none")
    if names.strip().lower() == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("OTEL_"))
    # Its threads belong to no job.
    return contextvars.Context().run(_provider, names, settings)


@cache
def _provider(names: str, _settings: frozenset[tuple[str, str]]) -> trace.TracerProvider:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    named = "service.name" in OTELResourceDetector().detect().attributes
    provider = TracerProvider(resource=Resource.create({} if named else {"service.name": "crewledger"}))
    installed = {point.name: point for point in entry_points(group="opentelemetry_traces_exporter")}
    delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _DELAY_MS
    for name in (each.strip().lower() for each in names.split(",")):
        if point := installed.get(_otlp_exporter(set(installed)) if name == "otlp" else name):
            provider.add_span_processor(BatchSpanProcessor(point.load()(), schedule_delay_millis=delay))
        else:
            log.warning("OTEL_TRACES_EXPORTER names %r, which is not installed", name)
    return provider


def _otlp_exporter(installed: set[str]) -> str:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if (name := _OTLP_EXPORTERS.get(protocol or "http/protobuf", "")) in installed:
        return name
    log.warning("no exporter for the OTLP protocol %r is installed, so spans go by http/protobuf", protocol)
    return _OTLP_EXPORTERS["http/protobuf"]


class Sender:
    """Starts and ends one provider's spans, in order, on a thread of its own."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._flush = getattr(provider, "force_flush", lambda: None)
        self._queue: SimpleQueue[tuple[Callable[[], object], bool]] = SimpleQueue()
        self._flushing_since: float | None = None
        self._dropping = False
        size = os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", "")
        self._between_flushes = min(_BETWEEN_FLUSHES, int(size) // 2) if size.isdecimal() else _BETWEEN_FLUSHES
        self._thread = threading.Thread(
            target=contextvars.Context().run, args=[self._run], name="crewledger-spans", daemon=True
        )
        contextvars.Context().run(self._thread.start)
        atexit.register(self.wait, _EXIT_SECONDS)

    def submit(self, work: Callable[[], object], *, then_flush: bool = False) -> None:
        dropping = self._queue.qsize() >= _MOST_WAITING
        if dropping and not self._dropping:
            log.warning("the collector is not taking spans, so new ones are dropped until it does")
        self._dropping = dropping
        if not dropping:
            self._queue.put((work, then_flush))

    def wait(self, seconds: float) -> None:
        """Until the provider has all that was submitted, or has kept this thread waiting for so long."""
        if not self._thread.is_alive():
            return
        done, began = threading.Event(), time.monotonic()
        self._queue.put((done.set, False))
        done.wait((self._flushing_since or began) + seconds - began)

    def _run(self) -> None:
        unflushed, wanted = 0, False
        while True:
            work, then_flush = self._queue.get()
            unflushed, wanted = unflushed + 1, wanted or then_flush
            try:
                work()
                if unflushed >= self._between_flushes or (wanted and self._queue.empty()):
                    unflushed, wanted, self._flushing_since = 0, False, time.monotonic()
                    self._flush()
            except Exception:
                log.exception("a span could not be sent")
            self._flushing_since = None


def sender_for(provider: trace.TracerProvider) -> Sender:
    return _sender(provider, os.getpid())


@cache
def _sender(provider: trace.TracerProvider, _pid: int) -> Sender:
    return Sender(provider)
