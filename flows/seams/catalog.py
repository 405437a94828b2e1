"""Every seam, by the name of its module. The package that holds a seam is its tier."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Use:
    """Methods that a job cannot use a feature without calling. One of them at least must exist."""

    #: As `module:Class`.
    owner: str
    methods: str
    #: Given the object that the method is called on, whether this call uses the feature.
    when: Callable[[Any], object] = lambda _: True

    def applies_to(self, subject: Any) -> bool:
        try:
            return bool(self.when(subject))
        except AttributeError:
            # The release no longer says so in this way, and refusing is the safe guess.
            return True


class Feature:
    """What a job is told that it cannot use if the seam does not fit, and the calls at which it is told."""

    def __init__(self, label: str, *uses: Use, new_in: tuple[int, ...] = ()) -> None:
        self.label, self.uses = label, uses
        #: An older release may lack the feature altogether, and then needs no seam for it.
        self.new_in = new_in


def _has_feedback_step(flow: Any) -> bool:
    return any(step.human_feedback for step in flow.flow_definition().methods.values())


FEATURES = {
    "features.a2a_calls": Feature("A2A delegation", Use("a2a.client.client_factory:ClientFactory", "create")),
    "features.artifacts": Feature(
        "artifacts",
        Use("crewai.artifacts:LocalArtifactStore", "save load"),
        Use("crewai:Task", "execute_sync execute_async aexecute_sync", lambda task: task.artifact),
        new_in=(1, 15, 44),
    ),
    # Only the `run` and `batch_run` operations call this seam, through `require_feature`.
    "features.conversation": Feature("a conversational Flow"),
    "features.crew_replay": Feature("Crew.replay", Use("crewai:Crew", "replay")),
    "features.flow_feedback": Feature(
        "human feedback in Flows", Use("crewai:Flow", "ask"), Use("crewai:Flow", "kickoff_async", _has_feedback_step)
    ),
    "features.knowledge": Feature(
        "knowledge", Use("crewai.knowledge.knowledge:Knowledge", "add_sources aadd_sources query aquery reset")
    ),
    "features.mcp_calls": Feature(
        "MCP tools",
        Use("crewai.mcp.client:MCPClient", "connect"),
        Use("crewai.tools.mcp_tool_wrapper:MCPToolWrapper", "__init__ _run"),
        Use("mcp.client.session:ClientSession", "initialize call_tool"),
    ),
    "features.memory": Feature(
        "memory",
        Use(
            "crewai.memory.unified_memory:Memory",
            "recall extract_memories remember remember_many update forget reset reset_all list_records info tree",
        ),
    ),
    # Only the operation calls this seam, through `require_feature`.
    "features.start_from_task": Feature("the replay operation"),
    # Without it, a streamed job has the same result and its other events, so no job is refused.
    "features.streaming": Feature("live text"),
    "features.structured_repair": Feature(
        "the repair of structured output", Use("crewai.utilities.internal_instructor:InternalInstructor", "__init__")
    ),
    "features.task_feedback": Feature(
        "human input in crews",
        Use("crewai:Task", "execute_sync execute_async aexecute_sync", lambda task: task.human_input),
        Use("crewai.hooks:LLMCallHookContext", "request_human_input"),
        Use("crewai.hooks:ToolCallHookContext", "request_human_input"),
    ),
    "features.time_limits": Feature(
        "max_execution_time", Use("crewai:Agent", "execute_task aexecute_task", lambda agent: agent.max_execution_time)
    ),
    "features.training": Feature("training", Use("crewai:Crew", "train")),
}

#: In the order of installation. Where two wrap one function, the later one is called first.
SEAMS = (
    # Before "contact", whose wrappers of the same functions look at their callers.
    "required.timeouts",
    "required.internal_flow",
    "required.contact",
    "required.credentials",
    "required.live_objects",
    "required.generated_values",
    "required.model_calls",
    "required.max_rpm",
    "required.model_usage",
    "required.token_counts",
    # Before "tool_calls", so that it runs inside the tool's effect.
    "features.mcp_calls",
    "required.tool_calls",
    "required.tool_results",
    "required.crews",
    "required.tasks",
    "required.answers",
    "required.crew_hooks",
    "required.listeners",
    "required.callbacks",
    "required.flow_steps",
    "required.flow_definitions",
    "required.state_classes",
    "required.tracing",
    "required.console",
    *(name for name in FEATURES if name != "features.mcp_calls"),
    "speed.tls_context",
    "speed.flow_loop",
    "speed.flow_wiring",
    "speed.private_attributes",
    "speed.schemas",
    "speed.file_store",
    "speed.event_bus",
    "speed.openai_sdk",
)
