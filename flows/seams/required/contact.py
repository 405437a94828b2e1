"""Not CrewAI but Python itself: the watchers of contact, and the passing of a job's scope to its threads."""

from crewledger.flows.engine.contact import drivers, files, sockets, threads


def install() -> None:
    for module in (threads, sockets, files, drivers):
        module.install()
