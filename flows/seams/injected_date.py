"""The line that `inject_date` adds to a prompt may differ in the next attempt, whatever its `date_format`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from crewai.utilities.prompts import Prompts

from crewledger.flows.replay.scope import Scope
from crewledger.flows.seams.patching import instead


def install() -> None:
    instead(Prompts, "_build_date_block", _note_date)


def _note_date(scope: Scope, original: Callable[..., str], prompts: Any) -> str:
    block = original(prompts)
    scope.run.journal.generated.update(block.splitlines())
    return block
