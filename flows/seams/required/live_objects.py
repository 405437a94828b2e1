"""Which parts of CrewAI's own objects hold a job's data, and so are watched and restored on replay."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from crewai import Crew, Task
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.agents.cache.cache_handler import CacheHandler
from crewai.flow.flow import Flow as PublicFlow
from crewai.flow.runtime import Flow
from crewai.llms.base_llm import BaseLLM
from crewai.tools.base_tool import BaseTool
from crewai.tools.structured_tool import CrewStructuredTool
from pydantic import BaseModel

from crewledger.flows.engine.memory import kinds
from crewledger.flows.engine.memory.shapes import FIELDS_SET, Members, Model, class_of
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.engine.users_code import is_users_module
from crewledger.flows.seams.patching import require_private
from crewledger.flows.seams.required.model_usage import KEPT

#: CrewAI makes these anew for each kickoff, or they lead to stores of its own.
_WORKING_PARTS = frozenset(
    {
        *("id", "agent_executor", "crew", "cache_handler", "tools_handler", "tools_results", "i18n", "security_config"),
        *("memory", "knowledge", "knowledge_sources", "knowledge_storage", "embedder", "skills", "artifacts"),
        *("checkpoint", "execution_context", "input_files", "args_schema", "env_vars", "client", "interceptor", "func"),
    }
)
#: What a task or an agent was before inputs were put into its text, and what a model has counted and kept.
_PRIVATE_DATA = frozenset(
    {"_token_usage", "_inputs", "_input_description", "_responses_delegate", "_cache_handler", *KEPT}
)
#: `Flow.ask` adds to this inside a step.
_OF_A_FLOW = frozenset({"state", "_input_history", "max_method_calls"})


def install() -> None:
    require_private(Flow, "_state", "_input_history")
    kinds.SHAPES.update({Crew: _Part(), Task: _Part(), Flow: _Flow(), CacheHandler: _Cache()})
    kinds.SHAPES.update(dict.fromkeys((BaseAgent, BaseLLM, BaseTool, CrewStructuredTool), _Worker()))
    kinds.shape_of_class.cache_clear()


class _Part(Model):
    """A crew, a task, an agent, a model or a tool, perhaps of the user's own subclass."""

    def members(self, value: BaseModel) -> Members:
        members = {**value.__dict__, **(value.__pydantic_extra__ or {}), **(value.__pydantic_private__ or {})}
        for name in _CALLBACKS & members.keys():
            members[name] = getattr(members[name], "crewledger_callback", members[name])
        # Each kickoff replaces these lists with others that hold the same callbacks.
        for name in _CALLBACK_LISTS & members.keys():
            for index, callback in enumerate(members.pop(name)):
                members[f"{name} {index}"] = getattr(callback, "crewledger_callback", callback)
        return members

    def containers(self, value: BaseModel) -> list[Any]:
        return [*super().containers(value), *map(vars(value).get, _CALLBACK_LISTS & vars(value).keys())]

    def put(self, value: BaseModel, key: Any, member: Any) -> None:
        name, _, index = key.partition(" ")
        if index:
            getattr(value, name)[int(index) : int(index) + 1] = [member]
        else:
            super().put(value, key, member)

    def remove(self, value: BaseModel, key: Any) -> None:
        name, _, index = key.partition(" ")
        if index:
            del getattr(value, name)[int(index) :]
        else:
            super().remove(value, key)

    def links(self, value: Any) -> dict[str, Any]:
        return super().links(value) | {"func": vars(value).get("func")}

    def watches(self, value: Any, key: Any) -> bool:
        if key not in _of_crewai(class_of(value)):
            return super().watches(value, key)
        if key == "current_usage_count":
            # Without a limit it decides nothing, and every job that shares the tool adds to it.
            return value.max_usage_count is not None
        if key.startswith("_"):
            return key in _PRIVATE_DATA or key.startswith("_original_")
        return key not in _WORKING_PARTS and not key.startswith("checkpoint_")

    def is_read_unseen(self, key: Any) -> bool:
        return key in _READ_BY_CREWAI or " " in key

    def own_keys(self, value: Any, members: Members) -> list[Any]:
        return [key for key in members.keys() - _of_crewai(class_of(value)) if self.watches(value, key)]


class _Worker(_Part):
    remakeable = True

    def is_counter(self, key: Any) -> bool:
        return bool(key == "_token_usage")


class _Cache(Model):
    """What a crew's tools have returned, or what the methods of a `@CrewBase` class have built."""

    def watches(self, value: Any, key: Any) -> bool:
        return bool(key == "_cache")

    def is_read_unseen(self, key: Any) -> bool:
        return True

    def own_keys(self, value: Any, members: Members) -> list[Any]:
        return []


class _Flow(_Part):
    def members(self, value: Any) -> Members:
        members = {**value.__dict__, **value.__pydantic_private__}
        members["state"] = members.pop("_state", None)
        return members

    def watches(self, value: Any, key: Any) -> bool:
        if key == "_method_outputs":
            # Replay fills this for the Flows that it enters, but not for one that a skipped step ran.
            scope = current_scope.get()
            return bool(scope and all(outer.subject is not value for outer in scope.lineage()))
        return key in _OF_A_FLOW or (key not in _FLOW_ATTRIBUTES and Model.watches(self, value, key))

    def is_read_unseen(self, key: Any) -> bool:
        return False

    def own_keys(self, value: Any, members: Members) -> list[Any]:
        return [key for key in members.keys() - _FLOW_ATTRIBUTES if self.watches(value, key)]

    def put(self, value: Any, key: Any, member: Any) -> None:
        super().put(value, "_state" if key == "state" else key, member)

    def links(self, value: Any) -> dict[str, Any]:
        return {} if value.is_crewai_internal else super().links(value)


_CALLBACKS = frozenset({"callback", "task_callback", "step_callback", "condition"})
_CALLBACK_LISTS = frozenset({"before_kickoff_callbacks", "after_kickoff_callbacks"})
_FLOW_ATTRIBUTES = frozenset({*PublicFlow.model_fields, *PublicFlow.__private_attributes__, "_flow_post_init_done"})
_READ_BY_CREWAI = frozenset({*Crew.model_fields, *Task.model_fields, *BaseAgent.model_fields, *BaseLLM.model_fields})


@lru_cache(maxsize=256)
def _of_crewai(kind: type[BaseModel]) -> Collection[str]:
    """The attributes that the nearest class which is not the user's declares."""
    base: Any = next(
        base for base in kind.__mro__ if issubclass(base, BaseModel) and not is_users_module(base.__module__)
    )
    return frozenset({*base.model_fields, *base.__private_attributes__, FIELDS_SET})
