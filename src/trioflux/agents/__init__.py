"""The built-in agent, its tools, and the wrapper for asyncio agents."""

from trioflux.agents.asyncio.bridge import asyncio_agent
from trioflux.agents.frameworks import from_langgraph, from_pydantic_ai
from trioflux.agents.mcp.tool_source import McpServer
from trioflux.agents.model_agent import ModelAgent
from trioflux.agents.subagents import subagent
from trioflux.agents.tools.base import Tool, ToolError, ToolSource
from trioflux.agents.tools.functions import tool
from trioflux.agents.tools.questions import ask_user
from trioflux.agents.tools.toolbox import Toolbox

__all__ = [
    "McpServer",
    "ModelAgent",
    "Tool",
    "ToolError",
    "ToolSource",
    "Toolbox",
    "ask_user",
    "asyncio_agent",
    "from_langgraph",
    "from_pydantic_ai",
    "subagent",
    "tool",
]
