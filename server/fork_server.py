"""The process that workers are forked from. This module imports little, so that it can be started first."""

import multiprocessing
from multiprocessing import forkserver

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["crewledger.server.preload"])


def start_fork_server() -> None:
    """It then imports CrewAI while this process imports aiohttp and opens the store."""
    forkserver.ensure_running()
