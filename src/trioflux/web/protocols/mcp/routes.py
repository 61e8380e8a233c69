"""`POST /mcp`: the agent as a tool, over MCP's Streamable HTTP."""

import sys
from collections.abc import Awaitable, Callable
from importlib import import_module
from importlib.util import find_spec

import trio
from quart import Blueprint, Response

from trioflux.core.errors import InvalidRequest, format_missing_extra
from trioflux.web.http.requests import read_json_text
from trioflux.web.http.responses import build_failure_response, build_json_response

mcp = Blueprint("mcp", __name__)

_PARSE_ERROR = -32700

_SERVER_MODULE = "trioflux.web.protocols.mcp.server"

_handle_request: Callable[[bytes], Awaitable[Response]] | None = None


@mcp.post("/mcp", strict_slashes=False)
async def handle_post() -> Response:
    """Pass the request to the MCP SDK, or return 501 if that is not installed."""
    global _handle_request
    try:
        body = (await read_json_text()).encode(errors="replace")
    except InvalidRequest as error:
        details = {"code": _PARSE_ERROR, "message": error.message}
        return build_json_response({"jsonrpc": "2.0", "id": None, "error": details}, 400)
    if not sys.modules.get("mcp") and find_spec("mcp") is None:
        return build_failure_response("unavailable", f"/mcp {format_missing_extra('mcp')}", 501)
    if _handle_request is None:
        # Importing the SDK takes most of a second, which must not delay start-up or streams.
        server = await trio.to_thread.run_sync(import_module, _SERVER_MODULE)
        _handle_request = server.handle_request
    return await _handle_request(body)
