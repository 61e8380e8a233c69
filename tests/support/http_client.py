"""HTTP clients for tests, including raw ones that can stall or break the protocol."""

import json
import socket
from contextlib import asynccontextmanager

import h2.connection
import httpx
import trio

from trioflux import Frame

_SSL_CONTEXT = httpx.create_ssl_context()


def open_http_client(server, *, http2=False, **options):
    options = {"verify": _SSL_CONTEXT, "timeout": 30, "trust_env": False, **options}
    return httpx.AsyncClient(base_url=server.url, http1=not http2, http2=http2, **options)


async def create_session_path(client):
    """Create a session, and return its path."""
    response = await client.post("/sessions")
    assert response.status_code == 201, response.text
    return f"/sessions/{response.json()['id']}"


def parse_frames(data):
    """Return the complete frames in `data`, parsed without the code under test."""
    lines = [line for event in data.split(b"\n\n")[:-1] for line in event.split(b"\n")]
    return [Frame(**json.loads(line[6:])) for line in lines if line.startswith(b"data: ")]


def parse_error(response):
    error = response.json()["error"]
    assert error["message"]
    return response.status_code, error["code"]


class StreamingResponse:
    """Reads a response one frame at a time."""

    def __init__(self, response):
        self.response, self.data, self._read_count = response, b"", 0
        self._chunks = response.aiter_raw()

    async def read_until(self, text):
        while text not in self.data:
            self.data += await anext(self._chunks)

    async def read_frame(self):
        while len(frames := parse_frames(self.data)) <= self._read_count:
            self.data += await anext(self._chunks)
        self._read_count += 1
        return frames[self._read_count - 1]

    async def read_remaining_frames(self):
        self.data += b"".join([chunk async for chunk in self._chunks])
        return parse_frames(self.data)[self._read_count :]


@asynccontextmanager
async def open_stream(client, method, path, **request):
    async with client.stream(method, path, **request) as response:
        streaming_response = StreamingResponse(response)
        try:
            yield streaming_response
        finally:
            # httpx's generators warn if they are dropped, but unwind if a read is cancelled.
            with trio.CancelScope(deadline=-float("inf")):
                async for _ in streaming_response._chunks:
                    pass


async def open_socket(server):
    """Connect with a small receive buffer, so that the server stalls soon if nothing is read."""
    sock = trio.socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    await sock.connect(("127.0.0.1", server.port))
    return trio.SocketStream(sock)


async def send_raw_request(server, method, path, body=None, headers=""):
    """Send an HTTP/1.1 request, and return the connection unread."""
    data = b"" if body is None else json.dumps(body).encode()
    head = (
        f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n{headers}"
    )
    stream = await open_socket(server)
    await stream.send_all(f"{head}\r\n".encode() + data)
    return stream


async def read_to_close(stream):
    data = bytearray()
    with trio.fail_after(30):
        try:
            async for chunk in stream:
                data += chunk
        except trio.BrokenResourceError:
            pass
    return bytes(data)


class RawHttp2Client:
    """An HTTP/2 client that opens no flow-control window unless told to."""

    def __init__(self, stream):
        self.stream, self.events = stream, []
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()

    async def request(self, method, path, body=None, *, end=True):
        stream_id = self.h2.get_next_available_stream_id()
        target = [(":method", method), (":path", path), (":scheme", "http")]
        self.h2.send_headers(stream_id, [*target, (":authority", "localhost")])
        self.h2.send_data(
            stream_id, b"" if body is None else json.dumps(body).encode(), end_stream=end
        )
        await self.flush()
        return stream_id

    async def flush(self):
        await self.stream.send_all(self.h2.data_to_send())

    async def wait_for(self, event_type, stream_id):
        with trio.fail_after(30):
            while not any(
                isinstance(event, event_type) and event.stream_id == stream_id
                for event in self.events
            ):
                data = await self.stream.receive_some()
                if not data:
                    raise trio.BrokenResourceError("the server closed the connection")
                self.events += self.h2.receive_data(data)
