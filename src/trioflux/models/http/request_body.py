"""A request body for httpx that is safe to cancel.

httpx's default body is an async generator. httpcore does not close it when a write fails or is
cancelled, and Trio then emits a warning.
"""

from typing import Self

import httpx


class _CancelSafeBody(httpx.ByteStream):
    def __aiter__(self) -> "_SingleChunkIterator":
        return _SingleChunkIterator(b"".join(self))


class _SingleChunkIterator:
    def __init__(self, data: bytes) -> None:
        self._chunks = [data]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not self._chunks:
            raise StopAsyncIteration
        return self._chunks.pop()


def make_body_cancel_safe(request: httpx.Request) -> httpx.Request:
    """Replace the stream of `request`, whose body must be bytes, and return `request`."""
    request.stream = _CancelSafeBody(request.content)
    return request
