"""Optimizations that remove tasks, checkpoints and layers between a socket and a view.

Under load, each checkpoint waits behind every other runnable task, so the number of checkpoints
determines the latency of a stop or a new turn.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from h11._writers import ChunkedWriter
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from hypercorn.trio.task_group import TaskGroup, _handle
from quart_trio.asgi import TrioASGIHTTPConnection

Message = dict[str, Any]
Write = Callable[[bytes], Awaitable[None]]

_MAX_QUEUED_MESSAGES = 16


class ReceiveQueue:
    """An ASGI `receive` callable. A body that the app does not consume blocks the sender."""

    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self.on_disconnect: Callable[[], None] | None = None
        self._receivers = trio.lowlevel.ParkingLot()
        self._senders = trio.lowlevel.ParkingLot()

    @property
    def has_complete_request(self) -> bool:
        """Whether the last part of the request body is in the queue."""
        return bool(self.messages) and self.messages[-1].get("more_body") is False

    async def __call__(self) -> Message:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self.messages:
            await self._receivers.park()
        self._senders.unpark_all()
        return self.messages.popleft()

    async def put(self, message: Message) -> None:
        """Queue `message`. Once `on_disconnect` is set, only a disconnect can arrive: call it."""
        if self.on_disconnect:
            self.on_disconnect()
        else:
            self.messages.append(message)
            self._receivers.unpark()
            self._senders.unpark_all()  # a disconnect releases a blocked put
            if message.get("more_body") and len(self.messages) >= _MAX_QUEUED_MESSAGES:
                await self._senders.park()


class _ChunkedSender:
    """An ASGI `send` callable for HTTP/1 that bypasses h11 for the chunks of a response body."""

    def __init__(self, stream: HTTPStream, h11_connection: Any, write: Write) -> None:
        self._stream = stream
        self._h11_connection = h11_connection
        self._write = write

    def __call__(self, message: Any) -> Awaitable[None]:
        if (
            type(self._h11_connection._writer) is ChunkedWriter
            and self._stream.state is ASGIHTTPState.RESPONSE
            and message
            and message.get("more_body")
            and (body := message.get("body"))
        ):
            return self._write(b"%x\r\n%b\r\n" % (len(body), body))
        return self._stream.app_send(message)


class FastTaskGroup(TaskGroup):
    """Runs HTTP requests with a `ReceiveQueue`, and sends HTTP/1 chunks directly to `write`."""

    def __init__(self, write: Write) -> None:
        super().__init__()
        self._write = write

    async def spawn_app(
        self, app: Any, config: Any, scope: Any, send: Any
    ) -> Callable[[Any], Awaitable[None]]:
        if scope["type"] != "http":
            return await super().spawn_app(app, config, scope, send)
        queue, stream = ReceiveQueue(), send.__self__
        if isinstance(protocol := stream.send.__self__, H11Protocol):
            send = _ChunkedSender(stream, protocol.connection, self._write)
        self.spawn(
            _handle, app, config, scope, queue, send, trio.to_thread.run_sync, trio.from_thread.run
        )
        return queue.put


class FastHttpConnection(TrioASGIHTTPConnection):
    """Handles a request that has arrived completely without Quart's nursery and receiving task."""

    async def __call__(self, receive: Any, send: Any) -> None:
        if not (isinstance(receive, ReceiveQueue) and receive.has_complete_request):
            return await super().__call__(receive, send)
        request = self._create_request_from_scope(send)
        request.body.set_result(b"".join([message["body"] for message in receive.messages]))
        receive.messages.clear()
        # `self` is passed as the nursery, of which Quart uses only `cancel_scope`.
        with trio.CancelScope() as self.cancel_scope:
            receive.on_disconnect = self.cancel_scope.cancel
            await self.handle_request(self, request, send)  # type: ignore[arg-type]
