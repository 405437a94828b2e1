"""The size limit of an event, and the shorter form of an output that fits it."""

from __future__ import annotations

from typing import Any

from crewledger.flows.model import gateway_json

#: The gateway's frame of 1 MiB, less room for the envelope.
MAX_EVENT_BYTES = 1024 * 1024 - 1024


def within_frame(output: dict[str, Any]) -> dict[str, Any]:
    if _fits(output, MAX_EVENT_BYTES):
        return output
    if _fits(shorter := without_task_copies(output), MAX_EVENT_BYTES):
        return shorter
    kept = {name: value for name, value in shorter.items() if _fits(value, MAX_EVENT_BYTES // 64)}
    if "raw" in output and "raw" not in kept:
        # JSON spends at most six bytes on a character.
        kept["raw"] = output["raw"][: MAX_EVENT_BYTES // 8]
    return kept | {"output_truncated": True}


def _fits(value: Any, limit: int) -> bool:
    """Check the answer's length first, which spares encoding a large output."""
    answer = value.get("raw") if isinstance(value, dict) else value
    return not (isinstance(answer, str) and len(answer) > limit) and gateway_json.size(value) <= limit


def without_task_copies(output: dict[str, Any]) -> dict[str, Any]:
    if "tasks_output" in output:
        return output | {"tasks_output": []}
    if "results" in output:
        return output | {"results": [without_task_copies(result) for result in output["results"]]}
    return output
