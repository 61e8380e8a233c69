"""HTTP clients with minimal work per read, so that one core can run thousands of them."""

import asyncio
import ssl
from typing import Any, cast

import attrs
import h2.connection
import h2.events
import h2.settings
import httptools
import msgspec

from bench.model import HOST
from bench.responses import Response, wait_for_events

_HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}


class Connection(asyncio.Protocol):
    """Sends one request at a time. `send` returns a `Response` that fills as data arrives."""

    def __init__(self, authority: str) -> None:
        self._authority = authority
        self._response = Response()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._response.end()

    def send(
        self,
        method: str,
        path: str,
        body: Any = None,
        headers: dict[str, str] | None = None,
        response: Response | None = None,
    ) -> Response:
        self._response = response or Response()
        content = b"" if body is None else msgspec.json.encode(body)
        fields = {**_HEADERS, "content-length": str(len(content)), **(headers or {})}
        if self.transport.is_closing():
            self._response.end()
        else:
            self._write(method, path, fields, content)
        return self._response

    async def request_json(self, method: str, path: str, body: Any = None) -> Any:
        """Send a request and return its JSON. Raises BenchmarkError unless the status is 200 or
        201.
        """
        response = self.send(method, path, body)
        if not await wait_for_events(60, response.ended) or response.status not in (200, 201):
            raise response.build_error(f"{method} {path} failed")
        return msgspec.json.decode(response.body)

    def _write(self, method: str, path: str, headers: dict[str, str], content: bytes) -> None:
        raise NotImplementedError


class Http1Connection(Connection):
    def _write(self, method: str, path: str, headers: dict[str, str], content: bytes) -> None:
        self.on_body, self.on_message_complete = self._response.append_chunk, self._response.end
        self._parser = httptools.HttpResponseParser(self)
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"{method} {path} HTTP/1.1\r\nhost: {self._authority}\r\n{header_lines}\r\n"
        self.transport.write(head.encode() + content)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self._response.status = self._parser.get_status_code()


class Http2Connection(Connection):
    """HTTP/2 over TLS, with a browser's 6 MiB window. A request body must fit in one frame."""

    _WINDOW_BYTES = 6 * 1024 * 1024

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._h2 = h2.connection.H2Connection()
        self._h2.initiate_connection()
        self._h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: self._WINDOW_BYTES})
        self._h2.increment_flow_control_window(self._WINDOW_BYTES)
        self._flush()

    def _write(self, method: str, path: str, headers: dict[str, str], content: bytes) -> None:
        stream = self._h2.get_next_available_stream_id()
        pseudo_headers = {
            ":method": method,
            ":scheme": "https",
            ":authority": self._authority,
            ":path": path,
        }
        self._h2.send_headers(stream, list((pseudo_headers | headers).items()))
        self._h2.send_data(stream, content, end_stream=True)
        self._flush()

    def data_received(self, data: bytes) -> None:
        for event in self._h2.receive_data(data):
            if isinstance(event, h2.events.DataReceived):
                self._response.append_chunk(event.data)
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.ResponseReceived):
                self._response.status = int(dict(event.headers)[b":status"])
            elif isinstance(event, h2.events.StreamEnded):
                self._response.end()
        self._flush()

    def _flush(self) -> None:
        if (data := self._h2.data_to_send()) and not self.transport.is_closing():
            self.transport.write(data)


@attrs.frozen
class Address:
    port: int
    protocol: type[Connection] = Http1Connection
    tls: ssl.SSLContext | None = None

    async def connect(self) -> Connection:
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: self.protocol(f"{HOST}:{self.port}"), HOST, self.port, ssl=self.tls
        )
        return connection
