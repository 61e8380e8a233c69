"""The bound on the memory that request bodies in flight hold, in total and per user."""

from collections import Counter

from trioflux.core.errors import Unavailable

# A body up to this size is never counted, so a stop or an ordinary message is never refused.
UNCOUNTED_BODY_BYTES = 64 * 1024
_SHARE_COUNT = 4


class BodyBudget:
    """Counts reserved bytes. An authenticated user may reserve a quarter of the total."""

    def __init__(self, max_total_bytes: int, max_body_bytes: int) -> None:
        self._max_total_bytes = max(max_total_bytes, _SHARE_COUNT * max_body_bytes)
        self._user_bytes = Counter[str | None]()
        self.total_bytes = 0

    def reserve(self, user: str | None, byte_count: int) -> None:
        """Reserve `byte_count` bytes for `user`, or raise `Unavailable` and reserve nothing."""
        limit = self._max_total_bytes
        if self.total_bytes + byte_count > limit:
            cause = "request bodies in flight are at"
        elif user is not None and self._user_bytes[user] + byte_count > limit // _SHARE_COUNT:
            cause = "this user's request bodies in flight are at a quarter of"
        else:
            self.total_bytes += byte_count
            self._user_bytes[user] += byte_count
            return
        raise Unavailable(f"{cause} max_inflight_body_bytes ({limit})", retry_after=1)

    def release(self, user: str | None, byte_count: int) -> None:
        """Return `byte_count` bytes that were reserved for `user`."""
        self.total_bytes -= byte_count
        self._user_bytes[user] -= byte_count
        if not self._user_bytes[user]:
            del self._user_bytes[user]
