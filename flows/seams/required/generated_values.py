"""Notes dates and ids that differ in each attempt. Replay ignores CrewAI's in a prompt, but not the user's."""

from __future__ import annotations

import functools
import sys
import uuid
from collections.abc import Callable
from typing import Any

from crewai.utilities.prompts import Prompts

from crewledger.flows.engine.contact.callers import role_of
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.seams.patching import instead


def install() -> None:
    instead(Prompts, "_build_date_block", _note_date)
    original = uuid.UUID.__init__

    # `uuid4` is often imported by name, so the constructor that it calls is patched.
    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("version") in (1, 4) and (scope := current_scope.get()):
            _note_id(scope)
        original(*args, **kwargs)

    uuid.UUID.__init__ = init  # type: ignore[method-assign]


def _note_id(scope: Scope) -> None:
    maker = sys._getframe(2)
    caller = maker.f_back if maker.f_globals is vars(uuid) else None
    if caller and role_of(str(caller.f_globals.get("__name__")), caller.f_code.co_filename) == "user":
        scope.run.journal.unmatchable.setdefault(scope.key, f"{scope.place()} made an id that replay would make anew")


def _note_date(scope: Scope, original: Callable[..., str], prompts: Any) -> str:
    """The line that `inject_date` adds may have any `date_format`."""
    block = original(prompts)
    scope.run.journal.generated.update(block.splitlines())
    return block
