"""A Trio runtime that streams AI-agent sessions, with resume and a stop that really stops."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trioflux.core.errors import (
    ConfigError,
    Conflict,
    Forbidden,
    Gone,
    HandedOver,
    InvalidRequest,
    NotFound,
    RateLimited,
    StoreError,
    TooLarge,
    TriofluxError,
    TurnError,
    Unauthorized,
    Unavailable,
    UpstreamError,
)
from trioflux.core.files import File, FileInfo
from trioflux.core.frames import Frame
from trioflux.core.identity import User
from trioflux.core.interrupts import ClientTool, Decision
from trioflux.core.limits import Limits
from trioflux.core.messages import Message, ToolCall, Usage
from trioflux.runtime.lifecycle import open_runtime
from trioflux.runtime.reports import TurnReport
from trioflux.runtime.runtime import Runtime
from trioflux.runtime.session import Session
from trioflux.runtime.views import SessionInfo
from trioflux.session.agent import resumable
from trioflux.session.reader import Reader
from trioflux.session.subagent import SubagentInterrupted
from trioflux.session.turn import Agent, Turn

if TYPE_CHECKING:
    from trioflux import web as web
    from trioflux.agents import (
        McpServer,
        ModelAgent,
        Tool,
        Toolbox,
        ToolError,
        ask_user,
        asyncio_agent,
        subagent,
        tool,
    )
    from trioflux.agents.frameworks import from_langgraph, from_pydantic_ai
    from trioflux.models import (
        AnthropicModel,
        Document,
        FallbackModel,
        Image,
        OpenAIModel,
        OpenAIResponsesModel,
    )

__all__ = [
    "Agent",
    "AnthropicModel",
    "ClientTool",
    "ConfigError",
    "Conflict",
    "Decision",
    "Document",
    "FallbackModel",
    "File",
    "FileInfo",
    "Forbidden",
    "Frame",
    "Gone",
    "HandedOver",
    "Image",
    "InvalidRequest",
    "Limits",
    "McpServer",
    "Message",
    "ModelAgent",
    "NotFound",
    "OpenAIModel",
    "OpenAIResponsesModel",
    "RateLimited",
    "Reader",
    "Runtime",
    "Session",
    "SessionInfo",
    "StoreError",
    "SubagentInterrupted",
    "TooLarge",
    "Tool",
    "ToolCall",
    "ToolError",
    "Toolbox",
    "TriofluxError",
    "Turn",
    "TurnError",
    "TurnReport",
    "Unauthorized",
    "Unavailable",
    "UpstreamError",
    "Usage",
    "User",
    "ask_user",
    "asyncio_agent",
    "from_langgraph",
    "from_pydantic_ai",
    "open_runtime",
    "resumable",
    "subagent",
    "tool",
]


_PACKAGE_BY_NAME = {
    **dict.fromkeys(["AnthropicModel", "OpenAIModel", "OpenAIResponsesModel"], "models"),
    **dict.fromkeys(["Document", "FallbackModel", "Image"], "models"),
    **dict.fromkeys(["from_langgraph", "from_pydantic_ai"], "agents.frameworks"),
}


def __getattr__(name: str) -> Any:
    """`trioflux.web` and the like load on first use, so that embedding does not import Quart."""
    if name in ("web", "client", "testing"):
        return import_module(f"trioflux.{name}")
    if name in __all__:  # a model or a tool, which import httpx
        package = _PACKAGE_BY_NAME.get(name, "agents")
        return getattr(import_module(f"trioflux.{package}"), name)
    raise AttributeError(f"module 'trioflux' has no attribute {name!r}")
