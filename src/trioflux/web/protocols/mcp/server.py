"""The official SDK's server, with one tool. It keeps no state between requests."""

import logging
import math
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.exceptions import MCPError
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from quart import Response

from trioflux.core.errors import Conflict, InvalidRequest, NotFound, TriofluxError
from trioflux.core.requests import generate_id
from trioflux.web.http.responses import build_json_response
from trioflux.web.protocols.mcp import codec, legacy
from trioflux.web.protocols.mcp.asgi_bridge import AsgiResponseBridge, get_current_bridge
from trioflux.web.protocols.mcp.chat import ChatCall
from trioflux.web.protocols.mcp.codec import ChatArguments, TurnReference
from trioflux.web.protocols.translator import Json

_APPROVAL_INPUT_KEY = "approval"
_SERVER_BUSY = -32000

Context = ServerRequestContext[Any]
Result = types.CallToolResult | types.InputRequiredResult


async def handle_request(body: bytes) -> Response:
    """Return the SDK's response to the current request, whose JSON-RPC message is `body`."""
    bridge, json_only = AsgiResponseBridge(body), False
    protocol_version = bridge.request.headers.get("MCP-Protocol-Version")
    if protocol_version is None or protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
        json_only = await legacy.handle_legacy_message(body, bridge) != "tools/call"
    # access_control has checked the host, origin and size, so the SDK's checks are disabled.
    manager = StreamableHTTPSessionManager(
        _server, stateless=True, json_response=json_only, max_request_body_size=2**63
    )

    async def app(scope: Any, receive: Any, send: Any) -> None:
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    return await bridge.start_app(app)


async def _list_tools(context: Context, params: object) -> types.ListToolsResult:
    return types.ListToolsResult(tools=[types.Tool.model_validate(codec.CHAT_TOOL)])


async def _call_tool(context: Context, params: types.CallToolRequestParams) -> Result:
    if params.name != "chat":
        raise MCPError(types.INVALID_PARAMS, f"unknown tool {params.name[:200]!r}: expected chat")
    has_progress_token = (context.meta or {}).get("progress_token") is not None
    chat = ChatCall(
        get_current_bridge(), context.session.report_progress if has_progress_token else None
    )
    try:
        if context.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
            await legacy.run_legacy_tool_call(
                chat, ChatArguments.parse(params.arguments), context.request_id
            )
        else:
            if params.request_state is None:
                await chat.send_message(ChatArguments.parse(params.arguments), generate_id())
            else:
                await _continue_call(chat, TurnReference.parse(params.request_state), params)
            if chat.interrupt and codec.has_form(chat.interrupt):
                return _build_input_required(context, chat.session.id, chat.interrupt)
        result = chat.answer.build_result(chat.session.id)
    except TriofluxError as error:
        if error.status in (429, 503):
            get_current_bridge().set_response(_build_overload_response(error, context.request_id))
        result = codec.build_error_result(error.code, error.message)
    return types.CallToolResult.model_validate(result)


async def _continue_call(
    chat: ChatCall, reference: TurnReference, params: types.CallToolRequestParams
) -> None:
    response = (params.input_responses or {}).get(_APPROVAL_INPUT_KEY)
    try:
        if response is None:
            await chat.reload_interrupt(reference)
        else:
            await chat.send_response(reference, response.model_dump())
    except (InvalidRequest, NotFound, Conflict) as error:
        raise MCPError(types.INVALID_PARAMS, f"requestState is not valid: {error}") from None


def _build_input_required(
    context: Context, session_id: str, interrupt: Json
) -> types.InputRequiredResult:
    capabilities = context.session.client_capabilities
    if not codec.supports_forms(capabilities and capabilities.model_dump(exclude_none=True)):
        raise MCPError(
            types.MISSING_REQUIRED_CLIENT_CAPABILITY,
            codec.format_unanswered(session_id, interrupt),
            {"requiredCapabilities": {"elicitation": {"form": {}}}, "session": session_id},
        )
    return types.InputRequiredResult.model_validate(
        {
            "inputRequests": {_APPROVAL_INPUT_KEY: codec.build_form(interrupt)},
            "requestState": str(TurnReference(session_id, interrupt["interrupt_id"])),
        }
    )


def _build_overload_response(error: TriofluxError, request_id: object) -> Response:
    """Return an HTTP status for load balancers, with a JSON-RPC error for MCP clients."""
    details = {"code": _SERVER_BUSY, "message": error.message, "data": {"code": error.code}}
    response = build_json_response(
        {"jsonrpc": "2.0", "id": request_id, "error": details}, error.status
    )
    response.headers["Retry-After"] = str(math.ceil(error.retry_after or 5))
    return response


_server: Server[Any] = Server(
    "trioflux",
    version=version("trioflux"),
    on_list_tools=_list_tools,
    on_call_tool=_call_tool,
    get_tool_input_schema=lambda name: None,  # no argument is mirrored in a header
)

# The SDK logs the start and the end of each manager, and there is one manager per request.
logging.getLogger(StreamableHTTPSessionManager.__module__).addFilter(
    lambda record: record.levelno > logging.INFO or get_current_bridge(None) is None
)
