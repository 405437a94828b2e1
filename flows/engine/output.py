"""The limits on a job's output."""

from __future__ import annotations

from typing import Any

from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import TooLarge
from crewledger.flows.model.event_size import without_task_copies

MAX_ANSWER_BYTES = 4 * 1024 * 1024
#: Of a whole output, with every task's copy of its answer. The gateway reads 64 MiB.
MAX_OUTPUT_BYTES = 48 * 1024 * 1024


def checked(output: dict[str, Any]) -> dict[str, Any]:
    if any(len(answer.get("raw", "").encode()) > MAX_ANSWER_BYTES for answer in output.get("results", [output])):
        raise TooLarge(f"the answer is over {MAX_ANSWER_BYTES} bytes; the timeline holds it")
    for candidate in (output, without_task_copies(output)):
        if gateway_json.size(candidate) <= MAX_OUTPUT_BYTES:
            return candidate
    raise TooLarge(f"the output is over {MAX_OUTPUT_BYTES} bytes; the timeline holds its parts")
