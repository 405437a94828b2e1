"""CrewAI sends an MCP call again after a timeout and turns its errors into results. An effect is sent once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewai.tools.mcp_native_tool import MCPNativeTool
from crewai.tools.mcp_tool_wrapper import MCPToolWrapper

from crewledger.flows.engine.contact.facts import Contact
from crewledger.flows.engine.contact.noting import note
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.moved_names import MCP_SESSIONS, is_mcp_error
from crewledger.flows.seams.patching import around, instead, when_imported
from crewledger.flows.seams.required.mcp_tools import McpToolError
from crewledger.receipts import NotApplied
from crewledger.receipts.support.procedure import Procedure, drive


def install() -> None:
    MCPNativeTool._extract_content  # noqa: B018
    MCPToolWrapper._execute_tool_with_timeout  # noqa: B018
    instead(MCPNativeTool, "_run", partial(_once, _send))
    instead(MCPToolWrapper, "_run", partial(_once, _send_to_address))
    for module, session in MCP_SESSIONS.items():
        when_imported(module, partial(_patch_session, session))


def _patch_session(name: str, module: Any) -> None:
    around(getattr(module, name), "call_tool", _note_error)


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
        scope.remote_error = " ".join(texts) if is_mcp_error(reply) else None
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
