"""The `/sessions` routes, whose blueprint also holds the other native routes."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, cast

import attrs
import msgspec
import trio
from quart import Blueprint, Response

from trioflux.core.encoding import encode_json
from trioflux.core.messages import DecisionType, Message
from trioflux.core.requests import IfBusy, generate_id
from trioflux.runtime.views import SessionInfo, SessionPage, TurnInfo
from trioflux.session.reader import Reader
from trioflux.stores.base import SessionOrder
from trioflux.web.http.json_streams import stream_json
from trioflux.web.http.operations import describe_operation
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import get_current_request, read_json, read_query
from trioflux.web.http.responses import (
    build_json_response,
    build_no_content_response,
    build_sse_response,
)
from trioflux.web.openapi import openapi
from trioflux.web.protocols.native import schemas
from trioflux.web.protocols.native.files import files
from trioflux.web.protocols.native.identity import identity

sessions = Blueprint("sessions", __name__)
for _blueprint in (files, identity, openapi):
    sessions.register_blueprint(_blueprint)

# The reconnection delay for an EventSource, in milliseconds.
_RETRY_HINT = b"retry: 250\n\n"


@sessions.post("/sessions", strict_slashes=False)
@describe_operation(body=schemas.CreateBody, response=SessionInfo, status=201)
async def create_session() -> Response:
    """Create a session, optionally from a text history."""
    context, body = get_request_context(), await read_json(schemas.CreateBody)
    history = _convert_history(body.history)
    session = await context.runtime.create_session(user=context.user, history=history)
    return build_json_response(session.created, 201)


@sessions.get("/sessions", strict_slashes=False)
@describe_operation(query=schemas.SessionsQuery, response=SessionPage)
async def list_sessions() -> Response:
    """Return one page of the user's sessions."""
    context, query = get_request_context(), read_query(schemas.SessionsQuery)
    page = await context.runtime.list_sessions(
        user=context.user,
        limit=query.limit,
        cursor=query.cursor,
        order=cast(SessionOrder, query.order.lower()),
    )
    return build_json_response(page)


@sessions.get("/sessions/<id>", strict_slashes=False)
@describe_operation(response=SessionInfo)
async def get_session(id: str) -> Response:
    """Return the state of the session `id`."""
    return build_json_response(await get_request_context().session(id).info())


@sessions.delete("/sessions/<id>", strict_slashes=False)
@describe_operation(has_no_content=True)
async def delete_session(id: str) -> Response:
    """Stop the turns of the session `id`, and delete it."""
    await get_request_context().session(id).delete()
    return build_no_content_response()


@sessions.patch("/sessions/<id>", strict_slashes=False)
@describe_operation(body=schemas.UpdateBody, response=SessionInfo)
async def update_session(id: str) -> Response:
    """Replace the title or the metadata of the session `id`."""
    body = await read_json(schemas.UpdateBody)
    session = get_request_context().session(id)
    return build_json_response(await session.update(title=body.title, metadata=body.metadata))


@sessions.get("/sessions/<id>/state", strict_slashes=False)
@describe_operation(response=schemas.StateReply)
async def get_state(id: str) -> Response:
    """Return the agent's state for the session `id`, without the keys that begin with `_`."""
    state = await get_request_context().session(id).get_state()
    return build_json_response(schemas.StateReply(state))


@sessions.post("/sessions/stream", strict_slashes=False)
@describe_operation(
    body=schemas.FirstSendBody, query=schemas.CursorQuery, streams_events=True, has_no_content=True
)
async def send_first_message() -> Response:
    """Create a session, send a message, and stream its turn. `Trioflux-Session-Id` names it."""
    body = await read_json(schemas.FirstSendBody)
    id = _choose_session_id(get_request_context().user, body.turn_id)
    response = await _stream_message(id, body, create=True, history=_convert_history(body.history))
    response.headers["Trioflux-Session-Id"] = id
    return response


@sessions.post("/sessions/<id>/stream", strict_slashes=False)
@describe_operation(
    body=schemas.SendBody, query=schemas.CursorQuery, streams_events=True, has_no_content=True
)
async def send_message(id: str) -> Response:
    """Send a message to the session `id`, and stream its turn."""
    return await _stream_message(id, await read_json(schemas.SendBody))


@sessions.get("/sessions/<id>/stream", strict_slashes=False)
@describe_operation(query=schemas.CursorQuery, streams_events=True, has_no_content=True)
async def attach_stream(id: str) -> Response:
    """Stream the frames of the session `id` that follow the request's cursor."""
    context = get_request_context()
    return _build_stream_response(
        await context.open_reader(context.session(id).attach(_read_cursor())), _RETRY_HINT
    )


