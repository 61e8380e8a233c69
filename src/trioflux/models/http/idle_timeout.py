"""The timeout for a model stream that sends no events."""

import math
from typing import Self

import trio

from trioflux.tasks.timers import TimerQueue

# A cancelled timer stays in the queue until it is due, so none is scheduled further ahead.
_MAX_TIMER_SECONDS = 10.0


class IdleTimeout:
    """Cancels `scope` when `seconds` pass with no `reset`. The timer runs inside a `with` block.

    `reset` only stores a number, which costs far less than moving a cancel scope's deadline.
    """

    def __init__(self, timers: TimerQueue, seconds: float) -> None:
        self.scope = trio.CancelScope()
        self._timers = timers
        self._seconds = seconds
        self._interval = min(seconds, _MAX_TIMER_SECONDS)
        self._deadline = math.inf

    def __enter__(self) -> Self:
        self.reset()
        first_check = trio.current_time() + self._interval
        self._timer = self._timers.call_at(first_check, self._check_deadline)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._timer.cancel()

    def reset(self) -> None:
        """Restart the timeout from the current time."""
        self._deadline = trio.current_time() + self._seconds

    def suspend(self) -> None:
        """Disable the timeout until the next `reset`, for example during backpressure."""
        self._deadline = math.inf

    def _check_deadline(self) -> float | None:
        now = trio.current_time()
        if now < self._deadline:
            return min(self._deadline, now + self._interval)
        self.scope.cancel()
        return None
