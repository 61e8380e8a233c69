"""Clients of MCP 2025-11-25 and earlier, which cancel a call or answer a form in a new request.

That request can reach any node, and nothing is stored to route it. A form's request id names its
session and interrupt. A call's turn id starts with a key that its cancellation can derive.
"""

import time
from contextlib import suppress
from typing import Any

import msgspec
import trio

from trioflux.core.encoding import encode_json
from trioflux.core.errors import Conflict, InvalidRequest, NotFound
from trioflux.core.requests import generate_id
from trioflux.runtime.runtime import MAX_PAGE_SIZE, Runtime
from trioflux.runtime.session import Session
from trioflux.runtime.views import SessionInfo, TurnInfo
from trioflux.web.protocols.conversation import derive_id
from trioflux.web.protocols.mcp import codec
from trioflux.web.protocols.mcp.asgi_bridge import AsgiResponseBridge
from trioflux.web.protocols.mcp.chat import ChatCall, resume_session
from trioflux.web.protocols.mcp.codec import ChatArguments, TurnReference
from trioflux.web.protocols.translator import Json

# Nothing is stored under this header's value. It is the namespace of a client's request ids, and
# its suffix records the one client capability that later requests need.
_CLIENT_ID_HEADER = "Mcp-Session-Id"
_FORM_SUFFIX = "-form"
_POLL_SECONDS = 0.2
# How long a decision's turn runs before the call that sent the form must have attached to it.
_DECISION_DETACH_SECONDS = 10

# The calls in progress in this process, by runtime and call key.
_local_calls: dict[tuple[Runtime, str], ChatCall] = {}


class _Envelope(msgspec.Struct):
    id: Any = None
    method: str | None = None
    params: Json | None = None
    result: Any = None


async def handle_legacy_message(body: bytes, bridge: AsgiResponseBridge) -> str | None:
    """Handle the JSON-RPC message `body` if a stateless SDK would drop it, and return its method.

    That covers a client's capabilities, a cancellation and the response to a form.
    """
    try:
        message = msgspec.json.decode(body, type=_Envelope)
    except (ValueError, RecursionError):
        return None  # the SDK reports the error
    params = message.params or {}
    with suppress(InvalidRequest, NotFound, Conflict):  # the call has ended, or never existed
        if message.method == "initialize":
            suffix = _FORM_SUFFIX if codec.supports_forms(params.get("capabilities")) else ""
            bridge.headers[_CLIENT_ID_HEADER] = generate_id() + suffix
        elif message.method == "notifications/cancelled":
            await _cancel_call(bridge, params.get("requestId"))
        elif message.method is None and isinstance(message.id, str):
            await _send_response(bridge, TurnReference.parse(message.id), message.result)
    return message.method


async def run_legacy_tool_call(
    chat: ChatCall, arguments: ChatArguments, request_id: object
) -> None:
    """Run the turn for `arguments`, and then one turn per form that the client answers.

    Args:
        chat: The call, which collects the answer.
        arguments: The tool's arguments.
        request_id: The call's JSON-RPC id, which a cancellation refers to.

    Raises:
        TriofluxError: A turn was refused, or a new message replaced a decision.
    """
    call_key = _derive_call_key(chat.bridge, request_id) or generate_id()
    local_key = chat.bridge.context.runtime, call_key
    _local_calls[local_key] = chat
    try:
        # The random suffix gives a new turn to a client that reuses a request id.
        await chat.send_message(arguments, call_key + generate_id())
        if _client_supports_forms(chat.bridge):
            await _request_decisions(chat)
    finally:
        if _local_calls.get(local_key) is chat:
            del _local_calls[local_key]


