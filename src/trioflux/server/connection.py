"""One client connection: reads, writes, timeouts and closing."""

import dataclasses
import logging
import socket
import ssl
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from typing import Any

import attrs
import h11
import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.events import Response
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.utils import parse_socket_addr

from trioflux.server.fast_paths import FastTaskGroup
from trioflux.server.protocols import Http2Protocol, ProtocolSelector

_READ_BYTES = _WRITE_BYTES = 64 * 1024
_WRITES_PER_CHECKPOINT = 32
# An HTTP/2 connection counts as stalled once a write has been blocked for this long.
_STALLED_WRITE_SECONDS = 0.25
_SOCKET_ERRORS = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)

logger = logging.getLogger("trioflux")
current_connection: ContextVar["Connection | None"] = ContextVar("connection", default=None)


@attrs.define
class ServerState:
    """The state that all connections of one server share."""

    app: Any
    config: Config
    context: WorkerContext
    lifespan_state: dict[str, Any] = attrs.Factory(dict)
    connections: set["Connection"] = attrs.Factory(set)
    write_timeout_seconds: float = inf
    use_fast_paths: bool = False


def _is_receiving_body(protocol: Any) -> bool:
    """Return whether an HTTP/1 request is incomplete, so that its response ends the connection."""
    return getattr(protocol.connection, "their_state", None) in (h11.SEND_BODY, h11.ERROR)


class _Http1Protocol(H11Protocol):
    """Announces the close in `Connection._close_after_response`, so that no client reuses it."""

    def stream_send(self, event: Any) -> Awaitable[None]:  # type: ignore[override]
        if isinstance(event, Response) and event.status_code >= 200 and _is_receiving_body(self):
            headers = [header for header in event.headers if header[0].lower() != b"connection"]
            event = dataclasses.replace(event, headers=[*headers, (b"connection", b"close")])
        return super().stream_send(event)


