"""Who is asking: a name for the audit trail, the roles that it holds, and the crews that it may reach."""

from __future__ import annotations

import getpass
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

from crewledger.flows.model.errors import InvalidRequest

Role = Literal["caller", "operator", "approver"]
ROLES: tuple[Role, ...] = get_args(Role)

# Who may give a command. Any one role of a group is enough.
ANY_ROLE = ROLES
CALLERS: tuple[Role, ...] = ("caller",)
OPERATORS: tuple[Role, ...] = ("operator",)
APPROVERS: tuple[Role, ...] = ("approver",)
CALLERS_AND_OPERATORS = CALLERS + OPERATORS
APPROVAL_READERS = OPERATORS + APPROVERS


class Principal(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    roles: tuple[Role, ...]
    #: None is every crew.
    crews: tuple[str, ...] | None = None

    def reaches(self, crew_id: str | None) -> bool:
        return self.crews is None or crew_id in self.crews


BEARER = Principal(name="bearer-token", roles=("caller", "operator"))
ANONYMOUS = Principal(name="anonymous", roles=("caller", "operator"))
#: The actor of what happens by itself, such as the expiry of an approval.
SYSTEM = "crewledger"


_LOCAL = "local:"
_actor: ContextVar[str | None] = ContextVar("crewledger_actor", default=None)


@contextmanager
def acting_as(name: str) -> Iterator[None]:
    """Name this actor in the audit trail for what is started, decided or changed inside the block."""
    token = _actor.set(name)
    try:
        yield
    finally:
        _actor.reset(token)


def current_actor() -> str:
    """The name of the request's token, or else of the account that works on the state directory itself."""
    try:
        return _actor.get() or _LOCAL + getpass.getuser()
    except (KeyError, OSError):
        return f"{_LOCAL}unknown"


def local_principal() -> Principal:
    """Whoever can open the store itself may do everything."""
    return Principal(name=current_actor(), roles=ROLES)


def is_local(name: str) -> bool:
    return name.startswith(_LOCAL)


def checked_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.@+ -]{0,99}", name := name.strip()):
        raise InvalidRequest(
            "a name is 1 to 100 letters, digits, spaces and . _ @ + -, and starts with a letter or digit"
        )
    if name in (BEARER.name, ANONYMOUS.name, SYSTEM):
        raise InvalidRequest(f"the name {name!r} is reserved; choose another")
    return name
