"""Not CrewAI but Python itself: the watchers of contact, and the passing of a job's scope to its threads."""

from crewledger.flows.replay import threads
from crewledger.flows.replay.contact import drivers, files, sockets


def install() -> None:
    for module in (threads, sockets, files, drivers):
        module.install()
