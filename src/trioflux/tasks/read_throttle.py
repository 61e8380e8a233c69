"""Reads model streams less often while the process is falling behind.

Tokens then accumulate in the kernel, and one wake-up, read, commit and write serve several.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import process_time

import trio

# A throttled stream is read once per round. The groups are woken one after another, so that a
# stop or a first token waits behind one group and not behind every stream.
_GROUP_COUNT = 16
# A round lengthens while the process's CPU utilization is high, and shortens while it is low.
_MIN_ROUND_SECONDS, _MAX_ROUND_SECONDS = 0.032, 0.076
_LOW_UTILIZATION, _HIGH_UTILIZATION = 0.3, 0.45
_SAMPLE_SECONDS = 0.1
# Tokens reach their sockets in this many iterations of the event loop. The next group waits for
# that, which keeps each iteration short, unless it delays the round by more than the slack.
_ITERATIONS_PER_GROUP = 5
_SLACK_SECONDS = 0.012
# After a read this large the stream is already behind, and gains nothing by waiting.
_BACKLOG_BYTES = 8192
# With fewer streams than this, a group has too few to share a commit.
_MIN_STREAM_COUNT = 3 * _GROUP_COUNT


class ReadThrottle:
    def __init__(self, nursery: trio.Nursery) -> None:
        self.is_active = False
        self._nursery = nursery
        self._groups = [trio.lowlevel.ParkingLot() for _ in range(_GROUP_COUNT)]
        self._total_stream_count = 0
        self._stream_count = 0
        self._sampled_at = trio.current_time()
        self._sampled_cpu_seconds = process_time()

    def add_stream(self) -> int:
        """Count a stream, at its first output, and return its group. Pair with `remove_stream`."""
        self._stream_count += 1
        self._total_stream_count += 1
        return self._total_stream_count % _GROUP_COUNT

    def remove_stream(self) -> None:
        self._stream_count -= 1

    async def wait_for_read_slot(self, group: int, bytes_read: int) -> None:
        """Call between reads. Returns at once, with no checkpoint, unless under load."""
        if self.is_active:
            if bytes_read < _BACKLOG_BYTES:
                await self._groups[group].park()
        elif (
            self._stream_count >= _MIN_STREAM_COUNT
            and (self._sample_cpu_utilization() or 0) > _HIGH_UTILIZATION
        ):
            self.is_active = True
            self._nursery.start_soon(self._wake_groups)

    def _sample_cpu_utilization(self) -> float | None:
        """Return the fraction of a core used since the last sample, if another sample is due."""
        elapsed = trio.current_time() - self._sampled_at
        if elapsed < _SAMPLE_SECONDS:
            return None
        self._sampled_at += elapsed
        previous, self._sampled_cpu_seconds = self._sampled_cpu_seconds, process_time()
        return (self._sampled_cpu_seconds - previous) / elapsed

    async def _wake_groups(self) -> None:
        due, round_seconds = trio.current_time(), _MAX_ROUND_SECONDS
        while round_seconds >= _MIN_ROUND_SECONDS and self._stream_count >= _GROUP_COUNT:
            for group in self._groups:
                due = max(due + round_seconds / _GROUP_COUNT, trio.current_time() - _SLACK_SECONDS)
                if due > trio.current_time():
                    await trio.sleep_until(due)
                group.unpark_all()
                for _ in range(_ITERATIONS_PER_GROUP):
                    await trio.lowlevel.checkpoint()
                    if trio.current_time() > due + _SLACK_SECONDS:
                        break
            utilization = self._sample_cpu_utilization() or _LOW_UTILIZATION
            if utilization > _HIGH_UTILIZATION:
                round_seconds = min(round_seconds * 1.5, _MAX_ROUND_SECONDS)
            elif utilization < _LOW_UTILIZATION:
                round_seconds /= 1.15
        self.is_active = False
        for group in self._groups:
            group.unpark_all()


@asynccontextmanager
async def open_read_throttle() -> AsyncIterator[ReadThrottle]:
    """The opener of the throttle that a runtime's models share, for `Resources.get`."""
    async with trio.open_nursery() as nursery:
        yield ReadThrottle(nursery)
        nursery.cancel_scope.cancel()
