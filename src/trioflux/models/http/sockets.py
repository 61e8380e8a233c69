"""A TCP or TLS connection that avoids needless checkpoints, and closes synchronously."""

import socket
import ssl
from ipaddress import ip_address
from typing import Self

import trio
from trio.lowlevel import checkpoint, wait_readable, wait_writable

_READ_BYTES = 65536
# Buffered data is read with no checkpoint up to this size, so that a fast model can neither starve
# other tasks nor delay a stop.
_BYTES_PER_CHECKPOINT = 32768
_READ_OVERHEAD_BYTES = 1024


class Connection:
    """Used by one task at a time. Every failure is an `OSError`."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._bytes_since_checkpoint = 0

    @classmethod
    async def open(cls, host: str, port: int, ssl_context: ssl.SSLContext | None) -> Self:
        """Return a connection to `host` and `port`, with TLS if `ssl_context` is given."""
        sock = await _connect_tcp(host, port)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if ssl_context:
                sock = ssl_context.wrap_socket(
                    sock, server_hostname=host, do_handshake_on_connect=False
                )
                await _perform_tls_handshake(sock)
        except BaseException:
            sock.close()
            raise
        return cls(sock)

    def close(self) -> None:
        self._sock.close()

    def is_reusable(self) -> bool:
        """Return whether this idle connection is still open and has no unread data."""
        try:
            self._sock.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        return False

    async def send(self, data: bytes) -> None:
        """Send all of `data`."""
        remaining = memoryview(data)
        while remaining:
            try:
                remaining = remaining[self._sock.send(remaining) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                await wait_writable(self._sock)
            except ssl.SSLWantReadError:
                await wait_readable(self._sock)

    async def receive(self) -> bytes:
        """Return the available bytes, or wait for some. An empty result means end of stream."""
        sock = self._sock
        if self._bytes_since_checkpoint > _BYTES_PER_CHECKPOINT:
            self._bytes_since_checkpoint = 0
            await checkpoint()
        while True:
            try:
                data = sock.recv(_READ_BYTES)
            except (BlockingIOError, ssl.SSLWantReadError):
                wait = wait_readable
            except ssl.SSLWantWriteError:
                wait = wait_writable
            else:
                if data and isinstance(sock, ssl.SSLSocket):
                    data = _read_available_records(sock, data)
                self._bytes_since_checkpoint += len(data) + _READ_OVERHEAD_BYTES
                return data
            self._bytes_since_checkpoint = 0
            await wait(sock)


async def _connect_tcp(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET if ip_address(host).version == 4 else socket.AF_INET6
    except ValueError:
        stream = await trio.open_tcp_stream(host, port)
        return socket.socket(fileno=stream.socket.detach())
    # A numeric address needs no resolver thread, and no race between addresses.
    with trio.socket.socket(family) as sock:
        await sock.connect((host, port))
        return socket.socket(family, socket.SOCK_STREAM, 0, sock.detach())


async def _perform_tls_handshake(sock: ssl.SSLSocket) -> None:
    while True:
        try:
            return sock.do_handshake()
        except ssl.SSLWantReadError:
            await wait_readable(sock)
        except ssl.SSLWantWriteError:
            await wait_writable(sock)


def _read_available_records(sock: ssl.SSLSocket, first_record: bytes) -> bytes:
    """Append the available TLS records: `recv` returns only one, and each holds one token."""
    data = bytearray(first_record)
    try:
        while len(data) < _READ_BYTES and (record := sock.recv(_READ_BYTES)):
            data += record
    except OSError:
        pass  # no more data is available, or the next read raises the same error
    return bytes(data)
