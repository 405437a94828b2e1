"""The log of the server and its workers."""

import logging


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setLevel(logging.INFO)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", handlers=[handler], force=True)
    logging.getLogger("crewledger").setLevel(logging.INFO)
