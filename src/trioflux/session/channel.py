"""The bounded channel between a turn's agent and its writer."""

from collections.abc import Sequence
from time import perf_counter
from typing import NoReturn

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled

from trioflux.core.frames import FRAME_OVERHEAD, Ending
from trioflux.core.transcript import Checkpoint, Entry, Transcript
from trioflux.session.execution import TurnExecution

# The longest that an agent which only emits keeps other tasks waiting.
_TIME_SLICE_SECONDS = 0.0005
_MAX_BATCH_BYTES = 256 * 1024


class TurnChannel:
    def __init__(
        self,
        send_channel: trio.MemorySendChannel[Entry],
        receive_channel: trio.MemoryReceiveChannel[Entry],
        execution: TurnExecution,
        transcript: Transcript,
    ) -> None:
        self.transcript = transcript
        self._send_channel = send_channel
        self._receive_channel = receive_channel
        self._execution = execution
        self._remaining_bytes = execution.limits.max_turn_bytes
        self._checkpoint_waiters = trio.lowlevel.ParkingLot()
        self._writer_has_run = True
        self._slice_ends_at = 0.0
        execution.start(send_channel)

    # The agent's end

    async def send(self, entries: Sequence[Entry]) -> None:
        """Queue `entries` for the writer. Waits while the channel is full."""
        await checkpoint_if_cancelled()
        for entry in entries:
            size = len(entry[1]) if isinstance(entry, tuple) else entry.size
            self._remaining_bytes -= FRAME_OVERHEAD + size
            if self._remaining_bytes < 0:
                limit = self._execution.limits.max_turn_bytes
                message = f"the turn's output passed max_turn_bytes ({limit})"
                await self.end_turn(Ending.error("turn_too_large", message))
            try:
                self._send_channel.send_nowait(entry)
            except trio.WouldBlock:
                await self._send_blocking(entry)
            except trio.ClosedResourceError:
                await cancel_shielded_checkpoint()  # a retry loop must not hold the event loop
                raise
        # Yielding costs more than a frame, so yield only after a whole time slice. If the writer
        # has run since the last send, this task has yielded.
        if self._writer_has_run:
            self._writer_has_run = False
            self._slice_ends_at = perf_counter() + _TIME_SLICE_SECONDS
        elif perf_counter() > self._slice_ends_at:
            await cancel_shielded_checkpoint()
            self._slice_ends_at = perf_counter() + _TIME_SLICE_SECONDS

    async def commit(self, checkpoint: Checkpoint) -> None:
        """Send `checkpoint`, and wait until it and everything before it is stored."""
        await self.send([checkpoint])
        while not checkpoint.is_stored:
            await self._checkpoint_waiters.park()
        await checkpoint_if_cancelled()  # after a stop, no call may start

    async def end_turn(self, ending: Ending) -> NoReturn:
        """End the turn from inside the agent, which is cancelled here."""
        self._execution.end(ending)
        await trio.lowlevel.checkpoint()
        raise trio.ClosedResourceError("the turn has ended")  # the caller is shielded

    def close(self) -> None:
        self._send_channel.close()

    async def _send_blocking(self, entry: Entry) -> None:
        blocked_at = trio.current_time()
        try:
            await self._send_channel.send(entry)
        finally:
            self._execution.timings.blocked_seconds += trio.current_time() - blocked_at

    # The writer's end

    async def receive_batch(self) -> tuple[list[Entry], list[Checkpoint]]:
        """Return the waiting entries and the checkpoints among them. Raises `EndOfChannel`."""
        entry = await self._receive_channel.receive()
        self._writer_has_run = True
        batch, checkpoints, size = [], [], 0
        try:
            while True:
                batch.append(entry)
                size += len(entry[1]) if isinstance(entry, tuple) else entry.size
                if isinstance(entry, Checkpoint):
                    checkpoints.append(entry)
                if size >= _MAX_BATCH_BYTES:
                    return batch, checkpoints
                entry = self._receive_channel.receive_nowait()
        except (trio.WouldBlock, trio.EndOfChannel):
            return batch, checkpoints

    def mark_stored(self, checkpoints: list[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            checkpoint.is_stored = True
        self._checkpoint_waiters.unpark_all()
