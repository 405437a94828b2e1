"""Patches Python itself, to notice contact with the outside world and to pass a job's scope to its threads."""

from crewledger.flows.engine.contact import drivers, files, reads, sockets, threads


def install() -> None:
    for module in (threads, sockets, files, reads, drivers):
        module.install()
