"""The crew id of a target that has none. It keeps one crew from being given the stored work of another."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

from crewledger.flows.engine.matching.prompts import fingerprint
from crewledger.flows.registry.entries import is_a
from crewledger.receipts import codec

_LONGEST = 200


def name_of(target: Any) -> str:
    if is_a(target, "Crew"):
        return str(target.name)[:_LONGEST] if target.name not in (None, "", "crew") else f"crew-{_work_of(target)}"
    if isinstance(target, partial):
        arguments = codec.encode([target.args, target.keywords], stand_in=codec.opaque)
        return f"{name_of(target.func)[:_LONGEST]}-{codec.digest(arguments)[:8]}"
    defined = target if hasattr(target, "__qualname__") else type(target)
    name = f"{_module_name(defined.__module__)}.{defined.__qualname__.replace('.<locals>', '')}"[-_LONGEST:]
    if defined.__name__ != "<lambda>":
        return name
    words = [*defined.__code__.co_names, *(str(each) for each in defined.__code__.co_consts if type(each) is str)]
    return f"{name.replace('<lambda>', 'lambda')}-{codec.digest(words)[:8]}"


def _work_of(crew: Any) -> str:
    """A digest of its tasks' texts and its agents' roles as they were before any run, without dates and ids."""
    texts = [
        *(
            task._original_description or getattr(task, "_input_description", None) or task.description
            for task in crew.tasks
        ),
        *(agent._original_role or agent.role for agent in crew.agents),
    ]
    return codec.digest(fingerprint(texts).loose)[:8]


def _module_name(module: str) -> str:
    """Every script is `__main__`, so one goes by the name that it would be imported under."""
    if module != "__main__":
        return module
    main = sys.modules[module]
    return str(getattr(main.__spec__, "name", None) or Path(getattr(main, "__file__", None) or "main").stem)
