"""A response whose body is sent as its parts are produced."""

from collections.abc import AsyncIterator, Mapping

import trio
from quart import Response
from quart_trio.wrappers import TrioResponse

from trioflux.core.errors import TriofluxError
from trioflux.web.http.request_context import RequestContext, get_request_context
from trioflux.web.http.requests import get_current_request
from trioflux.web.http.responses import MAX_WRITE_BYTES, IteratorBody


def stream_parts(
    parts: AsyncIterator[bytes], content_type: str, headers: Mapping[str, str]
) -> Response:
    """Return a 200 response whose body is `parts`. A `TriofluxError` in them aborts it."""
    is_head = get_current_request().method == "HEAD"
    body = b"" if is_head else _PartsBody(get_request_context(), parts)
    response = TrioResponse(body, 200, content_type=content_type)
    response.headers.pop("Content-Length", None)
    response.headers.update(headers)
    response.timeout = None
    return response


class _PartsBody(IteratorBody):
    """Splits each part into bounded writes, so that a slow client's buffer stays small."""

    def __init__(self, context: RequestContext, parts: AsyncIterator[bytes]) -> None:
        self._context = context
        self._parts = parts
        self._unsent = memoryview(b"")

    async def __anext__(self) -> bytes:
        while not self._unsent:
            try:
                self._unsent = memoryview(await anext(self._parts))
            except TriofluxError:
                self._context.abort_response()
                await trio.sleep_forever()
        data, self._unsent = self._unsent[:MAX_WRITE_BYTES], self._unsent[MAX_WRITE_BYTES:]
        return bytes(data)
