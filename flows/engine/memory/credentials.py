"""What is never stored: a value under one of a few exact names, and the text of a provider's key."""

from __future__ import annotations

import hashlib
import os
import re
from functools import lru_cache

_NAMES = frozenset(
    {
        *("api_key", "apikey", "api_token", "access_token", "refresh_token", "auth_token", "authorization"),
        *("password", "passwd", "client_secret", "secret_key", "private_key"),
    }
)
#: A Flow's data often has these names and means something else by them.
_OUTSIDE_FLOWS = frozenset({"token", "secret"})
_OF_THE_ENVIRONMENT = re.compile(
    r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|AUTH|CREDENTIALS?|DSN)(_|$)", re.I
)
_ADDRESS_WITH_LOGIN = re.compile(r"://[^/\s]*:[^/\s]*@")
_SHORTEST_SECRET = 8


def is_credential(name: object, value: object, *, of_a_flow: bool) -> bool:
    if type(name) is not str or type(value) not in (str, bytes) or not value:
        return False
    plain = name.lstrip("_").lower()
    return plain in _NAMES or (plain in _OUTSIDE_FLOWS and not of_a_flow)


def is_secret_variable(name: str, value: str) -> bool:
    return bool(_OF_THE_ENVIRONMENT.search(name) or _ADDRESS_WITH_LOGIN.search(value))


def in_environment() -> dict[str, str]:
    """The secrets in environment variables, by their names."""
    # Going through `os.environ` itself would decode every name, for each record.
    names = tuple(getattr(os.environ, "_data", os.environ))
    values = {name: os.environ.get(name, "") for name in _secret_names(names)}
    return {name: value for name, value in values.items() if len(value) >= _SHORTEST_SECRET}


def short_digest(text: str) -> str:
    """Long enough to notice another value, and too short to confirm a guess at a secret."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:7]


@lru_cache(maxsize=4)
def _secret_names(names: tuple[str | bytes, ...]) -> list[str]:
    return list(filter(_OF_THE_ENVIRONMENT.search, map(os.fsdecode, names)))
