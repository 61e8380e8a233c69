"""The state of one turn in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

import attrs
import trio

from trioflux.core.errors import TriofluxError
from trioflux.core.frames import ABANDONED, STOPPED, STORE_FAILED, Ending, build_wall_clock_ending
from trioflux.core.limits import Limits
from trioflux.core.requests import TurnRequest
from trioflux.core.transitions import TurnEvent, TurnState, apply_event
from trioflux.session.broadcaster import FrameBroadcaster
from trioflux.session.steps.turn_input import TurnResult


@attrs.define
class TurnTimings:
    """Times on Trio's clock."""

    requested_at: float = attrs.Factory(trio.current_time)
    first_output_at: float | None = None
    stopped_at: float | None = None
    blocked_seconds: float = 0.0


class TurnExecution:
    """A turn from when this node accepts it until this node has finished with it."""

    def __init__(self, request: TurnRequest, broadcaster: FrameBroadcaster, limits: Limits) -> None:
        self.request = request
        self.broadcaster = broadcaster
        self.limits = limits
        self.state = TurnState.QUEUED
        self.access_token: str | None = None
        self.detach_seconds = request.detach_seconds
        self.is_resumable = False
        self.has_steering = False
        """Whether a steering message may be queued for it."""
        self.is_handing_over = False
        """Whether it is to continue in another process, unless it gets an `ending` first."""
        self.ending: Ending | None = None
        """The first cause of the turn's end."""
        self.error: TriofluxError | None = None
        """Why the turn was refused, or why the store could not save it."""
        self.is_enqueued = False
        """Whether the store has it in the session's queue."""
        self.is_unresponsive = False
        """Whether its agent ignored cancellation for `cancel_grace_seconds`."""
        self.result = TurnResult()
        self.timings = TurnTimings()
        self.send_channel: trio.MemorySendChannel[Any] | None = None
        """Set when the turn starts."""
        # Its deadline is `detach_seconds` away while the turn has no reader.
        self.stop_scope = trio.CancelScope()
        self.wall_clock = trio.CancelScope()
        self.cancelled_at = inf
        self.store_retry_deadline = inf
        self.finish_delay_count = 0
        self._waiters = trio.lowlevel.ParkingLot()
        broadcaster.attach_writer(self.update_detach_deadline)

    @property
    def turn_id(self) -> str:
        return self.request.turn_id

    @property
    def has_started(self) -> bool:
        return self.send_channel is not None

    @property
    def is_settled(self) -> bool:
        """Whether nothing more will happen to it, except retries against a failed store."""
        return self.state is TurnState.ENDED or self.error is not None

    def start(self, send_channel: trio.MemorySendChannel[Any]) -> None:
        self.send_channel = send_channel
        self._apply(TurnEvent.START)

    def end(self, ending: Ending) -> bool:
        """Cancel the agent. Safe to repeat; returns whether `ending` is the first cause."""
        if self.ending is not None:
            return False
        self.ending = self._get_timeout_ending() or ending
        self.cancelled_at = trio.current_time()
        if self.ending is STOPPED:
            self.timings.stopped_at = self.cancelled_at
        self.stop_scope.cancel()
        self.broadcaster.disable_backpressure()
        self._apply(TurnEvent.STOP)
        return self.ending is ending

    def hand_over(self) -> None:
        """Cancel this attempt, and leave the turn in the store for another to continue."""
        self.check_deadlines()
        if self.ending is None and not self.is_handing_over:
            self.is_handing_over = self.result.shared.discards_output = True
            self.cancelled_at = trio.current_time()
            self.stop_scope.cancel()
            self.broadcaster.disable_backpressure()

    def suspend(self) -> None:
        self._apply(TurnEvent.SUSPEND)

    def check_deadlines(self) -> None:
        """End the turn if `max_wall_seconds` or `detach_seconds` has passed."""
        if self.ending is None and (ending := self._get_timeout_ending()):
            self.end(ending)

    def fail(self, error: TriofluxError, ending: Ending = STORE_FAILED) -> None:
        """End the turn and its readers' streams, although the store has no terminal frame."""
        self.error = self.error or error
        self.end(ending)
        self.broadcaster.fail(ending.with_usage(self.result.usage))
        self._waiters.unpark_all()

    def finish(self) -> None:
        self.end(STOPPED)  # if another node has the turn, it has no cause here
        self._apply(TurnEvent.FINISH)

    def mark_enqueued(self) -> None:
        self.is_enqueued = True
        self._waiters.unpark_all()

    def disable_store_retries(self) -> None:
        """Stop retrying failed store writes. Whoever next loads the session ends the turn."""
        self.store_retry_deadline = -inf

    @contextmanager
    def delay_finish(self) -> Iterator[None]:
        """Hold back the terminal frame, and so the session's next turn, for the block."""
        self.finish_delay_count += 1
        try:
            yield
        finally:
            self.finish_delay_count -= 1
            self._waiters.unpark_all()

    async def wait_until(self, condition: Callable[["TurnExecution"], object]) -> None:
        """Wait until `condition` holds for this execution. There is no checkpoint if it does."""
        while not condition(self):
            await self._waiters.park()

    def update_detach_deadline(self) -> None:
        seconds = self.detach_seconds
        if self.broadcaster.subscribers:
            seconds = inf
        elif seconds is None:
            seconds = self.limits.detach_seconds
        self.stop_scope.deadline = trio.current_time() + seconds

    def _apply(self, event: TurnEvent) -> None:
        self.state = apply_event(self.state, event)
        self._waiters.unpark_all()

    def _get_timeout_ending(self) -> Ending | None:
        if self.wall_clock.cancel_called:
            return build_wall_clock_ending(self.limits.max_wall_seconds)
        return ABANDONED if self.stop_scope.cancel_called and not self.is_handing_over else None
