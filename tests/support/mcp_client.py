"""Helpers that call `/mcp` with raw requests or with the official client."""

import json
from contextlib import asynccontextmanager

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

# The SDK's HTTP client does not close a response's async generators, so Trio warns.
ignore_sdk_generator_warnings = pytest.mark.filterwarnings(
    "ignore:Async generator '(httpx2|httpcore2)\\.:ResourceWarning"
)
parametrize_protocol_eras = pytest.mark.parametrize("era", ["auto", "legacy"])

_SSL_CONTEXT = httpx2.create_ssl_context()


@asynccontextmanager
async def open_mcp_client(url, era="auto", headers=None, transport=None, **options):
    """Yield the official client for the server at `url`. `era` is `auto` or `legacy`."""
    async with (
        httpx2.AsyncClient(
            headers=headers, verify=_SSL_CONTEXT, timeout=30, transport=transport
        ) as http_client,
        mcp.Client(
            streamable_http_client(f"{url}/mcp", http_client=http_client), mode=era, **options
        ) as client,
    ):
        yield client


def build_tool_call_request(
    era, arguments, *, progress=False, supports_forms=True, name="chat", **params
):
    """Return the `headers` and `json` arguments of a `tools/call` request."""
    meta = {"progressToken": "p"} if progress else {}
    headers = {
        "Accept": "application/json, text/event-stream",
        "Content-Type": "application/json",
        "MCP-Protocol-Version": "2025-11-25" if era == "legacy" else "2026-07-28",
    }
    if era != "legacy":
        headers |= {"Mcp-Method": "tools/call", "Mcp-Name": name}
        meta["io.modelcontextprotocol/protocolVersion"] = "2026-07-28"
        meta["io.modelcontextprotocol/clientCapabilities"] = (
            {"elicitation": {}} if supports_forms else {}
        )
    params |= {"name": name, "arguments": arguments, "_meta": meta}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    return {"headers": headers, "json": body}


def parse_messages(response):
    """Return the JSON-RPC messages in a JSON or SSE `response`."""
    if response.headers["Content-Type"].startswith("application/json"):
        return [response.json()]
    lines = response.content.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