async def _request_decisions(chat: ChatCall) -> None:
    bridge, session = chat.bridge, chat.session
    while chat.interrupt and codec.has_form(chat.interrupt):
        turn_id = chat.interrupt["interrupt_id"]
        envelope = {"jsonrpc": "2.0", "id": str(TurnReference(session.id, turn_id))}
        await bridge.send_message(encode_json(envelope | codec.build_form(chat.interrupt)))
        with trio.move_on_after(bridge.context.runtime.limits.max_wall_seconds) as timeout:
            turn = await _wait_for_decision(session, turn_id)
        if timeout.cancelled_caught:
            return
        await chat.read_turn(session.attach(int(turn.first_event_id) - 1), turn_id)


async def _wait_for_decision(session: Session, interrupt_id: str) -> TurnInfo:
    """Return the decision's turn, which a cancellation may have stopped before its start."""
    while True:
        interrupt = (await session.info()).interrupt
        with suppress(NotFound):
            return await session.turn(interrupt_id)
        if not interrupt or interrupt["interrupt_id"] != interrupt_id:
            raise Conflict("a new message rejected the call before its form was answered")
        await trio.sleep(_POLL_SECONDS)


async def _send_response(
    bridge: AsgiResponseBridge, reference: TurnReference, response: Any
) -> None:
    async with await resume_session(bridge, reference, response, _DECISION_DETACH_SECONDS):
        pass


async def _cancel_call(bridge: AsgiResponseBridge, request_id: object) -> None:
    if (call_key := _derive_call_key(bridge, request_id)) is None:
        return
    runtime, reference = bridge.context.runtime, None
    if chat := _local_calls.get((runtime, call_key)):
        reference = chat.current_turn
    elif runtime.store.coordinator.is_shared:
        reference = await _find_remote_turn(bridge, call_key)
    if reference:
        await bridge.context.session(reference.session_id).stop(reference.turn_id)
        # If the turn still waits for its decision, this starts it so that the stop can end it.
        await _send_response(bridge, reference, {"action": "cancel"})


async def _find_remote_turn(bridge: AsgiResponseBridge, call_key: str) -> TurnReference | None:
    """Search the user's sessions, newest first, for the current turn of a call on another node."""
    context, cursor = bridge.context, None
    while True:
        page = await context.runtime.list_sessions(
            user=context.user, limit=MAX_PAGE_SIZE, cursor=cursor
        )
        for info in page.sessions:
            with suppress(NotFound):  # deleted since it was listed
                if turn_id := await _match_call_turn(bridge, info, call_key):
                    return TurnReference(info.id, turn_id)
        if (cursor := page.next_cursor) is None:
            return None


async def _match_call_turn(
    bridge: AsgiResponseBridge, info: SessionInfo, call_key: str
) -> str | None:
    """Return the id of the session's current turn if it belongs to the call `call_key`."""
    turn_id = info.turn_id if info.status == "running" else None
    if turn_id and turn_id.startswith(call_key):
        return turn_id
    if not _client_supports_forms(bridge):
        return None  # such a call has only one turn
    form_timeout_seconds = bridge.context.runtime.limits.max_wall_seconds
    if info.interrupt and time.time() - info.updated_at <= form_timeout_seconds:
        turn_id = info.interrupt["interrupt_id"]
    if turn_id is None:
        return None
    first_turn_id = await _find_last_user_turn_id(bridge.context.session(info.id))
    return turn_id if first_turn_id.startswith(call_key) else None


async def _find_last_user_turn_id(session: Session) -> str:
    message_count = 8
    while True:
        messages = await session.messages(last=message_count)
        for message in reversed(messages):
            if message.role == "user":
                return message.turn_id or ""
        if len(messages) < message_count:
            return ""
        message_count *= 4


def _client_supports_forms(bridge: AsgiResponseBridge) -> bool:
    return bridge.request.headers.get(_CLIENT_ID_HEADER, "").endswith(_FORM_SUFFIX)


def _derive_call_key(bridge: AsgiResponseBridge, request_id: object) -> str | None:
    client_id = bridge.request.headers.get(_CLIENT_ID_HEADER)
    if not client_id or not isinstance(request_id, str | int):
        return None
    return derive_id(bridge.context.user, client_id, repr(request_id))
