"""Hypercorn's HTTP/2 protocol with its faults repaired, and the choice of protocol class."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import h2.errors
import h2.events
import h2.exceptions
from hypercorn.events import Event, RawData
from hypercorn.protocol.h2 import BUFFER_LOW_WATER, H2Protocol, StreamBuffer
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError, H11Protocol
from hypercorn.trio.worker_context import EventWrapper


class BoundedStreamBuffer(StreamBuffer):
    """Blocks the app until the buffer drains, even if the flow-control window is closed (B)."""

    async def pop(self, max_length: int) -> bytes:
        data = bytes(self.buffer[:max_length])
        del self.buffer[:max_length]
        if len(self.buffer) < BUFFER_LOW_WATER:
            await self._paused.set()
        if not self.buffer:
            await self._is_empty.set()
        return data


class _StreamBuffers(dict[int, StreamBuffer]):
    """Stores a `BoundedStreamBuffer` instead of each empty buffer that Hypercorn creates."""

    def __setitem__(self, stream_id: int, buffer: StreamBuffer) -> None:
        super().__setitem__(stream_id, BoundedStreamBuffer(EventWrapper))


class Http2Protocol(H2Protocol):
    """Drops late request data (A), bounds its buffers (B) and resets cancelled responses (C)."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.stream_buffers = _StreamBuffers()

    async def _handle_events(self, events: Iterable[h2.events.Event]) -> None:
        # The filter must be lazy, because handling one event can open or close a stream.
        await super()._handle_events(filter(self._accept_event, events))  # type: ignore[arg-type]

    def _accept_event(self, event: h2.events.Event) -> bool:
        """Return False for data on a stream whose response has ended, and acknowledge that data."""
        if isinstance(event, h2.events.DataReceived) and event.stream_id not in self.streams:
            self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            return False
        return True

    async def _close_stream(self, stream_id: int) -> None:
        buffer = self.stream_buffers.get(stream_id)
        if buffer and not buffer.complete:
            with suppress(h2.exceptions.ProtocolError):
                self.connection.reset_stream(stream_id, h2.errors.ErrorCodes.CANCEL)
            await buffer.close()
            self.priority.unblock(stream_id)
        await super()._close_stream(stream_id)
        if buffer and not self.closed:
            await self._flush()


class ProtocolSelector:
    """Replaces Hypercorn's `ProtocolWrapper`, whose protocol classes are hard-coded.

    Args:
        initial_class: The protocol that the connection starts with.
        args: The constructor arguments, which are the same for HTTP/1 and HTTP/2.
    """

    def __init__(self, initial_class: type[H11Protocol | H2Protocol], *args: Any) -> None:
        self.protocol = initial_class(*args)
        self._args = args

    async def handle(self, event: Event) -> None:
        """Pass `event` to the protocol, and switch to HTTP/2 if the client requests it."""
        try:
            await self.protocol.handle(event)
        except H2ProtocolAssumedError as switch:
            await self._switch_to_http2(switch.data)
        except H2CProtocolRequiredError as switch:
            await self._switch_to_http2(switch.data, switch.headers, switch.settings)

    async def _switch_to_http2(self, unread_data: bytes, *upgrade_request: Any) -> None:
        self.protocol = Http2Protocol(*self._args)
        await self.protocol.initiate(*upgrade_request)
        if unread_data:
            await self.protocol.handle(RawData(unread_data))
