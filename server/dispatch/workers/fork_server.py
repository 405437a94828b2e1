"""The process that workers are forked from. This module imports little, so that it can be started first."""

import multiprocessing
import resource
from contextlib import suppress
from multiprocessing import forkserver

# A job in flight holds about ten descriptors and a waiting client one, and a shell's usual limit is 1,024 or 256.
_DESCRIPTORS = 16_384

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["crewledger.server.dispatch.workers.preload"])


def start_fork_server() -> None:
    """It then imports CrewAI while this process imports aiohttp and opens the store."""
    _allow_more_descriptors()
    forkserver.ensure_running()


def _allow_more_descriptors() -> None:
    """For this process and all that it starts, as far as the operator's hard limit goes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
