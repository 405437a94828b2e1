"""The addresses that webhooks go to.

URL parsers disagree about backslashes, user names and escapes in a host, and a check by one is worthless if another
makes the request. So only the plain form on which all agree is read, and the request is built from the checked parts.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from crewledger.flows.model.errors import Forbidden, InvalidRequest
from crewledger.flows.model.loopback import is_loopback

MAX_URL_LENGTH = 2048
_AUTHORITY = r"(?P<host>[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*\.?|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
_URL = re.compile(rf"(?P<scheme>https?)://{_AUTHORITY}(?P<target>[/?](?:(?![#\\])[!-~])*)?", re.I | re.A)
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    #: The path and the query, which may hold a secret.
    target: str

    @classmethod
    def parse(cls, url: str, name: str = "the address") -> Address:
        found = _URL.fullmatch(url) if len(url) <= MAX_URL_LENGTH else None
        if not found or not (authority := _authority(found)):
            raise InvalidRequest(
                f"{name} must read http(s)://host[:port][/path][?query] in at most {MAX_URL_LENGTH} ASCII characters, "
                "without a user name, a fragment, spaces or backslashes"
            )
        scheme, target = found["scheme"].lower(), found["target"] or ""
        return cls(scheme, authority[0], authority[1] or _DEFAULT_PORTS[scheme], "/" + target.removeprefix("/"))

    @property
    def origin(self) -> str:
        """All of it that may be shown or logged."""
        return f"{self.scheme}://{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return self.origin + self.target

    def is_among(self, hosts: Collection[str]) -> bool:
        """`hosts` come from `listed_host`. One without a port stands for the web's two, and not its other services.

        On loopback it stands for every port, since a receiver in development gets whichever is free.
        """
        needs_no_port = self.port in _DEFAULT_PORTS.values() or is_loopback(self.host.strip("[]"))
        return f"{self.host}:{self.port}" in hosts or (needs_no_port and self.host in hosts)


def listed_host(entry: str) -> str:
    """An entry of an allow-list, in the form that `Address.is_among` compares."""
    found = re.fullmatch(_AUTHORITY, entry, re.I | re.A)
    if not found or not (authority := _authority(found)):
        raise ValueError("each entry is a host or host:port, without a scheme, a path or a wildcard")
    host, port = authority
    return f"{host}:{port}" if port else host


def require_allowed(url: str, hosts: Collection[str] | None, name: str) -> None:
    """With None for `hosts` only the form is checked, and the server that sends the webhook checks the host."""
    address = Address.parse(url, name)
    if hosts is not None and not address.is_among(hosts):
        raise Forbidden(
            f"{name} names {address.host}:{address.port}, which AIP_CREWAI_WEBHOOK_ALLOWED_HOSTS does not list"
        )


def _authority(found: re.Match[str]) -> tuple[str, int | None] | None:
    host, port = found["host"].lower(), int(found["port"]) if found["port"] else None
    if port is not None and not 0 < port < 65_536:
        return None
    with suppress(ValueError):
        return (f"[{ipaddress.IPv6Address(host[1:-1])}]" if host.startswith("[") else host), port
    return None