@sessions.post("/sessions/<id>/resume", strict_slashes=False)
@describe_operation(
    body=schemas.ResumeBody, query=schemas.CursorQuery, streams_events=True, has_no_content=True
)
async def resume_session(id: str) -> Response:
    """Answer an interrupt of the session `id`, and stream the next turn."""
    context, body = get_request_context(), await read_json(schemas.ResumeBody)
    reader_context = context.session(id).resume(
        body.interrupt_id,
        cast(DecisionType | None, body.decision and body.decision.lower()),
        body.modified_args,
        turn_id=body.turn_id,
        reason=body.reason,
        result=body.result,
        error=body.error,
        context=body.context,
        client_tools=msgspec.to_builtins(body.client_tools or ()),
        claims=context.claims,
        access_token=context.access_token,
        detach_seconds=body.detach_seconds,
        after=_read_cursor(),
    )
    return _build_stream_response(await context.open_reader(reader_context))


@sessions.post("/sessions/<id>/stop", strict_slashes=False)
@describe_operation(body=schemas.StopBody, response=schemas.StopReply)
async def stop_turns(id: str) -> Response:
    """Stop one turn of the session `id`, or all of them."""
    body = await read_json(schemas.StopBody)
    is_stopped = await get_request_context().session(id).stop(body.turn_id)
    return build_json_response(schemas.StopReply(is_stopped))


@sessions.get("/sessions/<id>/messages", strict_slashes=False)
@describe_operation(query=schemas.MessagesQuery, response=schemas.MessageList)
async def list_messages(id: str) -> Response:
    """Stream the history of the session `id` as JSON."""
    session, query = get_request_context().session(id), read_query(schemas.MessagesQuery)
    pages = await session.get_message_pages(query.last, superseded=query.superseded)
    # Read before the headers, so that a store that is down gives 503.
    return stream_json(_encode_pages(await anext(pages, []), pages))


@sessions.get("/sessions/<id>/turn", strict_slashes=False)
@describe_operation(query=schemas.TurnQuery, response=TurnInfo)
async def get_turn(id: str) -> Response:
    """Return a turn of the session `id`, and the frames that follow the cursor if one is given."""
    query = read_query(schemas.TurnQuery)
    turn = await get_request_context().session(id).turn(query.turn_id, after=query.after)
    fields = attrs.asdict(turn, recurse=False)
    return build_json_response(fields | {"messages": await _serialize_messages(turn.messages)})


async def _stream_message(
    id: str, body: schemas.SendBody, *, create: bool = False, history: Sequence[Message] = ()
) -> Response:
    context = get_request_context()
    reader_context = context.session(id).stream(
        body.content,
        body.attachment_ids or (),
        turn_id=body.turn_id,
        if_busy=cast(IfBusy, (body.if_busy or "reject").lower()),
        detach_seconds=body.detach_seconds,
        after=_read_cursor(),
        message_id=body.message_id,
        rewind_to=body.rewind_to,
        history=history,
        create=create,
        context=body.context,
        client_tools=msgspec.to_builtins(body.client_tools or ()),
        claims=context.claims,
        access_token=context.access_token,
    )
    return _build_stream_response(await context.open_reader(reader_context))


def _choose_session_id(user: str | None, turn_id: str | None) -> str:
    """Derive the id from `turn_id`, so that a repeated request finds the same session."""
    if turn_id is None:
        return generate_id()
    return hashlib.sha256(encode_json(["first_turn", user, turn_id])).hexdigest()[:32]


def _convert_history(history: list[schemas.HistoryMessage] | None) -> list[Message]:
    return [Message(message.role, message.content, message.id) for message in history or ()]


def _read_cursor() -> str | None:
    """Prefer the header, because an EventSource repeats its first URL when it reconnects."""
    request = get_current_request()
    header = request.headers.get("Last-Event-ID")
    return header or (read_query(schemas.CursorQuery).after if request.query_string else None)


def _build_stream_response(reader: Reader, preamble: bytes = b"") -> Response:
    return (
        build_no_content_response()
        if reader.finished
        else build_sse_response(reader, preamble=preamble)
    )


async def _encode_pages(
    page: list[Message] | None, later_pages: AsyncIterator[list[Message]]
) -> AsyncGenerator[bytes, None]:
    prefix, separator = b'{"messages":[', b""
    while page is not None:
        if page:
            data = b"".join(
                [prefix, separator, memoryview(encode_json(await _serialize_messages(page)))[1:-1]]
            )
            prefix, separator, page = b"", b",", None
            yield data
        page = await anext(later_pages, None)
    yield prefix + b"]}"


async def _serialize_messages(messages: list[Message]) -> list[dict[str, Any]]:
    serialized = []
    for message in messages:
        serialized.append(fields := message.to_json())
        fields.pop("provider_state", None)
        if not len(serialized) % 500:  # a long history must not block other sessions
            await trio.lowlevel.checkpoint()
    return serialized
