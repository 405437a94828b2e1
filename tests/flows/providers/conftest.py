import socket
from contextlib import closing
from dataclasses import dataclass

import pytest

from crewledger.flows import Entry, Job, Policy, Runtime
from crewledger.flows.model.request import Request
from crewledger.flows.service.jobs import Jobs
from support import providers


@pytest.fixture(scope="session")
def server():
    with providers.Providers() as running:
        yield running
        running.shutdown()


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host == "127.0.0.1", f"an SDK looked for {host}"
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def endpoint(server, monkeypatch):
    def new(behaviour="well"):
        url = server.url(behaviour)
        for name, value in providers.environment(url).items():
            monkeypatch.setenv(name, value)
        return url

    return new


@dataclass
class Ran:
    job: Job
    events: list[dict]

    @property
    def text(self):
        """What a reader of the events is left with."""
        dropped = {call for event in self.events for call in event["data"].get("discard", ())}
        chunks = [event["data"] for event in self.events if event["event"] == "chunk"]
        return "".join(chunk["content"] for chunk in chunks if chunk["call_id"] not in dropped)


@pytest.fixture
def run(tmp_path_factory):
    """Runs a job as the server admits it, with or without a stream."""

    def run_(target, *, stream=False, folder=None, **policy):
        folder = folder or tmp_path_factory.mktemp("state")
        entry = Entry(target, policy=Policy(**policy))
        with Runtime({"it": entry}, folder) as runtime, closing(Jobs.open(folder)) as jobs:
            admitted = jobs.admit(Request("it", "job", stream=stream))
            job = runtime.recover("job")
            return Ran(job, [event.to_dict() for event in jobs.events(admitted)])

    return run_
