"""`/v1`: OpenAI's chat API. It keeps no session, and a disconnect stops the turn."""

import time
from typing import Any

import msgspec
from quart import Blueprint, Response

from trioflux.core.encoding import encode_json
from trioflux.core.errors import Conflict, NotFound
from trioflux.core.frames import ERROR, TOOL_CALL, Frame
from trioflux.session.agent import get_agent_attributes
from trioflux.web.http.json_streams import respond_at_turn_end
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import get_current_request, read_json
from trioflux.web.http.responses import (
    build_error_response,
    build_json_response,
    build_sse_response,
    build_turn_failure,
)
from trioflux.web.protocols.client_files import attach_files, convert_earlier_message
from trioflux.web.protocols.conversation import get_identity
from trioflux.web.protocols.openai import codec
from trioflux.web.protocols.openai.request import InvalidField, parse_request
from trioflux.web.protocols.openai.retry_guard import RETRY_COUNT_HEADER, RetryGuard

openai_chat = Blueprint("openai_chat", __name__, url_prefix="/v1")


@openai_chat.post("/chat/completions", strict_slashes=False)
async def create_completion() -> Response:
    """Run one turn, and return it as a completion or as a stream of chunks."""
    context, created = get_request_context(), int(time.time())
    supported_fields = get_agent_attributes(context.service.agent).sampling_fields
    request = parse_request(await read_json(dict[str, Any]), supported_fields)
    retry_guard = None
    # A stream's headers are sent before its turn runs, and the SDKs never retry after that.
    if not request.stream and (
        retry_count := get_current_request().headers.get(RETRY_COUNT_HEADER)
    ):
        retry_guard = RetryGuard(context.runtime, context.user, request)
        if retry_count != "0":
            await retry_guard.require_no_tool_call()
    message = await attach_files(request.latest.message, request.latest.files, ())
    reader_context = context.runtime.one_shot(
        message.content,
        message.attachment_ids,
        history=[
            await convert_earlier_message(each.message, each.files) for each in request.history
        ],
        user=context.user,
        sampling=request.sampling,
        client_tools=request.tools,
        **get_identity(),
    )
    reader = await context.open_reader(reader_context)
    tool_names = {tool["name"] for tool in request.tools}
    if request.stream:
        encoder = codec.ChunkEncoder(reader.turn_id, created, request.include_usage, tool_names)
        return build_sse_response(reader, encoder.translate, preamble=encoder.encode_start())
    builder = codec.CompletionBuilder(reader.turn_id, created, tool_names)

    async def add_frames(frames: list[Frame]) -> None:
        builder.add_frames(frames)
        if retry_guard and any(frame.type == TOOL_CALL for frame in frames):
            await retry_guard.record_tool_call()

    async def build_response(terminal_frame: Frame) -> Response:
        if terminal_frame.type == ERROR:
            return _forbid_retry(
                await _convert_error_response(build_turn_failure(terminal_frame.payload))
            )
        return build_json_response(builder.build_body(terminal_frame))

    return await respond_at_turn_end(reader, add_frames, build_response)


@openai_chat.get("/models", strict_slashes=False)
async def list_models() -> Response:
    """Return a list with the one model."""
    return build_json_response({"object": "list", "data": [codec.build_model_object()]})


@openai_chat.get("/models/<path:name>")
async def get_model(name: str) -> Response:
    """Return the model `name`, or raise `NotFound`."""
    if name.rstrip("/") != codec.MODEL_ID:
        raise NotFound(f"the only model is {codec.MODEL_ID}")
    return build_json_response(codec.build_model_object())


@openai_chat.errorhandler(Exception)
async def handle_error(error: Exception) -> Response:
    """Return the response for `error`, in OpenAI's format."""
    param = error.param if isinstance(error, InvalidField) else None
    response = await _convert_error_response(await build_error_response(error), param)
    return _forbid_retry(response) if isinstance(error, Conflict) else response


def _forbid_retry(response: Response) -> Response:
    """Without this header the SDKs retry a 409 or a 5xx, and the agent would repeat its tools."""
    response.headers["X-Should-Retry"] = "false"
    return response


async def _convert_error_response(response: Response, param: str | None = None) -> Response:
    error = msgspec.json.decode(await response.get_data())["error"]
    body = codec.build_error_body(error["code"], error["message"], response.status_code, param)
    response.set_data(encode_json(body))
    return response
