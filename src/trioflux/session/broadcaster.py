"""Connects a turn's writer to its readers: how far the log has come, and its newest chunks."""

from collections.abc import Callable
from typing import Protocol

import trio

from trioflux.core.errors import Gone
from trioflux.core.frames import Chunk, Ending
from trioflux.core.records import TurnRecord
from trioflux.stores.base import Store

# The writer waits when even the fastest reader is this many frames behind.
WINDOW_FRAMES = 256
# A reader that is further behind than this reads from the store instead.
_BUFFER_BYTES = 1024 * 1024


class Subscriber(Protocol):
    position: int
    """The id of the last frame that it has finished with."""

    def wake(self) -> None: ...


class FrameBroadcaster:
    """One for each turn on each node. Its frames come from a local writer or from the store."""

    def __init__(self, store: Store, session_id: str, turn_id: str) -> None:
        self.store = store
        self.session_id = session_id
        self.turn_id = turn_id
        # Both are 0 while the turn is queued.
        self.first_id = self.last_id = 0
        self.has_ended = False
        self.unstored_ending: Ending | None = None
        """The terminal frame, if the store could not take one."""
        self.buffer: list[Chunk] = []
        self.subscribers: dict[Subscriber, None] = {}
        self.has_writer = False
        self.has_follower = False
        self.on_subscriber_change: Callable[[], None] | None = None
        """Called when the first subscriber arrives and when the last one leaves."""
        self._buffered_bytes = 0
        self._has_backpressure = True
        self._waiters = trio.lowlevel.ParkingLot()

    def attach_writer(self, on_subscriber_change: Callable[[], None]) -> None:
        self.has_writer, self.on_subscriber_change = True, on_subscriber_change

    def detach_writer(self) -> None:
        self.has_writer, self.on_subscriber_change = False, None
        self._has_backpressure = not self.has_ended

    def subscribe(self, subscriber: Subscriber) -> None:
        self.subscribers[subscriber] = None
        if len(self.subscribers) == 1 and self.on_subscriber_change:
            self.on_subscriber_change()
        self.wake_writer()

    def unsubscribe(self, subscriber: Subscriber) -> None:
        if subscriber in self.subscribers:
            del self.subscribers[subscriber]
            if not self.subscribers and self.on_subscriber_change:
                self.on_subscriber_change()
            self.wake_writer()

    def publish(self, chunk: Chunk, *, is_last: bool = False) -> None:
        """Deliver the next chunk, which must be in the store."""
        if self.unstored_ending:
            return
        buffer = self.buffer
        slowest = self.last_id
        for subscriber in self.subscribers:
            if subscriber.position < slowest:
                slowest = subscriber.position
        while buffer and (buffer[0].last_id <= slowest or self._buffered_bytes > _BUFFER_BYTES):
            self._buffered_bytes -= len(buffer.pop(0).data)
        buffer.append(chunk)
        self._buffered_bytes += len(chunk.data)
        self._advance(chunk.last_id, is_last)

    def update_from_record(self, turn: TurnRecord, session_last_id: int) -> None:
        """Learn from the store's records how far the turn has come."""
        self.first_id = turn.first_id
        last_id = turn.last_id or session_last_id
        if last_id > self.last_id and not self.has_ended:
            self.buffer.clear()
            self._buffered_bytes = 0
            if last_id < self.first_id:  # it has no frames yet, so readers have nothing to wake for
                self.last_id = last_id
            else:
                self._advance(last_id, turn.ending is not None)

    def fail(self, ending: Ending) -> None:
        """End the readers' streams with a terminal frame that has no id."""
        if not self.has_ended:
            self.unstored_ending = ending
            self._advance(self.last_id, True)

    def get_buffered_chunk(self, cursor: int) -> Chunk | None:
        """Return the frames after a `cursor` below `last_id`, if they are still in memory."""
        buffer = self.buffer
        if not buffer or buffer[0].first_id > cursor + 1:
            return None
        if buffer[-1].first_id == cursor + 1:
            return buffer[-1]
        return Chunk.join([chunk for chunk in buffer if chunk.last_id > cursor]).slice_after(cursor)

    async def read_stored_chunk(self, cursor: int) -> Chunk | None:
        """Return the next frames after a `cursor` below `last_id`; None if the session is gone.

        Raises `Gone` if the store no longer has those frames.
        """
        chunks = await self.store.read_chunks(self.session_id, cursor, self.last_id)
        if chunks and chunks[0].first_id <= cursor + 1:
            return Chunk.join(chunks).slice_after(cursor)
        if await self.store.get_session(self.session_id) is None:
            return None
        raise Gone(f"the frames after {cursor} have expired or were lost")

    def has_slow_subscribers(self, position: int) -> bool:
        """Return whether there are subscribers to wait for, and none has reached `position`."""
        if not self._has_backpressure or position < self.first_id:
            return False
        for subscriber in self.subscribers:
            if subscriber.position >= position:
                return False
        return bool(self.subscribers)

    async def wait_for_subscribers(self, position: int) -> None:
        while self.has_slow_subscribers(position):
            await self._waiters.park()

    def wake_writer(self) -> None:
        if self._waiters:
            self._waiters.unpark_all()

    def disable_backpressure(self) -> None:
        """The turn is ending, so the rest of its frames wait for no reader."""
        self._has_backpressure = False
        self.wake_writer()

    def _advance(self, last_id: int, has_ended: bool) -> None:
        self.last_id, self.has_ended = last_id, has_ended
        for subscriber in self.subscribers:
            subscriber.wake()
        if has_ended:
            self.disable_backpressure()
