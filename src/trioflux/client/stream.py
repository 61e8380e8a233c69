"""Reading one turn's frames exactly once, across reconnections."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Self
from urllib.parse import unquote

import attrs
import httpx
import msgspec
import trio

from trioflux.client.api import Api, quote_segment
from trioflux.client.errors import (
    MAX_RETRIES,
    ConnectionLost,
    is_resend_requested,
    is_retryable,
    wait_before_retry,
)
from trioflux.client.history import fetch_remaining_frames
from trioflux.core import sse
from trioflux.core.errors import Gone, InvalidRequest, TriofluxError
from trioflux.core.frames import Frame

MALFORMED = "malformed"

_MAX_EVENT_BYTES = 128 * 1024 * 1024
_decode_frame = msgspec.json.Decoder(Frame).decode


@attrs.frozen
class StartRequest:
    """An idempotent POST that starts a turn. `path` is relative to the session's path."""

    path: str
    body: dict[str, Any]
    creates_session: bool = False


@attrs.define
class SessionReference:
    """A session's id, which is empty until the server has created the session."""

    id: str

    @property
    def path(self) -> str:
        """The session's path. Raises `InvalidRequest` if it has no id yet."""
        if not self.id:
            raise InvalidRequest("the session has no id: send its first message with stream()")
        return f"/sessions/{quote_segment(self.id)}"


@attrs.define
class _Connection:
    response: httpx.Response
    chunks: AsyncIterator[bytes]
    opened_at: float
    parser: sse.Parser = attrs.Factory(lambda: sse.Parser(_MAX_EVENT_BYTES))


