"""What a process imports before it is forked, so that its children start in milliseconds."""

import gc
import importlib
from contextlib import suppress

from crewledger.flows import seams


def preload(*modules: str) -> None:
    """Nothing of the user's may be among `modules`, and no Flow may have run: a child would hang."""
    seams.install()
    for module in (
        "crewledger.flows.action_flow",
        "crewai.llms.providers.openai.completion",
        "openai.resources",
        *modules,
    ):
        importlib.import_module(module)
    # A child meets a damaged CA bundle again, in the job that needs it.
    with suppress(OSError):
        importlib.import_module("crewledger.flows.seams.tls_context").shared_context()
    # The collector would otherwise touch, and so copy, every page that the children share.
    gc.freeze()
