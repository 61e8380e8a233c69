"""Deletes expired frames, files and sessions."""

import logging
from math import inf

import trio

from trioflux.core.errors import StoreError
from trioflux.core.limits import Limits
from trioflux.runtime.registry import SessionRegistry
from trioflux.runtime.repository import SessionRepository
from trioflux.stores.base import SWEEP_COUNT
from trioflux.tasks.timers import Wakeup

# Turns that expire within this time share a sweep.
_BATCH_SECONDS = 1.0
_RETRY_SECONDS = 10.0

logger = logging.getLogger("trioflux")


class RetentionSweeper:
    def __init__(
        self, repository: SessionRepository, registry: SessionRegistry, limits: Limits
    ) -> None:
        self._repository = repository
        self._registry = registry
        self.get_time = repository.get_time
        self._retention_seconds = limits.retention_days * 24 * 60 * 60
        # Another node's turns expire unannounced, and its sweeps must hear of this node's readers.
        is_shared = repository.store.coordinator.is_shared
        self._max_interval_seconds = limits.lease_seconds if is_shared else inf
        self._wakeup = Wakeup()

    def schedule_sweep(self, unix_time: float) -> None:
        """Sweep soon after `unix_time` at the latest."""
        seconds = max(unix_time - self._repository.get_time(), 0) + _BATCH_SECONDS
        self._wakeup.schedule(trio.current_time() + seconds)

    async def run(self) -> None:
        while True:
            try:
                due = await self._sweep()
            except StoreError as error:
                logger.warning("could not delete expired data: %s", error)
                due = self._repository.get_time() + _RETRY_SECONDS
            if due > (now := self._repository.get_time()):
                self.schedule_sweep(min(due, now + self._max_interval_seconds))
                await self._wakeup.wait()

    async def _sweep(self) -> float:
        """Delete a bounded amount, and return when to sweep next."""
        store, now = self._repository.store, self._repository.get_time()
        # A slow reader keeps its turn's frames until it has read them.
        readers = self._registry.list_readers()
        keep = {(reader.broadcaster.session_id, reader.turn_id) for reader in readers}
        due_times = [
            await store.delete_expired_frames(now, keep),
            await store.delete_expired_files(now),
            await self._delete_old_sessions(now) if self._retention_seconds else inf,
            now + _RETRY_SECONDS if keep else inf,
        ]
        return min(due for due in due_times if due is not None)

    async def _delete_old_sessions(self, now: float) -> float:
        """Delete a page of sessions past `retention_days`, and return when the next one will be."""
        store, due = self._repository.store, now + self._retention_seconds
        for oldest in await store.scan_sessions(SWEEP_COUNT):
            if (expires_at := oldest.updated_at + self._retention_seconds) > now:
                return min(due, expires_at)
            record = await store.get_session(oldest.id)  # earlier deletions have taken time
            if record and record.version == oldest.version and not record.unfinished_turn_ids:
                await store.delete_session(record.id)
                self._registry.close_deleted_session(record.id)
                due = now
            else:
                due = min(due, now + _RETRY_SECONDS)
        return due
