"""How a stream is started and stopped through each HTTP interface."""

from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen
class Route:
    """Paths are format strings with an `id` field. Without `stop_path`, a stop is a disconnect."""

    path: str
    build_body: Callable[[str, str], Any]
    """Builds the JSON request body from a session id and a prompt."""
    terminal_marker: bytes
    """Bytes that occur in the last event of a stream that completed normally."""
    stop_path: str | None = None
    creates_session: bool = False
    repeats_answer: bool = False
    headers: dict[str, str] = attrs.Factory(dict)


def _build_mcp_call(id: str, prompt: str) -> Any:
    meta = {
        "io.modelcontextprotocol/protocolVersion": _MCP_VERSION,
        "io.modelcontextprotocol/clientCapabilities": {},
        "progressToken": id,
    }
    params = {"name": "chat", "arguments": {"message": prompt}, "_meta": meta}
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


_MCP_VERSION = "2026-07-28"

NATIVE = Route(
    "/sessions/{id}/stream",
    lambda _, prompt: {"content": prompt},
    b'"type":"done"',
    stop_path="/sessions/{id}/stop",
    creates_session=True,
)
CHAT = Route("/chat", lambda _, prompt: {"message": prompt}, b"[DONE]")
RESUMABLE = Route("/chats/{id}/stream", CHAT.build_body, b'"done"', stop_path="/chats/{id}/stop")
OPENAI = Route(
    "/v1/chat/completions",
    lambda _, prompt: {
        "model": "mock",
        "messages": [{"role": "user", "content": prompt}],
        "stream": True,
    },
    b"[DONE]",
)
AI_SDK = Route(
    "/api/chat",
    lambda id, prompt: {
        "id": id,
        "messages": [{"id": "m1", "role": "user", "parts": [{"type": "text", "text": prompt}]}],
        "trigger": "submit-message",
    },
    b"[DONE]",
    stop_path="/api/chat/{id}/stop",
)
AG_UI = Route(
    "/ag-ui",
    lambda id, prompt: {
        "threadId": id,
        "runId": f"run-{id}",
        "messages": [{"id": "m1", "role": "user", "content": prompt}],
    },
    b"RUN_FINISHED",
)
MCP = Route(
    "/mcp",
    _build_mcp_call,
    b'"structuredContent"',
    repeats_answer=True,
    headers={"mcp-protocol-version": _MCP_VERSION, "mcp-method": "tools/call", "mcp-name": "chat"},
)
