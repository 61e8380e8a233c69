"""The threads in which synchronous tools run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import trio

T = TypeVar("T")

# Tools have a separate limiter, because the store and the DNS resolver use Trio's default one.
MAX_THREADS = 40
_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("trioflux tool threads", None)
_reservation = ContextVar["ThreadReservation | None"]("trioflux thread reservation", default=None)


def _get_limiter() -> trio.CapacityLimiter:
    if (limiter := _limiter.get()) is None:
        _limiter.set(limiter := trio.CapacityLimiter(MAX_THREADS))
    return limiter


class ThreadReservation:
    """A thread's token, acquired before a call is recorded as started.

    It is the `limiter` of `trio.to_thread.run_sync`, which releases it when the thread returns.
    """

    def __init__(self) -> None:
        self.is_available = False
        """Whether the token is acquired, and not yet passed to a thread."""
        self._limiter = _get_limiter()

    def try_acquire(self) -> bool:
        """Acquire the token if that needs no wait, and return whether it was acquired."""
        if self._limiter.available_tokens:
            self._limiter.acquire_on_behalf_of_nowait(self)
            self.is_available = True
        return self.is_available

    async def acquire(self) -> None:
        """Wait for the token."""
        await self._limiter.acquire_on_behalf_of(self)
        self.is_available = True

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        self.is_available = False

    def release_on_behalf_of(self, borrower: object) -> None:
        self._limiter.release_on_behalf_of(self)


@contextmanager
def open_reservation() -> Iterator[ThreadReservation]:
    """Yield the reservation that this task's `run_in_thread` uses, and release it if unused."""
    token = _reservation.set(reservation := ThreadReservation())
    try:
        yield reservation
    finally:
        _reservation.reset(token)
        if reservation.is_available:
            reservation.is_available = False
            reservation.release_on_behalf_of(reservation)


async def run_in_thread(function: Callable[[], T]) -> T:
    """Return the result of `function`, run in a tool thread. Cancellation abandons the thread."""
    reservation = _reservation.get()
    limiter: Any = reservation if reservation and reservation.is_available else _get_limiter()
    # A synchronous decorator may return a coroutine, which Trio rejects unless it is wrapped.
    [result] = await trio.to_thread.run_sync(
        lambda: [function()], limiter=limiter, abandon_on_cancel=True
    )
    return result
