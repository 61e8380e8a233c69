"""An httpx transport for long HTTP/1.1 streams, which parses in C and never queues a request.

httpx's pool slows down with the number of streams, leaks slots when a queued request is cancelled,
and leaks the socket when a TLS handshake is cancelled.
"""

import ssl
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import Self

import httptools
import httpx
import trio

from trioflux.models.http.sockets import Connection
from trioflux.tasks.exceptions import flatten_exception_group
from trioflux.tasks.timers import TimerQueue

CONNECT_TIMEOUT_SECONDS = 10.0
_KEEP_ALIVE_SECONDS = 30.0
_MAX_HEAD_BYTES = 256 * 1024

_Origin = tuple[bytes, bytes, int]


class Transport(httpx.AsyncBaseTransport):
    """Pools connections for reuse, and closes those that stay idle by using `timers`."""

    def __init__(
        self, get_ssl_context: Callable[[], Awaitable[ssl.SSLContext]], timers: TimerQueue
    ) -> None:
        self._get_ssl_context = get_ssl_context
        self._timers = timers
        self._has_expiry_timer = False
        # Each connection with its expiry time, oldest first.
        self._idle_connections: defaultdict[_Origin, deque[tuple[Connection, float]]] = defaultdict(
            deque
        )
        self._is_closed = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await trio.lowlevel.checkpoint_if_cancelled()
        url = request.url
        origin = url.raw_scheme, url.raw_host, url.port or (443 if url.scheme == "https" else 80)
        lines = [b"%b %b HTTP/1.1" % (request.method.encode(), url.raw_path)]
        lines += map(b": ".join, request.headers.raw)
        data = b"\r\n".join([*lines, b"", await request.aread()])

        if connection := self._acquire_idle_connection(origin):
            exchange = _Exchange(self, origin, connection)
            try:
                return await exchange.send_request(data)
            except httpx.TransportError:
                # With no response bytes, the server closed the idle connection: reconnect.
                if exchange.head_bytes:
                    raise
        return await _Exchange(self, origin, await self._connect(origin)).send_request(data)

    async def aclose(self) -> None:
        self._is_closed = True
        self._close_expired_connections()

    def release_connection(self, origin: _Origin, connection: Connection) -> None:
        """Add `connection` to the pool of `origin`, or close it if the transport is closed."""
        if self._is_closed:
            connection.close()
            return
        expires_at = trio.current_time() + _KEEP_ALIVE_SECONDS
        self._idle_connections[origin].append((connection, expires_at))
        if not self._has_expiry_timer:
            self._has_expiry_timer = True
            self._timers.call_at(expires_at, self._close_expired_connections)

    def _close_expired_connections(self) -> float | None:
        """Return the next expiry time, or None if no idle connection remains."""
        now = trio.current_time()
        for idle in self._idle_connections.values():
            while idle and (self._is_closed or idle[0][1] <= now):
                idle.popleft()[0].close()
        next_expiry = min(
            (idle[0][1] for idle in self._idle_connections.values() if idle), default=None
        )
        self._has_expiry_timer = next_expiry is not None
        return next_expiry

    def _acquire_idle_connection(self, origin: _Origin) -> Connection | None:
        idle = self._idle_connections[origin]
        while idle:
            connection, _ = idle.pop()
            if connection.is_reusable():
                return connection
            connection.close()
        return None

    async def _connect(self, origin: _Origin) -> Connection:
        scheme, host, port = origin
        ssl_context = await self._get_ssl_context() if scheme == b"https" else None
        try:
            with trio.move_on_after(CONNECT_TIMEOUT_SECONDS):
                return await Connection.open(host.decode(), port, ssl_context)
        except OSError as error:
            # Trio groups the errors of all the addresses that it tried.
            cause = flatten_exception_group(error.__cause__ or error)[0]
            raise httpx.ConnectError(str(cause)) from error
        raise httpx.ConnectTimeout(f"no connection within {CONNECT_TIMEOUT_SECONDS:g} seconds")


class _Exchange(httpx.AsyncByteStream):
    """One request and its response. The `on_` methods are called by httptools."""

    def __init__(self, pool: Transport, origin: _Origin, connection: Connection) -> None:
        self.head_bytes = 0
        self._pool, self._origin, self._connection = pool, origin, connection
        self._status = 0
        self._headers: list[tuple[bytes, bytes]] = []
        self._body: list[bytes] = []
        self._ends_at_close = False
        self._is_reusable = False
        self._is_complete = False
        self._is_released = False
        self._error: httpx.TransportError | None = None
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        # RFC 9112, section 5.2: a client must accept folded header lines.
        self._parser.set_dangerous_leniencies(lenient_headers=True)

    async def send_request(self, request: bytes) -> httpx.Response:
        try:
            is_sent = await self._send(request)
            while not self._status:
                if self._error:
                    raise self._error
                if self.head_bytes > _MAX_HEAD_BYTES:
                    raise httpx.RemoteProtocolError("the response's headers are too large")
                self.head_bytes += await self._receive()
        except BaseException:
            self._release()
            raise
        self._is_reusable &= is_sent
        headers, self._headers = self._headers, []
        return httpx.Response(self._status, headers=headers, stream=self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """Return all the body bytes of one socket read, which may span several HTTP chunks."""
        body = self._body
        while not body:
            if self._is_complete:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            await self._receive()
        data = b"".join(body)
        body.clear()
        return data

    async def aclose(self) -> None:
        self._release()

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ValueError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # otherwise it is a trailer
            self._headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self._headers.clear()
            return
        self._status = status
        self._is_reusable = self._parser.should_keep_alive()
        self._ends_at_close = not self._is_reusable and not any(
            name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self._headers
        )

    def on_message_complete(self) -> None:
        self._is_complete = bool(self._status)

    async def _send(self, request: bytes) -> bool:
        try:
            await self._connection.send(request)
        except OSError:
            return False  # a server that rejects a large body may already have sent a response
        return True

    async def _receive(self) -> int:
        """Read once and return the byte count. Errors are raised after the buffered body."""
        data = b""
        try:
            if data := await self._connection.receive():
                self._parser.feed_data(data)
            elif self._ends_at_close:
                self._is_complete = True
            else:
                self._error = httpx.RemoteProtocolError("the server closed the connection")
        except OSError as error:
            self._error = httpx.ReadError(str(error))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._error = httpx.RemoteProtocolError("the response is not valid HTTP")
        return len(data)

    def _release(self) -> None:
        if self._is_released:
            return
        self._is_released = True
        if self._is_complete and self._is_reusable and not self._error:
            self._pool.release_connection(self._origin, self._connection)
        else:
            self._connection.close()
        self._error = None if self._is_complete else httpx.ReadError("the response is closed")
        del self._parser  # break the reference cycle
