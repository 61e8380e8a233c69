"""`/api/chat`, for the Vercel AI SDK's `useChat`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from quart import Blueprint, Response

from trioflux.core.errors import Conflict, InvalidRequest, NotFound
from trioflux.runtime.views import TurnInfo
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import read_json, read_query
from trioflux.web.http.responses import build_json_response, build_no_content_response
from trioflux.web.protocols.ai_sdk.codec import UIMessageEncoder, derive_message_id
from trioflux.web.protocols.ai_sdk.history import build_ui_messages
from trioflux.web.protocols.ai_sdk.request import ChatRequest, ToolResponse
from trioflux.web.protocols.client_files import convert_new_message
from trioflux.web.protocols.client_history import get_trailing_user_message
from trioflux.web.protocols.conversation import (
    Conversation,
    TurnSource,
    derive_id,
    get_files_url,
    get_turns_until_interrupt,
    is_stopped_before_start,
    list_interrupts,
)
from trioflux.web.protocols.translator import CANCELLED_REASONS
from trioflux.web.protocols.turn_options import TurnOptions, parse_detach_seconds

ai_sdk = Blueprint("ai_sdk", __name__, url_prefix="/api/chat")

_PROTOCOL = "ai-sdk"
# The client's stop() and a reload both only close the connection. This allows time for a reload.
_DETACH_SECONDS = 10


class _StopBody(msgspec.Struct, rename="camel"):
    message_id: str | None = None


class _ListQuery(msgspec.Struct):
    limit: int = 50
    cursor: str | None = None


@ai_sdk.get("", strict_slashes=False)
async def list_chats() -> Response:
    """Return a page of the user's chats, the most recently used first."""
    context, query = get_request_context(), read_query(_ListQuery)
    page = await context.runtime.list_sessions(
        user=context.user, limit=query.limit, cursor=query.cursor, order="updated"
    )
    chats = [
        {
            "id": info.chat[1] if info.chat else info.id,
            "session_id": info.id,
            "title": info.title,
            "status": info.status,
            "metadata": info.metadata,
            "created_at": info.created_at,
            "updated_at": info.updated_at,
        }
        for info in page.sessions
        if info.chat is None or info.chat[0] == _PROTOCOL
    ]
    return build_json_response({"chats": chats, "next_cursor": page.next_cursor})


@ai_sdk.get("/<path:id>/messages")
@ai_sdk.get("/<path:id>/messages/", strict_slashes=False)
async def list_messages(id: str) -> Response:
    """Return the history of the chat `id` as `UIMessage[]`, or raise `NotFound`."""
    chat = await Conversation.open(_PROTOCOL, id)
    while True:
        info = await chat.session.info()
        messages, files = await chat.read_history()
        # A pending interrupt must belong to the history that was read.
        if not info.interrupt or info.interrupt == (await chat.session.info()).interrupt:
            break
    return build_json_response(build_ui_messages(messages, info.interrupt, files, get_files_url()))


@ai_sdk.post("", strict_slashes=False)
async def post_chat() -> Response:
    """Answer the last message or apply its tool response, and stream the assistant's message."""
    body = ChatRequest.parse(await read_json(dict[str, Any]))
    options, messages = _parse_options(body), body.parse_messages()
    chat = await Conversation.open(_PROTOCOL, body.id)
    if (client_message := get_trailing_user_message(messages)) is None:
        if responses := body.parse_responses():
            return await _answer_interrupt(chat, responses, options)
        raise InvalidRequest("the last message must be the user's, or answer a tool call")
    user_message = await convert_new_message(client_message)
    stored_message = chat.find_user_message(user_message.id)
    if (
        stored_message
        and stored_message.turn_id
        and stored_message.has_content(user_message)
        and not body.is_regenerate_or_edit
    ):
        if stored_message is not chat.last_user_message:
            raise Conflict("this message has been answered, and the chat has later messages")
        return await _replay_response(chat, await chat.get_last_response_turns())  # a retried POST
    is_new = user_message.id and not stored_message and not body.is_regenerate_or_edit
    turn_id = await _choose_turn_id(chat, user_message.id) if is_new else None
    client_history = None if body.message else messages[:-1]
    reader = await chat.send_message(user_message, client_history, turn_id, options)
    return _build_response(chat, reader, derive_message_id(reader.turn_id))


