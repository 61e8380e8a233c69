"""Runs queued operations as one script call per batch, and holds durable ones until a disk sync."""

from collections import deque
from typing import NoReturn

import attrs
import trio
from coredis.connection import TCPConnection
from coredis.exceptions import RedisError

from trioflux.core.errors import StoreError
from trioflux.stores.group_commit import GroupCommit, Operation
from trioflux.stores.redis.lease import Lease
from trioflux.stores.redis.server import Durability, run_command, wait_for_sync

# A script blocks the whole server, so a batch is bounded. The script bounds its own reply.
_MAX_BATCH_COUNT = 512
_MAX_BATCH_BYTES = 4 * 1024 * 1024
_MIN_SYNC_TIMEOUT_SECONDS = 5.0


@attrs.define(eq=False)
class ScriptOperation(Operation):
    """A call of a Lua operation, as encoded by `encode_operation`."""

    encoded: bytes
    is_durable: bool = False


class Batcher:
    """A node's operations, from their submission until their completion, across reconnections."""

    def __init__(self, lease: Lease) -> None:
        self.queue = GroupCommit[ScriptOperation](_MAX_BATCH_COUNT, _MAX_BATCH_BYTES)
        self._lease = lease
        # Durable operations that Redis has run and not yet synced.
        self._unsynced: deque[ScriptOperation] = deque()
        self._idle_sync_task = trio.lowlevel.ParkingLot()

    async def send_batch(
        self,
        connection: TCPConnection,
        script: bytes,
        durability: Durability,
        batch: list[ScriptOperation],
    ) -> bool:
        """Run a prefix of `batch`. Returns false if none ran because the lease needs renewal."""
        lease, encoded = self._lease, b"".join([operation.encoded for operation in batch])
        arguments = (script, 0, *lease.script_arguments, lease.epoch, encoded)
        if not (reply := await run_command(connection, b"EVALSHA", *arguments)):
            return False
        lease.write_count, results = reply
        for operation, result in zip(batch, results, strict=False):
            if isinstance(result, RedisError):
                operation.set_error(StoreError(f"the Redis store failed: {result}"))
            elif operation.is_durable and durability is Durability.WAITAOF:
                operation.is_deferred, operation.result = True, result
                self._unsynced.append(operation)
                self._idle_sync_task.unpark()
            else:
                operation.set_result(result)
        return True

    async def complete_synced_operations(self, connection: TCPConnection) -> NoReturn:
        """Complete durable operations as WAITAOF on `connection` confirms them."""
        timeout_seconds = max(self._lease.seconds, _MIN_SYNC_TIMEOUT_SECONDS)
        while True:
            while not (count := len(self._unsynced)):
                await self._idle_sync_task.park()
            is_synced = await wait_for_sync(connection, timeout_seconds)
            for _ in range(count):
                operation = self._unsynced.popleft()
                if is_synced:
                    operation.set_result(operation.result)
                else:
                    operation.set_error(StoreError("Redis did not sync a write in time"))
                operation.wake_caller()

    def requeue_unsynced(self) -> None:
        """Queue unconfirmed durable operations again, because the server may have lost them."""
        self.queue.requeue(self._unsynced)
        self._unsynced.clear()
