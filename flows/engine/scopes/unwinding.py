"""A stop is no error of the user's code, so it passes that code's `except Exception` blocks.

CrewAI can hang on a BaseException, but it lets HookAborted pass. So a stop is a `Stopped` only while it travels
through the user's code: `skip_handlers` makes it one, and `recorded.inside` turns it back.
"""

from __future__ import annotations

import threading

from crewledger.flows.engine.scopes.frame import Frame
from crewledger.flows.store.records import USER_CODE


class Stopped(BaseException):
    """The job is leaving memory to wait, or has been stopped. Let this pass."""


def skip_handlers(scope: Frame | None) -> None:
    """Call this while an exception is on its way from one of our wrappers to the code in `scope`."""
    # On a plain thread only a handler can tell whoever waits for the thread that it has ended.
    plain_thread = getattr(threading.current_thread(), "crewledger_plain", False)
    if scope and scope.aborted and scope.kind in (*USER_CODE, "delegation") and not plain_thread:
        raise Stopped("crewledger has stopped this job") from None
