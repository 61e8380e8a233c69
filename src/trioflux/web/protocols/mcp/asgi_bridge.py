"""Converts an ASGI app's response to one request into the response of a Quart view."""

import logging
from contextvars import ContextVar
from typing import Any, cast

import trio
from quart import Response, current_app
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioResponse

from trioflux.core.encoding import escape_separators
from trioflux.web.http.request_context import ASGIApp, get_request_context
from trioflux.web.http.requests import get_current_request
from trioflux.web.http.responses import HEARTBEAT, MAX_WRITE_BYTES, UNBUFFERED_HEADERS, IteratorBody

# An error within this time of a turn's start still gets the HTTP status that MCP specifies for it.
_FIRST_BYTE_SECONDS = 0.5
_EVENT_STREAM = "text/event-stream"

logger = logging.getLogger("trioflux")
_current_bridge: ContextVar["AsgiResponseBridge"] = ContextVar("mcp_bridge")
get_current_bridge = _current_bridge.get


class AsgiResponseBridge(IteratorBody):
    """Runs an ASGI app on the request `body`, in a task that is cancelled when the request ends.

    Each write waits for the client. After `stall_seconds` without progress the response is aborted.
    """

    def __init__(self, body: bytes) -> None:
        self.context, self.request = get_request_context(), get_current_request()
        self.headers: dict[str, str] = {}
        self._body: bytes | None = body
        self._status = 0
        self._response: Response | None = None
        self._response_chosen = trio.Event()
        self._write_lock = trio.Lock()
        self._send_channel, self._receive_channel = trio.open_memory_channel[bytes](0)
        self._scope = trio.CancelScope()
        self._stall_seconds = self.context.runtime.limits.stall_seconds
        self._heartbeat_seconds = self.context.runtime.limits.heartbeat_seconds
        self._first_byte_scope = trio.CancelScope()
        self._is_heartbeat_due = False
        self._wraps_json = False

    async def start_app(self, app: ASGIApp) -> Response:
        """Start `app`, and return its response. Raises `RuntimeError` if it sends none."""
        self.context.exit_stack.append(_CancelOnExit(self._scope))
        cast(QuartTrio, current_app).nursery.start_soon(self._run_app, app, name="mcp request")
        with self._first_byte_scope:
            await self._response_chosen.wait()
        if not self._response_chosen.is_set():  # the SDK sends nothing for 15 s
            self.headers |= {"Content-Type": _EVENT_STREAM, **UNBUFFERED_HEADERS}
            self._status, self._is_heartbeat_due = 200, True
            self._start_response()
        if self._response is None:
            raise RuntimeError("the MCP SDK sent no response")
        return self._response

    def set_response(self, response: Response) -> None:
        """Use `response`, unless another has been chosen."""
        if not self._response_chosen.is_set():
            self._response = response
            self._response_chosen.set()

    async def open_stream(self) -> None:
        """Send the response's first byte now, or shortly if the SDK has not chosen its format."""
        if self._is_stream:
            await self._write(b":\n\n")
        else:
            delay_seconds = min(_FIRST_BYTE_SECONDS, self._heartbeat_seconds)
            self._first_byte_scope.deadline = trio.current_time() + delay_seconds

    async def send_message(self, message: bytes, is_last: bool = False) -> None:
        """Send the encoded JSON-RPC `message` as an event, if the response is a stream."""
        if self._is_stream:
            await self._write(b"event: message\ndata: %b\n\n" % escape_separators(message), is_last)

    @property
    def _is_stream(self) -> bool:
        return self.headers.get("Content-Type", "").startswith(_EVENT_STREAM)

    async def __anext__(self) -> bytes:
        while not self._is_heartbeat_due:
            with trio.move_on_after(self._heartbeat_seconds):
                return await anext(self._receive_channel)
            # A comment must not be sent between the segments of one event.
            self._is_heartbeat_due = self._is_stream and not self._write_lock.locked()
        self._is_heartbeat_due = False
        return HEARTBEAT

    async def _run_app(self, app: ASGIApp) -> None:
        _current_bridge.set(self)
        with self._scope, self._send_channel:
            try:
                await app(self.request.scope, self._receive, self._send)
            except Exception:  # it would propagate to the app's nursery and stop the server
                logger.exception("an MCP request failed")
                if self._response:
                    self.context.abort_response()
        self._response_chosen.set()

    async def _receive(self) -> dict[str, Any]:
        body, self._body = self._body, None
        if body is None:
            await trio.sleep_forever()  # a disconnect cancels this task
        return {"type": "http.request", "body": body}

    async def _send(self, message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            headers = {name.decode().title(): value.decode() for name, value in message["headers"]}
            if self._response_chosen.is_set():
                self._wraps_json = not headers.get("Content-Type", "").startswith(_EVENT_STREAM)
            else:
                self._status = message["status"]
                self.headers |= headers
        elif self._wraps_json:
            await self.send_message(message["body"], is_last=True)
        else:
            await self._write(message.get("body", b""), is_last=not message.get("more_body"))

    def _start_response(self) -> None:
        response = TrioResponse(self, self._status, self.headers)
        response.timeout = None
        self.set_response(response)

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        if not self._response_chosen.is_set():
            self._start_response()
        segments = [
            data[offset : offset + MAX_WRITE_BYTES]
            for offset in range(0, len(data), MAX_WRITE_BYTES)
        ]
        async with self._write_lock:
            # The final empty segment is received only after the last data has been written.
            for segment in [*segments, b""] if is_last else segments:
                try:
                    self._send_channel.send_nowait(segment)
                except trio.WouldBlock:
                    with trio.move_on_after(self._stall_seconds) as stall_scope:
                        await self._send_channel.send(segment)
                    if stall_scope.cancelled_caught:
                        self.context.abort_response()
                        await trio.sleep_forever()


class _CancelOnExit:
    def __init__(self, scope: trio.CancelScope) -> None:
        self._scope = scope

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        self._scope.cancel()
