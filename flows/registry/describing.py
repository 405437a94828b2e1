"""Reading the input names off a crew or a Flow that has been built and not run."""

from __future__ import annotations

import re
from typing import Any

from crewai import Crew
from crewai.hooks.dispatch import InterceptionPoint, get_hooks
from pydantic import BaseModel

from crewledger.flows.model.crew_description import CrewDescription

#: What CrewAI fills in. `Crew.fetch_inputs` also takes the braces of a JSON example for a placeholder.
_PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_\-]*)}")


def describe(target: Any) -> CrewDescription:
    if not isinstance(target, Crew):
        fields = type(target.state).model_fields if isinstance(target.state, BaseModel) else {}
        inputs = [name for name in fields if name != "id"]
        if getattr(target, "conversational", False):
            from crewai.flow.conversational import ConversationState

            inputs = ["message", *(name for name in inputs if name not in {"message", *ConversationState.model_fields})]
        # Each has a value already, or the Flow could not have been built.
        return CrewDescription(inputs=inputs, required=[], task_count=None)
    texts = [text for task in target.tasks for text in (task.description, task.expected_output, task.output_file)]
    texts += [text for agent in target.agents for text in (agent.role, agent.goal, agent.backstory)]
    inputs = list(dict.fromkeys(name for text in texts for name in _PLACEHOLDER.findall(text or "")))
    hooks = [*get_hooks(InterceptionPoint.EXECUTION_START), *get_hooks(InterceptionPoint.INPUT)]
    # Code that runs before the kickoff may supply any input.
    required = [] if target.before_kickoff_callbacks or hooks else inputs
    return CrewDescription(inputs=inputs, required=required, task_count=len(target.tasks))
