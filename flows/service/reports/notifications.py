"""The bodies of webhooks and of the event feed. They are put together when they are sent, so no output is copied."""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from crewledger.flows.model import gateway_json
from crewledger.flows.model.amp import AmpHooks, task_id_of
from crewledger.flows.model.errors import UnknownId
from crewledger.flows.model.views import moment
from crewledger.flows.store import amp_hooks, deliveries
from crewledger.flows.store.deliveries import Delivery
from crewledger.flows.store.outbox import OutboxEntry
from crewledger.flows.store.state_json import DamagedState
from crewledger.flows.store.stores import Stores
from crewledger.flows.store.task_results import read_tasks

#: AMP's step webhook has these, and only operators may read them here.
_WITHHELD = {"prompt": "", "thought": "", "tool_input": ""}


class Message(NamedTuple):
    body: bytes
    #: The `Authorization` header that the receiver asked for.
    authorization: str | None = None


def job_event(
    stores: Stores, of: OutboxEntry | Delivery, when: datetime, view: dict[str, Any] | None
) -> dict[str, Any]:
    """`view` is what the outbox has, or None once the job's content is gone."""
    if view is None:
        data: dict[str, Any] = {"action_id": of.action_id, "state_id": of.state_id, "crew_id": of.crew_id}
    else:
        data = view | {"output": _output(stores, of.action_id) if of.type == "job.completed" else None}
    return {"type": of.type, "timestamp": when, "data": data}


def message_of(stores: Stores, delivery: Delivery) -> Message | None:
    """None if there is nothing to send, as after the job was erased."""
    if (data_json := deliveries.read_data(stores.database, delivery)) is None:
        return None
    data = json.loads(data_json)
    if not delivery.type.startswith("amp."):
        return Message(gateway_json.dumps(job_event(stores, delivery, moment(delivery.time), data)).encode())
    hooks = amp_hooks.read_hooks(stores.database, delivery.state_id)
    return _amp_message(stores, delivery, data, hooks) if hooks else None


def _amp_message(stores: Stores, delivery: Delivery, data: dict[str, Any], hooks: AmpHooks) -> Message | None:
    if (fields := _amp_fields(stores, delivery, data)) is None:
        return None
    body = gateway_json.dumps(fields | {"kickoff_id": delivery.action_id, "meta": hooks.meta}).encode()
    return Message(body, hooks.authorization if delivery.type == "amp.human_input" else None)


def _amp_fields(stores: Stores, delivery: Delivery, data: dict[str, Any]) -> dict[str, Any] | None:
    if delivery.type == "amp.human_input":
        shown = {name: data.get(name) for name in ("task_name", "message", "options")}
        ids = {"execution_id": delivery.action_id, "task_id": task_id_of(data)}
        return ids | {"task_output": data.get("output")} | shown
    if delivery.type == "amp.crew":
        output = _output(stores, delivery.action_id)
        return output and {"result": output["raw"], "result_json": _json(output), "token_usage": output["token_usage"]}
    if "tool" in data:
        return _WITHHELD | {"tool": data["tool"], "result": ""}
    tasks = read_tasks(stores.database, delivery.state_id, data["task_id"])
    if not (task := next((each.output for each in tasks if each.output), None)):
        return None
    if delivery.type == "amp.step":
        return _WITHHELD | {"tool": "", "result": task["raw"]}
    same = {name: task[name] for name in ("description", "name", "expected_output", "summary", "agent")}
    return same | {"task_id": data["task_id"], "output": task["raw"], "output_json": _json(task)}


def _json(output: dict[str, Any]) -> Any:
    return output.get("pydantic") if output.get("json_dict") is None else output["json_dict"]


def _output(stores: Stores, action_id: str) -> dict[str, Any] | None:
    """A completed job never changes, except that its content can be removed."""
    with suppress(UnknownId, DamagedState):
        return stores.states.get(action_id).output
    return None
