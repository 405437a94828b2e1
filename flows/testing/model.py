"""A model that follows a script, and needs no key and no network."""

from __future__ import annotations

import json
from typing import Any

from crewai import BaseLLM
from crewai.utilities.string_utils import sanitize_tool_name
from pydantic import BaseModel, Field
from pydantic_core import to_json

from crewledger.flows.testing.script import ToolCall, next_turn, tool_results

_USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
_CHARACTERS_PER_TOKEN = 4


class ScriptedModel(BaseLLM):
    """`script` is a list of turns, or a dict from words in a prompt to such a list.

    A turn is `call(tool, **arguments)`, a list of those, a text in which `{results}` stands for what the tools
    returned, a dict or a pydantic object, an exception to raise, or a function from the messages to any of these.
    With `native=False` it asks for tools in text, as models without function calling do.
    """

    script: Any = Field(exclude=True)
    native: bool = True

    def __init__(self, script: Any = "Done.", **fields: Any) -> None:
        if not script:
            raise ValueError("a script needs at least one turn")
        super().__init__(**{"model": "scripted", "script": script, **fields})

    def call(
        self,
        messages: Any,
        tools: Any = None,
        callbacks: Any = None,
        available_functions: Any = None,
        from_task: Any = None,
        from_agent: Any = None,
        response_model: type[BaseModel] | None = None,
    ) -> Any:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        turn = next_turn(self.script, messages)
        if isinstance(turn, Exception):
            raise turn
        self._track_token_usage_internal(_USAGE)
        calls = turn if isinstance(turn, list) else [turn]
        if calls and all(isinstance(each, ToolCall) for each in calls):
            return self._ask_for(calls, len(messages))
        text = turn.replace("{results}", ", ".join(tool_results(messages))) if isinstance(turn, str) else _json(turn)
        if response_model and not isinstance(turn, str):
            return response_model.model_validate_json(text)
        return f"Final Answer: {text}" if from_agent and not self.native else text

    async def acall(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def supports_function_calling(self) -> bool:
        return self.native

    def get_input_tokens_count(self, messages: Any, tools: Any = None, response_model: Any = None) -> int:
        """CrewAI's own estimate logs a warning each time."""
        return len(str(messages)) // _CHARACTERS_PER_TOKEN

    def _ask_for(self, calls: list[ToolCall], position: int) -> Any:
        functions = [{"name": sanitize_tool_name(each.tool), "arguments": _json(each.arguments)} for each in calls]
        if self.native:
            return [{"id": f"call_{position}_{index}", "function": each} for index, each in enumerate(functions)]
        if len(functions) > 1:
            raise ValueError("a model with native=False asks for one tool in a turn")
        return "Thought: I need a tool.\nAction: {name}\nAction Input: {arguments}".format(**functions[0])


def _json(value: Any) -> str:
    return json.dumps(json.loads(to_json(value)), ensure_ascii=False)
