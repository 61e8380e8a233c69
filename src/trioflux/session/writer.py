"""The writer takes all that the agent has queued, encodes it once, commits it and publishes it."""

import logging
from collections.abc import Callable, Sequence

import attrs
import trio

from trioflux.core import changes
from trioflux.core.errors import StoreError
from trioflux.core.frames import INTERRUPT, SERVER_LOST, STORE_FAILED, Chunk
from trioflux.core.records import Change, SessionRecord
from trioflux.core.requests import generate_id
from trioflux.core.transcript import ControlUpdate, Transcript
from trioflux.session.broadcaster import WINDOW_FRAMES
from trioflux.session.channel import TurnChannel
from trioflux.session.execution import TurnExecution
from trioflux.stores.base import Store

STORE_RETRY_SECONDS = 0.25

logger = logging.getLogger("trioflux")


class _OwnershipLost(Exception):
    """The session was deleted, another node ended the turn, or the retries are exhausted."""


@attrs.define
class Writer:
    execution: TurnExecution
    store: Store
    # The session as of the latest write.
    record: SessionRecord
    get_time: Callable[[], float]
    # Called when the writer has finished but the agent ignores its cancellation, so that the
    # session does not wait for the nursery.
    on_fenced: Callable[[], None]
    on_control_change: Callable[[], None]

    async def run(self, channel: TurnChannel) -> None:
        """Write until the channel is closed, and then write the terminal frame."""
        execution = self.execution
        try:
            await self._write_batches(channel)
            await execution.wait_until(lambda execution: not execution.finish_delay_count)
            if execution.ending is None:
                await self._write_suspension(channel)
            else:
                await self._write_ending(channel)
        except _OwnershipLost:
            execution.end(SERVER_LOST)
            while not await _discard_batch(channel):
                pass
        if execution.is_unresponsive:
            self.on_fenced()

    async def _write_batches(self, channel: TurnChannel) -> None:
        execution, transcript = self.execution, channel.transcript
        broadcaster = execution.broadcaster
        while True:
            try:
                batch, checkpoints = await channel.receive_batch()
            except trio.EndOfChannel:
                return
            first_id = transcript.last_id + 1
            payloads = transcript.apply_entries(batch)
            chunk = Chunk.encode(first_id, payloads) if payloads else None
            if transcript.needs_record_write:
                await self._write_checkpoint(transcript, chunk)
            else:
                while chunk and not await self._try_commit(chunk):
                    pass
            if chunk:
                broadcaster.publish(chunk)
                if execution.timings.first_output_at is None:
                    execution.timings.first_output_at = trio.current_time()
            if checkpoints:
                channel.mark_stored(checkpoints)
            if broadcaster.has_slow_subscribers(position := broadcaster.last_id - WINDOW_FRAMES):
                await broadcaster.wait_for_subscribers(position)

    async def _write_checkpoint(
        self, transcript: Transcript, chunk: Chunk | None, *, suspends: bool = False
    ) -> None:
        updates, usage = transcript.unsaved.control_updates, self.execution.result.usage
        change = changes.build_checkpoint_change(
            self.record, transcript, chunk, usage, suspends=suspends
        )
        while not await self._try_commit(change, updates):
            pass
        if updates:
            self.on_control_change()

    async def _write_suspension(self, channel: TurnChannel) -> None:
        transcript = channel.transcript
        first_id, results = transcript.last_id + 1, transcript.flush_results()
        chunk = Chunk.encode(first_id, results) if results else None
        self.execution.suspend()
        await self._write_checkpoint(transcript, chunk, suspends=True)
        if chunk:
            self.execution.broadcaster.publish(chunk)
        if self.execution.ending:  # a stop arrived during the write
            await self._write_ending(channel)

    async def _write_ending(self, channel: TurnChannel) -> None:
        execution, transcript = self.execution, channel.transcript
        # At a handover, the state may hold the changes of a step that has not finished.
        state = None if execution.is_handing_over else execution.result.final_state
        results = transcript.apply_state(state)
        while True:
            if execution.error:  # the store must agree with what the readers were told
                execution.ending = STORE_FAILED
            assert execution.ending
            results += transcript.close_calls(keep_unstarted=execution.ending.type == INTERRUPT)
            end = changes.TurnEnd(
                execution.ending,
                execution.result.usage,
                self.get_time(),
                execution.limits.replay_seconds,
                not execution.broadcaster.subscribers,
                execution.result.interrupt,
            )
            change = changes.build_end_change(self.record, transcript, results, end)
            if await self._try_commit(change):
                assert change.chunk
                execution.broadcaster.publish(change.chunk, is_last=True)
                return

    async def _try_commit(
        self, write: Change | Chunk, updates: Sequence[ControlUpdate] = ()
    ) -> bool:
        """Return false if the store failed, once it is time to retry."""
        execution = self.execution
        try:
            if isinstance(write, Chunk):
                applied = await self.store.append(self.record, write)
            elif applied := await self._write_change(write, updates):
                self.record = write.session
        except StoreError as error:
            if not execution.error:
                logger.error("session %r: %s", self.record.id, error)
                execution.fail(error)
            if trio.current_time() >= min(
                execution.store_retry_deadline, execution.wall_clock.deadline
            ):
                raise _OwnershipLost from error
            await trio.sleep(STORE_RETRY_SECONDS)
            return False
        if not applied:
            raise _OwnershipLost
        return True

    async def _write_change(self, change: Change, updates: Sequence[ControlUpdate]) -> bool:
        """Write `change`, with `updates` applied to the control, which other nodes also write."""
        while updates:
            latest = await self.store.get_session(self.record.id)
            if latest is None or latest.version != change.expected_version:
                return latest is not None and latest.version == change.session.version
            control = attrs.evolve(latest.control, version=generate_id())
            for update in updates:
                control = update(control)
            combined = attrs.evolve(
                change,
                session=attrs.evolve(change.session, control=control),
                expected_control_version=latest.control.version,
            )
            if await self.store.write(combined):
                return True
            if latest.last_id != change.expected_last_id:
                return False
        return await self.store.write(change)


async def _discard_batch(channel: TurnChannel) -> bool:
    """Keep a cancelled agent's clean-up from blocking. Returns whether the channel is closed."""
    try:
        await channel.receive_batch()
    except trio.EndOfChannel:
        return True
    return False
