"""JSON replies, typed errors, and streams of a reader's frames."""

import logging
import math
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Protocol, Self, runtime_checkable
from urllib.parse import quote

import trio
from quart import Response
from quart.wrappers.response import ResponseBody
from quart_trio.wrappers import TrioResponse
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from trioflux.core.encoding import encode_json
from trioflux.core.errors import ENDING_STATUS, Gone, HandedOver, StoreError, TriofluxError
from trioflux.core.frames import STORE_FAILED, Chunk
from trioflux.session.reader import Reader
from trioflux.web.http.request_context import RequestContext, get_request_context
from trioflux.web.http.requests import get_current_request

Translate = Callable[[Chunk], bytes]

HEARTBEAT = b": heartbeat\n\n"
UNBUFFERED_HEADERS = {"Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}
# A large chunk is split into writes of this size, so that a slow reader's progress is visible.
MAX_WRITE_BYTES = 64 * 1024
_ERROR_CODES_BY_STATUS = {error.status: error.code for error in TriofluxError.__subclasses__()}
_STATUS_BY_ERROR_CODE = {
    **{code: status for status, code in _ERROR_CODES_BY_STATUS.items()},
    **ENDING_STATUS,
}

logger = logging.getLogger("trioflux")


@runtime_checkable
class _HandoverEncoder(Protocol):
    def encode_handover(self) -> bytes: ...


def build_json_response(body: Any, status: int = 200) -> Response:
    """Return a response with `body` encoded as JSON, and the given `status`."""
    return TrioResponse(encode_json(body), status, content_type="application/json")


def build_no_content_response() -> Response:
    """Return an empty 204 response."""
    response = TrioResponse(b"", 204)
    del response.headers["Content-Type"], response.headers["Content-Length"]
    return response


def build_failure_response(
    code: str, message: str, status: int | None = None, retry_after: float | None = None
) -> Response:
    """Return a JSON error response.

    Args:
        code: The error code.
        message: The description of the error.
        status: The HTTP status. By default, the status for an error frame with `code`.
        retry_after: The seconds for the Retry-After header. For a 429 or 503, 5 by default.
    """
    status = status or _STATUS_BY_ERROR_CODE.get(code, 500)
    response = build_json_response({"error": {"code": code, "message": message}}, status)
    if retry_after is not None or status in (429, 503):
        response.headers["Retry-After"] = str(math.ceil(5 if retry_after is None else retry_after))
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def build_turn_failure(payload: Mapping[str, Any]) -> Response:
    """Return the typed error for an error frame's `payload`, with its other fields included."""
    response = build_failure_response(
        payload["code"], payload["message"], retry_after=payload.get("retry_after")
    )
    response.set_data(encode_json({"error": payload}))
    return response


async def build_error_response(error: Exception) -> Response:
    """Convert `error` to a JSON error response. An unexpected error is logged, and gives 500."""
    if isinstance(error, TriofluxError):
        return build_failure_response(error.code, error.message, error.status, error.retry_after)
    if isinstance(error, HTTPException) and error.code and error.code < 500:
        code = _ERROR_CODES_BY_STATUS.get(error.code, "invalid_request")
        response = build_failure_response(code, error.description or error.name, error.code)
        if isinstance(error, MethodNotAllowed):
            response.allow.update(error.valid_methods or ())
        return response
    logger.error("a request failed: %r", get_current_request().path, exc_info=error)
    return build_failure_response("internal", "internal server error; see the server's log", 500)


def build_sse_response(
    reader: Reader,
    translate: Translate | None = None,
    *,
    preamble: bytes = b"",
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Return an SSE response that streams a turn's frames.

    Args:
        reader: The source of the frames. It must have been entered through the `RequestContext`.
        translate: Encodes each chunk for another protocol. By default, chunks are sent unchanged.
            If it is a method of an object with `encode_handover`, that method's result ends a
            stream that is handed over. Otherwise such a stream is aborted.
        preamble: Bytes to send before the first frame.
        headers: Additional response headers.
    """
    context, request = get_request_context(), get_current_request()
    all_headers = {
        **UNBUFFERED_HEADERS,
        "Trioflux-Turn-Id": quote(reader.turn_id),
        "Trioflux-Heartbeat-Seconds": f"{context.runtime.limits.heartbeat_seconds:g}",
        **(headers or {}),
    }
    if request.http_version == "1.1" and "close" not in request.headers.get("Connection", ""):
        all_headers["Connection"] = "keep-alive"
    body = (
        b"" if request.method == "HEAD" else _EventStreamBody(context, reader, translate, preamble)
    )
    response = TrioResponse(body, 200, all_headers, content_type="text/event-stream; charset=utf-8")
    response.timeout = None
    return response


class IteratorBody(ResponseBody):
    """A response body that is its own iterator, and has nothing to open or close."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    @abstractmethod
    async def __anext__(self) -> bytes: ...


class _EventStreamBody(IteratorBody):
    """Yields encoded frames and heartbeats. It runs in Hypercorn's task for the request."""

    def __init__(
        self, context: RequestContext, reader: Reader, translate: Translate | None, preamble: bytes
    ) -> None:
        self._context = context
        self._reader = reader
        self._translate = translate
        self._unsent = memoryview(preamble) if preamble else None

    async def __anext__(self) -> bytes:
        reader = self._reader
        while not self._unsent:
            if reader.finished:
                raise StopAsyncIteration
            try:
                chunk = await reader.read()
            except StoreError:
                chunk, reader.finished = Chunk.encode_without_id(reader.cursor, STORE_FAILED), True
            except (Gone, HandedOver) as error:
                if isinstance(error, HandedOver) and (data := self._encode_handover()):
                    reader.finished = True
                    return data
                # The client reconnects, and gets the rest of the turn or the error.
                self._context.abort_response()
                await trio.sleep_forever()
            if chunk is None:
                return HEARTBEAT
            # If a protocol omits these frames, an SSE comment keeps the stream active.
            data = (self._translate(chunk) or b":\n\n") if self._translate else chunk.data
            if len(data) <= MAX_WRITE_BYTES:
                return data
            self._unsent = memoryview(data)
        part = self._unsent[:MAX_WRITE_BYTES]
        self._unsent = self._unsent[MAX_WRITE_BYTES:] or None
        reader.active_at = trio.current_time()
        return bytes(part)

    def _encode_handover(self) -> bytes:
        """Return the error event of a protocol whose clients do not reconnect by themselves."""
        translator = getattr(self._translate, "__self__", None)
        return translator.encode_handover() if isinstance(translator, _HandoverEncoder) else b""