# Werkzeug ignores strict_slashes=False after a path converter, so the slash has its own rule.
@ai_sdk.get("/<path:id>/stream")
@ai_sdk.get("/<path:id>/stream/", strict_slashes=False)
async def resume_stream(id: str) -> Response:
    """Stream the last answer of the chat `id` from its start, or return 204."""
    chat = await Conversation.open(_PROTOCOL, id)
    turns = await chat.get_last_response_turns()
    if turns and await _should_replay_turn(chat, turns[-1]):
        return await _replay_response(chat, turns)
    return build_no_content_response()


@ai_sdk.post("/<path:id>/stop")
@ai_sdk.post("/<path:id>/stop/", strict_slashes=False)
async def stop_chat(id: str) -> Response:
    """Stop the answer to `messageId`, or every turn of the chat `id`."""
    message_id = (await read_json(_StopBody)).message_id
    chat = await Conversation.open(_PROTOCOL, id)
    # The first turn's id is derived, so this also works if the send has not arrived yet.
    stopped = await chat.stop(derive_id(message_id) if message_id else None)
    if message_id and not stopped:
        is_latest = chat.find_user_message(message_id) is chat.last_user_message
        if is_latest and (turns := await chat.get_last_response_turns()):
            stopped = await chat.stop(turns[-1].id)
    return build_json_response({"stopped": stopped})


async def _choose_turn_id(chat: Conversation, message_id: str) -> str | None:
    """Return an id that a retry or a stop can derive, or None if a superseded turn has it."""
    turn_id = derive_id(message_id)
    with suppress(NotFound):
        turn = await chat.session.turn(turn_id)
        if not turn.messages and not is_stopped_before_start(turn):
            return None
    return turn_id


async def _should_replay_turn(chat: Conversation, turn: TurnInfo) -> bool:
    """Return whether `turn` is running, or finished with no reader attached."""
    if turn.ending is None:
        return True
    was_cancelled = turn.ending.payload.get("reason") in CANCELLED_REASONS
    return not was_cancelled and await chat.session.ended_unread()


async def _answer_interrupt(
    chat: Conversation, responses: list[ToolResponse], options: TurnOptions
) -> Response:
    turns = await chat.get_last_response_turns()
    for interrupt in reversed(list_interrupts(turns)):
        if response := next((each for each in responses if each.is_for_interrupt(interrupt)), None):
            response.require_matching_call(interrupt)
            interrupt_id = interrupt["interrupt_id"]
            earlier_turns = get_turns_until_interrupt(interrupt_id, turns)
            source = await chat.send_answer(turns, interrupt_id, response.answer, None, options)
            return _build_response(
                chat, source, response.message_id, earlier_turns, response.displayed_call_ids
            )
    raise Conflict("the chat is not waiting on this approval or tool result")


async def _replay_response(chat: Conversation, turns: list[TurnInfo]) -> Response:
    """Send the whole message again: the client has no cursor, and clears it by its id."""
    return _build_response(
        chat, await chat.attach_turn(turns[-1]), derive_message_id(turns[0].id), turns[:-1]
    )


def _build_response(
    chat: Conversation,
    source: TurnSource,
    message_id: str,
    earlier_turns: Sequence[TurnInfo] = (),
    displayed_call_ids: Sequence[str] | None = None,
) -> Response:
    encoder = UIMessageEncoder()
    turn_histories = [(turn.messages, turn.ending) for turn in earlier_turns if turn.ending]
    preamble = encoder.encode_start(
        message_id, turn_histories, displayed_call_ids=displayed_call_ids
    )
    return chat.build_response(source, encoder, preamble, **{"X-Vercel-AI-UI-Message-Stream": "v1"})


def _parse_options(body: ChatRequest) -> TurnOptions:
    default_seconds = min(_DETACH_SECONDS, get_request_context().runtime.limits.detach_seconds)
    return TurnOptions(
        detach_seconds=parse_detach_seconds("detach_seconds", body.detach_seconds, default_seconds),
        context=body.context,
        client_tools=body.client_tools,
    )
