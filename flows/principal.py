"""Who is asking: a name for the audit trail, the roles that it holds, and the crews that it may reach."""

from __future__ import annotations

import getpass
import os
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

Role = Literal["caller", "operator", "approver"]
ROLES: tuple[Role, ...] = get_args(Role)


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


def local_actor() -> str:
    """The name of someone who works on the state directory itself. No token's name has a colon."""
    try:
        return f"local:{getpass.getuser()}"
    except (KeyError, OSError):
        return f"local:{os.getuid()}"
