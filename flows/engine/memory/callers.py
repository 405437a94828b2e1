"""Whether the code that made a call will look at an argument again."""

from __future__ import annotations

import traceback
from types import CodeType
from typing import Any

from crewledger.flows.engine.memory import source
from crewledger.flows.engine.memory.heap import Heap, Reach
from crewledger.flows.engine.users_code import is_users_module


def is_done_with(argument: Any, outermost: CodeType | None) -> bool:
    """True only if no variable that leads to it is read later, in any function from `outermost` down to the call."""
    for frame, line in traceback.walk_stack(None):
        if is_users_module(str(frame.f_globals.get("__name__")), frame.f_code.co_filename):
            for name, value in frame.f_locals.copy().items():
                leads_to_it = id(argument) in Reach(Heap(), {name: value}).heap.nodes
                if leads_to_it and source.is_read_after(frame.f_code, name, line):
                    return False
        if frame.f_code is outermost:
            return True
    return False
