"""What the fork server imports once, so that a worker starts in milliseconds."""

import signal
from contextlib import suppress

from crewledger.flows.model.errors import UnsupportedCrewAI
from crewledger.flows.runner.preload import preload

# A service manager signals the whole group. The server drains, and this process ends when the server has.
signal.signal(signal.SIGTERM, signal.SIG_IGN)

# A worker raises the same error again, and can report it to the server.
with suppress(UnsupportedCrewAI):
    preload("crewledger.server.dispatch.workers.worker")
