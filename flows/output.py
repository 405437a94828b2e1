"""The limits on a job's output, and the shorter form of it that fits one event."""

from __future__ import annotations

from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import TooLarge

MAX_ANSWER_BYTES = 4 * 1024 * 1024
#: Of a whole output, with every task's copy of its answer. The gateway reads 64 MiB.
MAX_OUTPUT_BYTES = 48 * 1024 * 1024
#: The gateway's frame of 1 MiB, less room for the envelope.
MAX_EVENT_BYTES = 1024 * 1024 - 1024


def checked(output: dict[str, Any]) -> dict[str, Any]:
    if any(len(answer.get("raw", "").encode()) > MAX_ANSWER_BYTES for answer in output.get("results", [output])):
        raise TooLarge(f"the answer is over {MAX_ANSWER_BYTES} bytes; the timeline holds it")
    for candidate in (output, _without_task_copies(output)):
        if gateway_json.size(candidate) <= MAX_OUTPUT_BYTES:
            return candidate
    raise TooLarge(f"the output is over {MAX_OUTPUT_BYTES} bytes; the timeline holds its parts")


def within_frame(output: dict[str, Any]) -> dict[str, Any]:
    if _fits(output, MAX_EVENT_BYTES):
        return output
    if _fits(shorter := _without_task_copies(output), MAX_EVENT_BYTES):
        return shorter
    kept = {name: value for name, value in shorter.items() if _fits(value, MAX_EVENT_BYTES // 64)}
    if "raw" in output and "raw" not in kept:
        # JSON spends at most six bytes on a character.
        kept["raw"] = output["raw"][: MAX_EVENT_BYTES // 8]
    return kept | {"output_truncated": True}


def _fits(value: Any, limit: int) -> bool:
    """An answer that is too long by itself need not be encoded to tell."""
    answer = value.get("raw") if isinstance(value, dict) else value
    return not (isinstance(answer, str) and len(answer) > limit) and gateway_json.size(value) <= limit


def _without_task_copies(output: dict[str, Any]) -> dict[str, Any]:
    if "tasks_output" in output:
        return output | {"tasks_output": []}
    if "results" in output:
        return output | {"results": [_without_task_copies(result) for result in output["results"]]}
    return output
