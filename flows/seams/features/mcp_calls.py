"""CrewAI sends an MCP call again after a timeout and turns its errors into results. An effect is sent once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

from crewai.tools.mcp_native_tool import MCPNativeTool
from crewai.tools.mcp_tool_wrapper import MCPToolWrapper
from crewai.tools.tool_failure import ToolFailure, ToolFailureReason

from crewledger.flows.engine.contact.facts import Contact
from crewledger.flows.engine.contact.noting import note
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around, instead, when_imported
from crewledger.receipts import NotApplied
from crewledger.receipts.support.procedure import Procedure, drive


class McpToolError(Exception):
    """The server says that its tool raised, which is no proof that the tool did nothing."""


def install() -> None:
    """Comes before the seam for tool calls, so that this runs inside the effect."""
    MCPNativeTool._extract_content  # noqa: B018
    MCPToolWrapper._execute_tool_with_timeout  # noqa: B018
    instead(MCPNativeTool, "_run", partial(_once, _send))
    instead(MCPToolWrapper, "_run", partial(_once, _send_to_address))
    when_imported("mcp.client.session", lambda module: around(module.ClientSession, "call_tool", _note_error))


def shown_name(tool: Any) -> str:
    """CrewAI names an MCP tool after its server's command line or address, and either may hold a secret."""
    if not isinstance(tool, MCPNativeTool | MCPToolWrapper):
        return str(tool.name)
    return f"mcp_{hashlib.sha256(tool.server_name.encode()).hexdigest()[:6]}_{tool.original_tool_name}"


def as_failure(tool: Any, error: McpToolError) -> ToolFailure | str:
    """What CrewAI gives for such an error."""
    if isinstance(tool, MCPToolWrapper):
        return str(error)
    details = {"server": tool.server_name, "tool": tool.original_tool_name}
    return ToolFailure(message=str(error), reason=ToolFailureReason.MCP_ERROR, details=details)


def _once(send: Callable[..., Any], scope: Scope, original: Callable[..., Any], tool: Any, /, **arguments: Any) -> Any:
    def sending() -> Procedure[Any]:
        return (yield partial(send, tool, arguments))

    return drive(sending()) if scope.kind == "effect" else original(tool, **arguments)


async def _send_to_address(tool: Any, arguments: dict[str, Any]) -> Any:
    return await tool._execute_tool_with_timeout(**arguments)


def _note_error(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    """Most MCP tools, among them those of `MCPServerAdapter`, drop the flag that marks a reply as an error."""
    # The session's own task or thread sends the bytes.
    note(Contact("request", "call a tool of an MCP server"), scope)
    reply = yield partial(original, *args, **kwargs)
    if scope.kind == "effect":
        texts = (part.text for part in reply.content if part.type == "text")
        scope.remote_error = " ".join(texts) if reply.isError else None
    return reply


async def _send(tool: Any, arguments: dict[str, Any]) -> Any:
    client = tool._client_factory()
    try:
        await client.connect()
    except Exception as error:
        raise NotApplied(f"the MCP server of {tool.original_tool_name} cannot be reached: {error}") from error
    client.max_retries = 1
    try:
        reply = await client.call_tool_result(tool.original_tool_name, arguments)
    finally:
        await client.disconnect()
    text = tool._extract_content(reply.content)
    if reply.is_error:
        raise McpToolError(text)
    return text
