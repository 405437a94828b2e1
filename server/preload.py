"""What the fork server imports once, so that a worker starts in milliseconds. Nothing of the user's is among it."""

import gc
import importlib
import signal
from contextlib import suppress

from crewledger.flows import seams
from crewledger.flows.errors import UnsupportedCrewAI

# A service manager signals the whole group. The server drains, and this process ends when the server has.
signal.signal(signal.SIGTERM, signal.SIG_IGN)

# A worker meets the same refusal again, and can report it.
with suppress(UnsupportedCrewAI):
    seams.install()
    for module in (
        "crewledger.flows.action_flow",
        "crewledger.server.worker",
        "crewai.llms.providers.openai.completion",
        "openai.resources",
    ):
        importlib.import_module(module)
    # A worker meets a damaged CA bundle again, in the job that needs it.
    with suppress(OSError):
        importlib.import_module("crewledger.flows.seams.tls_context").shared_context()

# The collector would otherwise touch, and so copy, every page that the workers share.
gc.freeze()
