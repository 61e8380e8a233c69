"""Whether the process takes one more turn or session."""

from collections import Counter, OrderedDict

import trio

from trioflux.core.errors import RateLimited, Unavailable
from trioflux.core.limits import Limits


class _RateLimiter:
    """A token bucket for each user, which holds one minute's allowance."""

    def __init__(self, limit_name: str, per_minute: int) -> None:
        self._limit_name = limit_name
        self._per_minute = per_minute
        # When each user's bucket will be full again, least recent user first.
        self._full_at: OrderedDict[str, float] = OrderedDict()

    def consume(self, user: str) -> None:
        now, full_at = trio.current_time(), self._full_at
        while full_at and next(iter(full_at.values())) <= now:
            full_at.popitem(last=False)
        refill_seconds = max(full_at.get(user, now) - now, 0) + 60 / self._per_minute
        if refill_seconds > 60 + 1e-6:
            raise RateLimited(
                f"over {self._limit_name} ({self._per_minute})", retry_after=refill_seconds - 60
            )
        full_at[user] = now + refill_seconds
        full_at.move_to_end(user)


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.live_turn_count = 0
        self.is_draining = False
        self._limits = limits
        self._user_turns = Counter[str | None]()
        self._turn_rate = _RateLimiter("max_turns_per_minute", limits.max_turns_per_minute)
        self._session_rate = _RateLimiter("max_sessions_per_minute", limits.max_sessions_per_minute)
        self._idle = trio.lowlevel.ParkingLot()

    def admit_turn(self, user: str | None) -> None:
        """Count a turn, or raise `Unavailable` or `RateLimited`. Pair with `release_turn`."""
        if self.is_draining:
            raise Unavailable("the server is shutting down", retry_after=1)
        if self.live_turn_count >= (limit := self._limits.max_live_turns):
            raise Unavailable(f"the server is at max_live_turns ({limit})", retry_after=1)
        if user is not None:
            if self._user_turns[user] >= (limit := self._limits.max_user_live_turns):
                raise RateLimited(f"the user is at max_user_live_turns ({limit})", retry_after=1)
            self._turn_rate.consume(user)
        self._count_turn(user)

    def try_admit_recovered_turn(self, user: str | None) -> bool:
        """Count a turn that was admitted before, if the process has capacity for it."""
        if self.is_draining or self.live_turn_count >= self._limits.max_live_turns:
            return False
        if user is not None and self._user_turns[user] >= self._limits.max_user_live_turns:
            return False
        self._count_turn(user)
        return True

    def admit_session(self, user: str | None) -> None:
        """Raise `RateLimited` if `user` is over `max_sessions_per_minute`."""
        if user is not None:
            self._session_rate.consume(user)

    def release_turn(self, user: str | None) -> None:
        self._user_turns[user] -= 1
        if not self._user_turns[user]:
            del self._user_turns[user]
        self.live_turn_count -= 1
        if not self.live_turn_count:
            self._idle.unpark_all()

    async def wait_until_idle(self) -> None:
        while self.live_turn_count:
            await self._idle.park()

    def _count_turn(self, user: str | None) -> None:
        self.live_turn_count += 1
        self._user_turns[user] += 1
