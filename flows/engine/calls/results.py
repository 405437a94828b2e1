"""The result of a crew, a task or a Flow as JSON in the shape of a crew's output, without its prompts."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from crewai import CrewOutput, TaskOutput
from crewai.lite_agent_output import LiteAgentOutput
from pydantic import BaseModel, RootModel

from crewledger.flows.model import gateway_json
from crewledger.receipts.codec import NEVER_STORED

# A task's messages are its prompts, and its tool failures quote arguments and exceptions.
_PRIVATE_FIELDS = ("messages", "tool_failures")
_TASK_FIELDS = ("description", "name", "expected_output", "summary", "raw", "agent", "output_format")
_SEQUENCES = (list, tuple, set, frozenset, deque)


def describe(result: Any) -> dict[str, Any]:
    if isinstance(result, CrewOutput | TaskOutput | LiteAgentOutput):
        tasks = [describe_task(task) for task in getattr(result, "tasks_output", ())]
        return {"raw": gateway_json.text(result.raw), **_structured(result), "tasks_output": tasks}
    value = gateway_json.coerce(_without_prompts(result))
    return {
        "raw": "" if value is None else value if isinstance(value, str) else gateway_json.dumps(value),
        "pydantic": value if isinstance(result, BaseModel) and isinstance(value, dict) else None,
        "json_dict": value if isinstance(value, dict) else None,
        "tasks_output": [],
    }


def describe_task(task: TaskOutput) -> dict[str, Any]:
    fields = {name: gateway_json.coerce(getattr(task, name)) for name in _TASK_FIELDS}
    # The oldest supported releases of CrewAI have no artifacts.
    return fields | {"artifact": gateway_json.coerce(getattr(task, "artifact", None))} | _structured(task)


def _structured(result: Any) -> dict[str, Any]:
    values = {name: gateway_json.coerce(getattr(result, name, None)) for name in ("pydantic", "json_dict")}
    return {name: value if isinstance(value, dict) else None for name, value in values.items()}


def _without_prompts(value: Any, depth: int = 0) -> Any:
    """A Flow's result may hold CrewAI's outputs and live objects anywhere. A part that holds neither keeps its form."""
    if isinstance(value, CrewOutput | TaskOutput | LiteAgentOutput):
        return describe(value)
    if not NEVER_STORED.isdisjoint(type(value).__mro__):
        return f"<{type(value).__name__}>"
    if depth > gateway_json.MAX_DEPTH or not (parts := _parts(value)):
        return value
    private = _PRIVATE_FIELDS if parts.keys() >= {"raw", *_PRIVATE_FIELDS} else ()
    clean = {key: _without_prompts(part, depth + 1) for key, part in parts.items() if key not in private}
    if not private and all(clean[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, _SEQUENCES):
        return list(clean.values())
    return clean["root"] if isinstance(value, RootModel) else clean


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, BaseModel):
        excluded = {name for name, field in type(value).model_fields.items() if field.exclude}
        return {name: part for name, part in value if name not in excluded}
    if is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return dict(value) if isinstance(value, Mapping) else {}
