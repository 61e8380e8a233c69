"""One consumer of one turn. Replay and live delivery are one loop: read after the cursor, wait."""

from collections.abc import Callable, Iterator
from typing import Self

import trio
from trio.lowlevel import Abort, checkpoint_if_cancelled, current_task, wait_task_rescheduled

from trioflux.core.errors import HandedOver
from trioflux.core.frames import HANDED_OVER, STOPPED, Chunk, Frame
from trioflux.core.limits import Limits
from trioflux.session.broadcaster import FrameBroadcaster
from trioflux.tasks.timers import Timer, TimerQueue


class Reader:
    """An async iterator over one turn's frames, for one task at a time.

    Iteration ends after the terminal frame. It raises `Gone` if the store no longer has the next
    frames, `StoreError` if they cannot be read, and `HandedOver` if the runtime has closed and
    the turn continues.
    """

    def __init__(
        self, broadcaster: FrameBroadcaster, cursor: int, limits: Limits, timers: TimerQueue
    ) -> None:
        self.broadcaster = broadcaster
        self.cursor = self.position = cursor
        self.active_at = trio.current_time()
        """When it last made progress. A caller that sends a chunk in pieces sets it for each."""
        self.abort_response: Callable[[], None] | None = None
        """Closes the reader's socket, if it has one, when the reader is evicted."""
        self.finished = self._is_at_end()
        self._timers = timers
        self._timer: Timer | None = None
        self._heartbeat_seconds = limits.heartbeat_seconds
        self._stall_seconds = limits.stall_seconds
        self._waiter: trio.lowlevel.Task | None = None
        self._frames: Iterator[Frame] = iter(())
        self._attach()

    @property
    def turn_id(self) -> str:
        """The id of the turn that it reads."""
        return self.broadcaster.turn_id

    @property
    def is_attached(self) -> bool:
        return self._timer is not None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        await checkpoint_if_cancelled()
        self.active_at = trio.current_time()
        while (frame := next(self._frames, None)) is None:
            if self.finished:
                raise StopAsyncIteration
            if chunk := await self.read():
                self._frames = iter(chunk.decode_frames())
        return frame

    async def read(self) -> Chunk | None:
        """Return the next frames as SSE bytes, or None after `heartbeat_seconds` of silence.

        Call it until `finished`. A cancelled call loses nothing.
        """
        broadcaster = self.broadcaster
        self.position = self.cursor = max(self.cursor, broadcaster.first_id - 1)
        self.active_at = trio.current_time()
        if self._timer is None:  # it was evicted, and has come back
            self._attach()
        broadcaster.wake_writer()
        if self.cursor < broadcaster.last_id or broadcaster.has_ended:
            await trio.lowlevel.checkpoint()
        else:
            self._waiter = current_task()
            await wait_task_rescheduled(self._abort_wait)
            self.active_at = trio.current_time()
        cursor = self.cursor = max(self.cursor, broadcaster.first_id - 1)
        if cursor >= broadcaster.last_id:
            if (ending := broadcaster.unstored_ending) is HANDED_OVER:
                raise HandedOver(
                    "the turn continues in another process: attach again", retry_after=1
                )
            self.finished = broadcaster.has_ended
            return Chunk.encode_without_id(cursor, ending) if ending else None
        chunk = broadcaster.get_buffered_chunk(cursor) or await broadcaster.read_stored_chunk(
            cursor
        )
        if chunk is None:  # the session was deleted
            self.finished = True
            return Chunk.encode_without_id(cursor, STOPPED)
        self.cursor = chunk.last_id
        self.finished = broadcaster.has_ended and self._is_at_end()
        return chunk

    def wake(self) -> None:
        if waiter := self._waiter:
            self._waiter = None
            trio.lowlevel.reschedule(waiter)

    def detach(self) -> None:
        """Stop counting for the turn's backpressure and for `detach_seconds`."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.broadcaster.unsubscribe(self)

    def evict(self) -> None:
        """Detach it and close its socket. An in-process reader attaches again when it reads."""
        if self.abort_response:
            self.abort_response()
        if self.abort_response or not self._waiter:
            self.detach()

    def evict_after(self, seconds: float) -> None:
        """Evict this reader after `seconds` unless it has detached by then."""
        if self._timer:
            self._timer.cancel()
            self._timer = self._timers.call_at(trio.current_time() + seconds, self.evict)

    def _is_at_end(self) -> bool:
        broadcaster = self.broadcaster
        has_stored_ending = broadcaster.has_ended and not broadcaster.unstored_ending
        return has_stored_ending and self.cursor >= broadcaster.last_id

    def _attach(self) -> None:
        seconds = min(self._heartbeat_seconds, self._stall_seconds)
        self._timer = self._timers.call_at(self.active_at + seconds, self._check_timeouts)
        self.broadcaster.subscribe(self)

    def _abort_wait(self, _: object) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED

    def _check_timeouts(self) -> float | None:
        now = trio.current_time()
        due = self.active_at + (self._heartbeat_seconds if self._waiter else self._stall_seconds)
        # The reader may start or stop waiting, so check again before either timeout could expire.
        next_check = now + min(self._heartbeat_seconds, self._stall_seconds)
        if due > now:
            return min(due, next_check)
        if not self._waiter:
            self.evict()
            return None
        self.wake()
        return next_check
