"""What a scripted model says. It keeps no count of its calls, so a new process takes up where a dead one left off."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class ToolCall:
    tool: str
    arguments: dict[str, Any]


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A turn in which the model asks for a tool. A list of these is one turn with parallel calls."""
    return ToolCall(tool, arguments)


def next_turn(script: Any, messages: Messages) -> Any:
    """The turn that follows those already in the conversation. The last one repeats."""
    if isinstance(script, Mapping):
        script = _script_for(script, messages)
    turns = script if isinstance(script, list | tuple) else [script]
    taken = sum(message["role"] == "assistant" for message in messages)
    turn = turns[min(taken, len(turns) - 1)]
    return turn(messages) if callable(turn) else turn


def tool_results(messages: Messages) -> list[str]:
    results = []
    for message in messages:
        if message["role"] == "tool":
            results.append(str(message["content"]))
        elif message["role"] == "assistant" and "\nObservation:" in str(message["content"]):
            results.append(message["content"].partition("\nObservation:")[2].strip().partition("\n\n")[0])
    return results


def _script_for(scripts: Mapping[str, Any], messages: Messages) -> Any:
    # A task's own words come before the answers of earlier tasks, so the earliest match is the task in hand.
    for message in sorted(messages, key=lambda message: message["role"] != "user"):
        text = str(message["content"])
        if found := [cue for cue in scripts if cue and cue in text]:
            return scripts[min(found, key=text.index)]
    if "" in scripts:
        return scripts[""]
    raise LookupError(f"the prompt holds none of the script's cues {list(scripts)}; add one, or '' for all others")
