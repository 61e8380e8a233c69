"""Timers that are cheap to set and to move."""

import heapq
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import attrs
import trio


class Wakeup:
    """Wakes one task at the earliest time that was requested since it last woke."""

    def __init__(self) -> None:
        self._scope = trio.CancelScope()

    def schedule(self, deadline: float) -> None:
        """Request a wake-up at `deadline` on Trio's clock, unless one is due earlier."""
        if deadline < self._scope.deadline:
            self._scope.deadline = deadline

    def trigger(self) -> None:
        self._scope.cancel()

    @contextmanager
    def cancel_on_wakeup(self) -> Iterator[None]:
        try:
            with self._scope:
                yield
        finally:
            self._scope = trio.CancelScope()

    async def wait(self) -> None:
        with self.cancel_on_wakeup():
            await trio.sleep_forever()


@attrs.define
class Timer:
    # Returns the time of its next call, or None.
    callback: Callable[[], float | None] | None

    def cancel(self) -> None:
        self.callback = None


class TimerQueue:
    """Timers that share one task, for deadlines that move with every frame but rarely expire."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._sequence = itertools.count()
        self._wakeup = Wakeup()

    def call_at(self, deadline: float, callback: Callable[[], float | None]) -> Timer:
        """Call `callback` at `deadline`, and again at each time that it returns."""
        timer = Timer(callback)
        heapq.heappush(self._heap, (deadline, next(self._sequence), timer))
        self._wakeup.schedule(deadline)
        return timer

    async def run(self) -> None:
        heap = self._heap
        while True:
            await self._wakeup.wait()
            now = trio.current_time()
            while heap and (heap[0][0] <= now or not heap[0][2].callback):
                timer = heapq.heappop(heap)[2]
                if timer.callback and (deadline := timer.callback()) is not None:
                    heapq.heappush(heap, (deadline, next(self._sequence), timer))
            if heap:
                self._wakeup.schedule(heap[0][0])


@asynccontextmanager
async def open_timer_queue() -> AsyncIterator[TimerQueue]:
    async with trio.open_nursery() as nursery:
        timers = TimerQueue()
        nursery.start_soon(timers.run)
        yield timers
        nursery.cancel_scope.cancel()
