"""`POST /chat`: one message in, plain text out, and no session."""

from typing import Any

import msgspec
from quart import Blueprint, Response

from trioflux.core.errors import InvalidRequest
from trioflux.core.frames import CONTENT, ERROR, Frame
from trioflux.core.messages import Usage
from trioflux.web.http.json_streams import respond_at_turn_end
from trioflux.web.http.operations import describe_operation
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import read_json
from trioflux.web.http.responses import build_json_response, build_sse_response, build_turn_failure
from trioflux.web.protocols.plain.codec import PlainTextEncoder

chat = Blueprint("chat", __name__)


class ChatBody(msgspec.Struct):
    message: str
    stream: bool | None = None
    context: Any = None


class ChatReply(msgspec.Struct):
    content: str
    usage: Usage


@chat.post("/chat", strict_slashes=False)
@describe_operation(body=ChatBody, response=ChatReply, streams_events=True)
async def send_chat_message() -> Response:
    """Run one turn, and return its text as a stream or as JSON."""
    context, body = get_request_context(), await read_json(ChatBody)
    if not body.message:
        raise InvalidRequest("message is empty")
    reader = await context.open_reader(
        context.runtime.one_shot(
            body.message,
            user=context.user,
            context=body.context,
            claims=context.claims,
            access_token=context.access_token,
        )
    )
    if body.stream is not False:
        return build_sse_response(reader, PlainTextEncoder().translate)
    texts: list[str] = []

    async def add_frames(frames: list[Frame]) -> None:
        texts.append("".join([frame.payload for frame in frames if frame.type == CONTENT]))

    async def build_response(terminal_frame: Frame) -> Response:
        if terminal_frame.type == ERROR:
            return build_turn_failure(terminal_frame.payload)
        return build_json_response(ChatReply("".join(texts), terminal_frame.payload["usage"]))

    return await respond_at_turn_end(reader, add_frames, build_response)
