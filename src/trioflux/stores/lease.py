"""A node's view of the leases in a shared store."""

import logging
from collections.abc import Mapping

import trio

from trioflux.stores.base import StoreConfig
from trioflux.stores.coordinator import Notification

_MAX_SECONDS = 1e9  # servers need a finite duration
# The lease is renewed at each tick. Timeouts are counted in ticks rather than seconds, so that a
# pause of this process does not count as an outage.
TICKS_PER_LEASE = 5
RECONNECT_TICKS = 3
RECONNECT_DELAY_SECONDS = 0.1
# For an operation that does not wait for a reconnection.
SHORT_TIMEOUT_SECONDS = 2.0

logger = logging.getLogger("trioflux")


class LeaseState:
    """The result of the latest renewal. The leases themselves run on the server's clock."""

    def __init__(self, config: StoreConfig) -> None:
        self.seconds = min(config.limits.lease_seconds, _MAX_SECONDS)
        self.was_acquired = False
        self._config = config
        # On Trio's clock, a lower bound of when each node's lease expires.
        self._expiries: Mapping[str, float] = {}
        self._checked_at = self._running_since = trio.current_time()

    @property
    def tick_seconds(self) -> float:
        return self.seconds / TICKS_PER_LEASE

    @property
    def sweep_grace_seconds(self) -> float:
        """Each node sweeps about once per lease, so postpones its turns within this time."""
        return 2 * self.seconds + 2

    def is_known_alive(self, node: str) -> bool:
        """Return whether the latest renewal proves that `node` still holds its lease."""
        return self._expiries.get(node, 0) > trio.current_time()

    def detect_process_pause(self) -> float:
        """Return the seconds since this process started or last resumed from a pause."""
        now = trio.current_time()
        if now - self._checked_at > self.seconds / 2:
            self._running_since = now
        self._checked_at = now
        return now - self._running_since

    def record_server_uptime(self, uptime_seconds: float) -> None:
        """Have the first renewal extend the others' leases if the server has just restarted."""
        if uptime_seconds < self.seconds and not self.was_acquired:
            self._running_since = float("-inf")

    def record_renewal(self, expiries: Mapping[str, float], loss_cause: str | None = None) -> None:
        """Record the `expiries` of the leases that were live before a renewal.

        Reports `lease_lost` if this node's is not among them, or if `loss_cause` is given.
        """
        self._expiries = expiries
        if self.was_acquired and (loss_cause or self._config.node not in expiries):
            cause = loss_cause or "this node's lease expired"
            logger.warning("%s, so it stops its running turns", cause)
            self._config.on_notification(Notification("lease_lost"))
        self.was_acquired = True
