"""The program of the fork server: import CrewAI and nothing of the user's, then wait to be forked."""

import sys
from multiprocessing.connection import Connection

from crewledger.flows.runner.preload import preload
from crewledger.flows.testing.processes import serve

if __name__ == "__main__":
    preload("crewledger.flows.testing.model", "crewledger.flows.testing.unrecorded")
    serve(Connection(int(sys.argv.pop())))
