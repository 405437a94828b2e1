"""A signal: a JSON value that is sent to a running job under a name, and kept until the job asks for it."""

from __future__ import annotations

import re

from crewledger.flows.model.errors import InvalidRequest

MAX_SIGNAL_BYTES = 256 * 1024
#: For one job, of all names together.
MAX_UNREAD_SIGNALS = 1000


def checked_signal_name(name: str) -> str:
    """A name must survive being pasted into a URL."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.:@-]{0,199}", name):
        raise InvalidRequest(
            "a signal's name is 1 to 200 letters, digits and . _ : @ -, and starts with a letter or digit; "
            f"{repr(name)[:300]} is not"
        )
    return name


def checked_signal_id(signal_id: str) -> str:
    """An id must survive being sent in a header."""
    if not isinstance(signal_id, str) or not re.fullmatch(r"[!-~]([ -~]{0,510}[!-~])?", signal_id):
        raise InvalidRequest("a signal's id is 1 to 512 printable ASCII characters, with no space around them")
    return signal_id