class Connection(trio.abc.AsyncResource):
    """Replaces Hypercorn's `TCPServer`.

    An error affects only this connection (A), a write can be aborted (C), and an idle connection
    is closed (E). Becoming idle and closing execute no checkpoint, so Quart-Trio's cancellation
    at the end of a response cannot skip them.

    Args:
        server: The state of the server that accepted the connection.
        ssl_context: The TLS configuration, or None for plain TCP.
        sock: The accepted socket, which this object closes.
    """

    _selector: ProtocolSelector

    def __init__(
        self, server: ServerState, ssl_context: ssl.SSLContext | None, sock: socket.socket
    ) -> None:
        self._server = server
        self._socket = trio.socket.from_stdlib_socket(sock)
        self._stream: trio.abc.Stream = trio.SocketStream(self._socket)
        if ssl_context:
            self._stream = trio.SSLStream(
                self._stream, ssl_context, server_side=True, https_compatible=True
            )
        # Without TLS, direct system calls avoid a checkpoint per read and write.
        self._plain_socket = None if ssl_context else sock
        self._send_lock = trio.Lock()
        self._read_scope = trio.CancelScope()  # its deadline is the idle timeout
        self._is_discarding = self._has_read = False
        self._write_count = 0
        self._write_started_at = inf

    async def run(self) -> None:
        """Serve requests until the connection closes. Errors are logged, not raised."""
        current_connection.set(self)
        self._server.connections.add(self)
        try:
            with suppress(*_SOCKET_ERRORS, trio.TooSlowError):
                await self._serve_requests()
        except Exception:
            logger.exception("a connection failed")
        finally:
            self._server.connections.discard(self)
            self.abort()

    async def aclose(self) -> None:
        """Close the socket."""
        self.abort()

    def abort(self) -> None:
        """Close the socket immediately, and cancel the read loop."""
        self._socket.close()
        self._read_scope.cancel()

    def abort_response(self) -> None:
        """Close the socket of a cancelled response, unless other HTTP/2 streams can use it."""
        blocked_seconds = trio.current_time() - self._write_started_at
        if not self._is_http2 or blocked_seconds > _STALLED_WRITE_SECONDS:
            self.abort()

    def close_if_idle(self) -> None:
        """Close the connection if it has no request in progress."""
        if self._read_scope.deadline < inf:
            self.abort()

    async def write(self, data: bytes) -> None:
        """Send `data`. A socket error or a write timeout aborts the connection without raising."""
        if self._plain_socket and self._write_started_at == inf:
            try:
                data = data[self._plain_socket.send(data) :] if data else data
            except BlockingIOError:
                pass
            except OSError:
                self.abort()
        self._write_count += 1
        if data:
            await self._write_when_ready(data)
        elif not self._write_count % _WRITES_PER_CHECKPOINT:
            await trio.lowlevel.cancel_shielded_checkpoint()

    @property
    def _is_http2(self) -> bool:
        return isinstance(self._selector.protocol, Http2Protocol)

    async def _serve_requests(self) -> None:
        server, sock, is_http2 = self._server, self._socket, False
        if isinstance(self._stream, trio.SSLStream):
            with trio.fail_after(server.config.ssl_handshake_timeout):
                await self._stream.do_handshake()
            is_http2 = self._stream.selected_alpn_protocol() == "h2"
        client_address = parse_socket_addr(sock.family, sock.getpeername())
        server_address = parse_socket_addr(sock.family, sock.getsockname())
        async with FastTaskGroup(self.write) if server.use_fast_paths else TaskGroup() as tasks:
            self._selector = ProtocolSelector(
                Http2Protocol if is_http2 else _Http1Protocol,
                server.app,
                server.config,
                server.context,
                tasks,
                server.lifespan_state.copy(),
                self._plain_socket is None,
                client_address,
                server_address,
                self._handle_protocol_event,
            )
            await self._selector.protocol.initiate()
            self._set_idle(True)
            await self._run_read_loop()

    async def _handle_protocol_event(self, event: Event) -> None:
        if isinstance(event, RawData):
            await self.write(event.data)
        elif isinstance(event, Updated):
            self._set_idle(event.idle)
        else:
            self._close_after_response()

    def _set_idle(self, is_idle: bool) -> None:
        """Start the idle timeout if `is_idle`, and otherwise cancel it."""
        server = self._server
        if not is_idle:
            self._read_scope.deadline = inf
        elif server.context.terminated.is_set():
            self._read_scope.deadline = trio.current_time()
        else:
            self._read_scope.deadline = trio.current_time() + server.config.keep_alive_timeout

    def _close_after_response(self) -> None:
        if _is_receiving_body(self._selector.protocol):
            # Closing with unread bytes sends a TCP reset, which can destroy the response. So
            # half-close, and discard input until the client closes or the idle timeout expires.
            self._is_discarding = True
            self._set_idle(True)
            if self._plain_socket:
                with suppress(OSError):
                    self._plain_socket.shutdown(socket.SHUT_WR)
        else:
            self.abort()

    async def _write_when_ready(self, data: bytes) -> None:
        timeout_seconds = self._server.write_timeout_seconds
        unsent = memoryview(data)
        self._write_started_at = min(self._write_started_at, trio.current_time())
        try:
            # A partial write corrupts the connection, which on HTTP/2 other streams share.
            with trio.CancelScope(shield=self._is_http2) as scope, suppress(*_SOCKET_ERRORS):
                scope.deadline = trio.current_time() + timeout_seconds
                try:
                    self._send_lock.acquire_nowait()
                except trio.WouldBlock:
                    await self._send_lock.acquire()
                try:
                    while unsent:
                        self._write_started_at = trio.current_time()
                        scope.deadline = self._write_started_at + timeout_seconds
                        await self._stream.send_all(unsent[:_WRITE_BYTES])
                        unsent = unsent[_WRITE_BYTES:]
                finally:
                    self._send_lock.release()
        finally:
            if unsent:
                self.abort()
            if not self._send_lock.locked():
                self._write_started_at = inf
        if unsent:  # let the read loop report the disconnect to the app
            await trio.lowlevel.checkpoint()

    async def _run_read_loop(self) -> None:
        try:
            with self._read_scope, suppress(*_SOCKET_ERRORS):
                while data := await self._receive_some():
                    if not self._is_discarding:
                        await self._selector.handle(RawData(bytes(data)))
                    del data
                    protocol = self._selector.protocol
                    if isinstance(protocol, Http2Protocol) and self._read_scope.deadline == inf:
                        self._set_idle(not protocol.streams)
        finally:
            self.abort()
        await self._selector.handle(Closed())

    async def _receive_some(self) -> bytes | bytearray:
        if not self._plain_socket:
            return await self._stream.receive_some(_READ_BYTES)
        while self._plain_socket.fileno() >= 0:
            if self._has_read:  # a new connection's request has usually arrived already
                await trio.lowlevel.wait_readable(self._plain_socket)
            self._has_read = True
            with suppress(BlockingIOError):
                return self._plain_socket.recv(_READ_BYTES)
        return b""
