"""How CrewAI's MCP tools are named, and how they report errors. The seam that sends their calls is a feature's."""

from __future__ import annotations

import hashlib
from typing import Any

from crewai.tools.tool_failure import ToolFailure, ToolFailureReason


class McpToolError(Exception):
    """The server says that its tool raised, which is no proof that the tool did nothing."""


def shown_name(tool: Any) -> str:
    """CrewAI names an MCP tool after its server's command line or address, and either may hold a secret."""
    if not (_is_a(tool, "MCPNativeTool") or _is_a(tool, "MCPToolWrapper")):
        return str(tool.name)
    return f"mcp_{hashlib.sha256(tool.server_name.encode()).hexdigest()[:6]}_{tool.original_tool_name}"


def as_failure(tool: Any, error: McpToolError) -> ToolFailure | str:
    """What CrewAI gives for such an error."""
    if _is_a(tool, "MCPToolWrapper"):
        return str(error)
    details = {"server": tool.server_name, "tool": tool.original_tool_name}
    return ToolFailure(message=str(error), reason=ToolFailureReason.MCP_ERROR, details=details)


def _is_a(tool: Any, name: str) -> bool:
    """Goes by name, so that a job without MCP tools does not depend on where CrewAI keeps their classes."""
    return any(kind.__name__ == name and kind.__module__.startswith("crewai.") for kind in type(tool).__mro__)