class Stream:
    """An async iterator over a turn's frames. Cancelling an iteration step loses no frame.

    Iteration raises a `TriofluxError` if the stream cannot be recovered.

    Attributes:
        turn_id: The turn's id. For `attach`, None until the server has sent it. For a steering
            message, the id of the turn that the stream follows.
        ended: Whether the terminal frame has been returned, or there was nothing to read.
    """

    def __init__(
        self,
        api: Api,
        session: SessionReference,
        start_request: StartRequest | None,
        turn_id: str | None,
        cursor: int | None,
        on_parse_error: Callable[[str], object] | None,
    ) -> None:
        self.turn_id = turn_id
        self.ended = False
        self._cursor = cursor
        self._api = api
        self._session = session
        self._start_request = start_request
        self._on_parse_error = on_parse_error
        self._connection: _Connection | None = None
        self._events: deque[sse.Event] = deque()
        self._history_frames: deque[Frame] = deque()
        self._has_connected = False
        self._first_turn_header: str | None = None
        self._heartbeat_seconds = 15.0
        self._retry_count = 0

    @property
    def last_event_id(self) -> str | None:
        """The id of the last streamed frame, to pass to `RemoteSession.attach`."""
        return None if self._cursor is None else str(self._cursor)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self.ended:
            if self._events:
                frame = _parse_frame(self._events.popleft())
                # A malformed frame without an id inherits the previous one, so is no duplicate.
                if not self._advance_cursor(frame.event_id) and frame.type != MALFORMED:
                    continue
                if frame.type == MALFORMED and self._on_parse_error:
                    self._on_parse_error(frame.payload)
            elif self._history_frames:
                frame = self._history_frames.popleft()
            else:
                await self._receive_chunk()
                continue
            self.ended = frame.is_terminal
            return frame
        raise StopAsyncIteration

    async def open(self) -> None:
        """Connect. Raises the first response's error, except for a 410 or a retryable 503."""
        while True:
            try:
                return await self._connect()
            except TriofluxError as error:
                if not is_resend_requested(error):
                    if self._retry_count or isinstance(error, ConnectionLost | Gone):
                        return await self._recover(error)
                    raise
                if self._retry_count >= MAX_RETRIES:
                    raise
                await wait_before_retry(self._retry_count, error)
                self._retry_count += 1

    async def disconnect(self) -> None:
        """Close the current connection without stopping the turn."""
        connection, self._connection = self._connection, None
        if connection is None:
            return
        # httpx finalizes its nested generators only if an exception is raised inside their read.
        with trio.CancelScope() as scope:
            scope.cancel()
            try:
                async for _ in connection.chunks:
                    pass
            except httpx.RequestError:
                pass
        with trio.move_on_after(1) as scope:
            scope.shield = True
            await connection.response.aclose()

    def _advance_cursor(self, event_id: str | None) -> bool:
        """Move the cursor to `event_id`. Return False if that id was already received."""
        if event_id is None or not event_id.isdecimal():
            return True
        if self._cursor is not None and int(event_id) <= self._cursor:
            return False
        self._cursor, self._retry_count = int(event_id), 0
        return True

    async def _receive_chunk(self) -> None:
        try:
            if (connection := self._connection) is None:
                return await self._connect()
            with self._api.translate_errors(), trio.fail_after(self._idle_timeout_seconds):
                chunk = await anext(connection.chunks, None)
            if chunk is None:
                raise ConnectionLost("the stream ended without a terminal frame")
        except TriofluxError as error:
            await self.disconnect()
            return await self._recover(error)
        # Heartbeats reset the retry count, but the preamble of a short-lived connection does not.
        if trio.current_time() - connection.opened_at >= 1:
            self._retry_count = 0
        self._events += connection.parser.feed(chunk)

    @property
    def _idle_timeout_seconds(self) -> float:
        return 2 * self._heartbeat_seconds + 1

    async def _connect(self) -> None:
        with self._api.translate_errors(), trio.fail_after(self._idle_timeout_seconds):
            # There is no cursor before the first frame, so the start request is repeated.
            start, cursor = self._start_request, self.last_event_id
            if start and (cursor is None or not self._has_connected):
                path = ("/sessions" if start.creates_session else self._session.path) + start.path
                response = await self._api.request(
                    "POST", path, start.body, cursor=cursor, stream=True
                )
            else:
                path = f"{self._session.path}/stream"
                response = await self._api.request("GET", path, cursor=cursor, stream=True)
        self._session.id = self._session.id or response.headers.get("Trioflux-Session-Id", "")
        self._connection = _Connection(response, response.aiter_bytes(), trio.current_time())

        turn_header = response.headers.get("Trioflux-Turn-Id")
        self._first_turn_header = self._first_turn_header or turn_header
        if response.status_code == 204 or turn_header not in (None, self._first_turn_header):
            await self.disconnect()
            # A 204 or another turn's stream means that this turn's terminal frame was malformed.
            if self._has_connected or (start and cursor is None):
                raise Gone("the turn's terminal frame is missing")
            self.ended = True
            return
        self._has_connected = True
        self.turn_id = unquote(turn_header) if turn_header else self.turn_id
        self._heartbeat_seconds = float(response.headers.get("Trioflux-Heartbeat-Seconds", 15))

    async def _recover(self, error: TriofluxError) -> None:
        """Reconnect after `error`, or complete the turn from history, or raise."""
        while True:
            if not (is_retryable(error) or isinstance(error, Gone)):
                raise error
            if (
                isinstance(error, Gone) or self._retry_count >= MAX_RETRIES
            ) and await self._complete_from_history(error):
                return
            await wait_before_retry(self._retry_count, error)
            self._retry_count += 1
            try:
                return await self._connect()
            except TriofluxError as request_error:
                error = request_error

    async def _complete_from_history(self, error: TriofluxError) -> bool:
        """Queue the remaining frames and return True if the turn has ended.

        Raises `error` if the turn does not exist.
        """
        if not self._session.id:
            raise error
        try:
            remaining = await fetch_remaining_frames(
                self._api, self._session.path, self.turn_id, self._cursor
            )
        except TriofluxError as request_error:
            if is_retryable(request_error) and self._retry_count < MAX_RETRIES:
                return False
            raise
        if remaining == "missing":
            raise error
        if remaining != "running":
            self._history_frames += remaining
        return remaining != "running"


def _parse_frame(event: sse.Event) -> Frame:
    try:
        return _decode_frame(event.data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Frame(MALFORMED, event.id or None, event.text)
