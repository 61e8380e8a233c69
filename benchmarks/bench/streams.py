"""The client side of one turn, with the same interface for every transport."""

import asyncio
from abc import ABC, abstractmethod
from time import monotonic
from typing import cast

import msgspec

from bench.connections import Address, Connection
from bench.model import UNLIMITED_TOKENS, ModelCall
from bench.responses import Response, Times
from bench.routes import Route


class Stream(ABC):
    terminal_marker = b"done"
    repeats_answer = False

    def __init__(self, model_call: ModelCall, prompt_prefix: str) -> None:
        self.model_call = model_call
        self.prompt = f"{prompt_prefix} Please answer question {model_call.index}".lstrip()
        self.response = Response()
        self.started_at = 0.0
        self.stopped_at: float | None = None

    @abstractmethod
    async def start(self, paused: bool = False) -> None:
        """Send the prompt. With `paused`, nothing is read until `resume_reading` is called."""

    async def prepare_stop(self, stop_address: Address | None = None) -> None:  # noqa: B027
        """Open the connection for the stop request, if any, so that connecting is not measured."""

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def resume_reading(self) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass

    def verify_tokens(self) -> tuple[Times, Times]:
        """Return token send and arrival times. Raises BenchmarkError if any token is missing."""
        count = self.model_call.script.tokens
        if count == UNLIMITED_TOKENS:
            return self.response.verify_tokens()
        times = self.response.verify_tokens(count, self.repeats_answer)
        if self.response.get_arrival_time(self.terminal_marker) is None:
            raise self.response.build_error(
                f"the terminal marker {self.terminal_marker!r} is missing"
            )
        return times


class HttpStream(Stream):
    """A stream on a dedicated connection, like that of a browser user."""

    def __init__(
        self, model_call: ModelCall, prompt_prefix: str, address: Address, route: Route
    ) -> None:
        super().__init__(model_call, prompt_prefix)
        self.id = f"chat-{model_call.index}"
        self.terminal_marker, self.repeats_answer = route.terminal_marker, route.repeats_answer
        self.session_exists = not route.creates_session
        self._address, self._route = address, route
        self._connections: list[Connection] = []

    async def start(self, paused: bool = False) -> None:
        self.started_at = monotonic()
        route = self._route
        self._stream_connection = connection = await self._connect(self._address)
        if not self.session_exists:
            self.id = (await connection.request_json("POST", "/sessions"))["id"]
        body = route.build_body(self.id, self.prompt)
        connection.send("POST", route.path.format(id=self.id), body, route.headers, self.response)
        if paused:
            connection.transport.pause_reading()

    async def attach(self, cursor: str, response: Response) -> None:
        """Read the turn after `cursor`, on a new connection."""
        path = self._route.path.format(id=self.id)
        connection = await self._connect(self._address)
        connection.send("GET", path, headers={"last-event-id": cursor}, response=response)

    async def prepare_stop(self, stop_address: Address | None = None) -> None:
        if self._route.stop_path:
            # Only a response, even a 404, proves that the server has accepted the connection.
            self._stop_connection = await self._connect(stop_address or self._address)
            await self._stop_connection.send("GET", "/healthz").ended.wait()

    def stop(self) -> None:
        self.stopped_at = monotonic()
        if self._route.stop_path:
            self._stop_connection.send("POST", self._route.stop_path.format(id=self.id))
        else:
            self.close()

    def resume_reading(self) -> None:
        if not self._stream_connection.transport.is_closing():
            self._stream_connection.transport.resume_reading()

    def close(self) -> None:
        while self._connections:
            self._connections.pop().transport.close()

    async def _connect(self, address: Address) -> Connection:
        self._connections.append(connection := await address.connect())
        return connection


class HostConnection(asyncio.Protocol):
    """The control connection to a peer without HTTP. `peers/host.py` is the server side."""

    def __init__(self) -> None:
        self.streams: dict[int, HostedStream] = {}
        self._buffer: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send_command(self, *command: object) -> None:
        self.transport.write(msgspec.json.encode(command) + b"\n")

    def data_received(self, data: bytes) -> None:
        self._buffer.append(data)
        if b"\n" not in data:
            return
        *lines, remainder = b"".join(self._buffer).split(b"\n")
        self._buffer = [remainder]
        for index, *result in map(msgspec.json.decode, lines):
            stream = self.streams[index]
            stream.response.started.set()
            if result:
                texts, stream.response.times, stream.stopped_at = result
                stream.response.chunks = [text.encode() for text in texts]
                stream.response.end()


class HostedStream(Stream):
    def __init__(
        self, model_call: ModelCall, prompt_prefix: str, host_connection: HostConnection
    ) -> None:
        super().__init__(model_call, prompt_prefix)
        self._host_connection = host_connection
        host_connection.streams[model_call.index] = self

    async def start(self, paused: bool = False) -> None:
        self.started_at = monotonic()
        self._host_connection.send_command("start", self.model_call.index, self.prompt, paused)

    def stop(self) -> None:
        self.stopped_at = monotonic()  # replaced by the peer's timestamp when the turn ends
        self._host_connection.send_command("stop", self.model_call.index)

    def resume_reading(self) -> None:
        self._host_connection.send_command("resume_reading", self.model_call.index)
