"""Reading a model's HTTP response into a decoder, and closing it."""

from collections.abc import AsyncIterator
from contextlib import suppress
from inspect import isasyncgen

import httpx
import trio

from trioflux.models.decoding import Decoder
from trioflux.models.error_classification import ErrorClassifier
from trioflux.models.errors import RetryableError
from trioflux.models.http.idle_timeout import IdleTimeout
from trioflux.models.http.transport import CONNECT_TIMEOUT_SECONDS
from trioflux.models.output import Output
from trioflux.tasks.read_throttle import ReadThrottle

_MAX_ERROR_BODY_BYTES = 65536
# The wait for the end of the body after the last event. Only then is the connection reusable.
_LINGER_SECONDS = 0.05
_MAX_BUFFERED_CHUNKS = 4096


class ResponseStream:
    """The body of the streaming `response`. The caller must call `aclose`."""

    def __init__(self, response: httpx.Response, classifier: ErrorClassifier) -> None:
        self._response = response
        self._classifier = classifier
        # httpx's content decoding costs several generators per read, so it is skipped if possible.
        is_encoded = "content-encoding" in response.headers
        self._chunks: AsyncIterator[bytes] = (
            response.aiter_bytes() if is_encoded else aiter(response.stream)  # type: ignore[arg-type]
        )

    async def raise_for_status(self) -> None:
        """Raise the classified `UpstreamError` unless the status is 200."""
        response = self._response
        if response.status_code == 200:
            return
        body = b""
        with trio.move_on_after(CONNECT_TIMEOUT_SECONDS), suppress(httpx.RequestError):
            while len(body) < _MAX_ERROR_BODY_BYTES and (data := await anext(self._chunks, b"")):
                body += data
        raise self._classifier.classify_response(
            response.status_code, response.headers, body[:_MAX_ERROR_BODY_BYTES]
        )

    async def relay_deltas(
        self, decoder: Decoder, output: Output, idle_timeout: IdleTimeout, throttle: ReadThrottle
    ) -> None:
        """Feed the body to `decoder`, and emit its deltas to `output`.

        Each event resets `idle_timeout`, and `throttle` delays reads under load. Raises
        `RetryableError` if the connection fails before the finish reason.
        """
        chunks = self._chunks
        throttle_group = None
        event_count = 0
        read_error = None
        try:
            while not decoder.is_finished:
                try:
                    data = await anext(chunks)
                except StopAsyncIteration:
                    break
                except httpx.RequestError as error:
                    read_error = self._classifier.describe_exception(error)
                    break
                deltas = decoder.feed(data)
                bytes_read = len(data)
                del data  # otherwise every waiting stream retains its last read
                if deltas:
                    if throttle_group is None:
                        output.began, throttle_group = True, throttle.add_stream()
                    idle_timeout.suspend()
                    await output.emit(deltas)
                if decoder.sources:
                    idle_timeout.suspend()
                    await _emit_sources(decoder, output)
                if decoder.event_count != event_count:
                    event_count = decoder.event_count
                    idle_timeout.reset()
                if throttle_group is not None and not (
                    decoder.finish_reason or decoder.is_finished
                ):
                    await throttle.wait_for_read_slot(throttle_group, bytes_read)
        finally:
            if throttle_group is not None:
                throttle.remove_stream()
        if decoder.is_finished:
            if decoder.finish_reason:
                with trio.move_on_after(_LINGER_SECONDS), suppress(httpx.RequestError):
                    await anext(chunks, None)
        elif read_error and not decoder.finish_reason:
            raise RetryableError(f"the model's stream ended prematurely: {read_error}")
        else:
            if deltas := decoder.close():
                output.began = True
                await output.emit(deltas)
            await _emit_sources(decoder, output)

    async def aclose(self) -> None:
        """Close the response, even in a cancelled scope."""
        chunks = self._chunks
        if isasyncgen(chunks):
            # Closing httpx's outermost generator abandons the inner ones; a cancelled read
            # unwinds them all. The shield keeps an outer cancellation from skipping the rest.
            scope = trio.CancelScope(shield=True)
            scope.cancel()
            with scope, suppress(httpx.RequestError, StopAsyncIteration):
                for _ in range(_MAX_BUFFERED_CHUNKS):  # these are returned with no checkpoint
                    await anext(chunks)
            await chunks.aclose()
        await self._response.aclose()


async def _emit_sources(decoder: Decoder, output: Output) -> None:
    sources, decoder.sources = decoder.sources, []
    for url, title in sources:
        output.began = True
        await output.emit_source(url, title)
