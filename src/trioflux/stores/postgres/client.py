"""Keeps a node connected to PostgreSQL.

One connection commits writes, one reads, one renews the lease, and one listens for notifications.
If one fails, all are reopened, and incomplete operations are sent again.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from typing import Any, NoReturn

import psycopg
import trio

from trioflux.core.errors import ConfigError, StoreError
from trioflux.stores.base import StoreConfig
from trioflux.stores.group_commit import GroupCommit
from trioflux.stores.lease import (
    RECONNECT_DELAY_SECONDS,
    RECONNECT_TICKS,
    SHORT_TIMEOUT_SECONDS,
    TICKS_PER_LEASE,
    LeaseState,
)
from trioflux.stores.postgres.batching import ReadOperation, WriteOperation, run_reads, run_writes
from trioflux.stores.postgres.connection import ThreadedConnection
from trioflux.stores.postgres.encoding import encode_operation, encode_text
from trioflux.stores.postgres.schema import prepare_database

_MAX_BATCH_COUNT = 1024
_MAX_BATCH_BYTES = 4 * 1024 * 1024
_MAX_READ_COUNT = 32
_START_TIMEOUT_SECONDS = 30.0
# The longest that a batch may take while the server still renews the lease.
_BATCH_TIMEOUT_SECONDS = 30.0

logger = logging.getLogger("trioflux")


def _build_unavailable_error() -> StoreError:
    # HTTP clients see this message, so the address and the cause are only logged.
    return StoreError("the PostgreSQL store does not answer", retry_after=1)


class PostgresClient:
    """The connections of one node, for libpq's `parameters`.

    `receive_notifications` is started, with `nursery.start`, on each new listening connection.
    """

    def __init__(
        self,
        parameters: dict[str, Any],
        config: StoreConfig,
        receive_notifications: Callable[..., Awaitable[None]],
    ) -> None:
        self.lease = LeaseState(config)
        self.is_open = False
        self._parameters = parameters
        self._node = encode_text(config.node)
        self._receive_notifications = receive_notifications
        self._writes = GroupCommit[WriteOperation](_MAX_BATCH_COUNT, _MAX_BATCH_BYTES)
        self._reads = GroupCommit[ReadOperation](_MAX_READ_COUNT)
        self._attempt_scope = trio.CancelScope()
        self._renewal_scope = trio.CancelScope()
        self._first_attempt_done = trio.Event()
        # None while connected.
        self._connection_error: str | None = "not connected yet"
        self._ticks_since_renewal = 0

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Hold the connections and the lease. Raises `ConfigError` if the first attempt fails."""
        self.is_open = True
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._run_reconnect_loop)
                await self._first_attempt_done.wait()
                if not (start_error := self._connection_error):
                    nursery.start_soon(self._run_ticks)
                    yield
                    self._renewal_scope.cancel()
                    with suppress(StoreError):
                        await self.write_with_timeout({"name": "release_lease", "node": self._node})
                nursery.cancel_scope.cancel()
        finally:
            self.is_open, self._connection_error = False, "the store is closed"
            self._writes.close()
            self._reads.close()
            self._fail_queued()
        if start_error:
            raise ConfigError(f"cannot use PostgreSQL: {start_error}")

    async def write(self, fields: dict[str, object], *, is_exclusive: bool = True) -> Any:
        """Commit an operation, waiting up to about one lease in an outage. Raises `StoreError`."""
        self._require_available()
        encoded = encode_operation(fields)
        operation = WriteOperation(encoded, is_exclusive, byte_count=len(encoded))
        return await self._writes.execute(operation)

    async def write_with_timeout(self, fields: dict[str, object]) -> None:
        """Commit an operation without waiting for a reconnection. Raises `StoreError`."""
        if not self._connection_error:
            with trio.move_on_after(SHORT_TIMEOUT_SECONDS):
                await self.write(fields, is_exclusive=False)
                return
        raise _build_unavailable_error()

    def submit(self, fields: dict[str, object]) -> None:
        """Queue an operation without waiting for it, or drop it during an outage."""
        if not self._connection_error:
            encoded = encode_operation(fields)
            self._writes.submit(WriteOperation(encoded, False, byte_count=len(encoded)))

    async def read(self, query: str, *parameters: object) -> list[Any]:
        """Return the rows of `query`. Text `parameters` are sent as bytea. Raises `StoreError`."""
        self._require_available()
        values = [encode_text(value) if isinstance(value, str) else value for value in parameters]
        rows: list[Any] = await self._reads.execute(ReadOperation(query, values))
        return rows

    def _require_available(self) -> None:
        if self._connection_error and self._ticks_since_renewal > TICKS_PER_LEASE:
            raise _build_unavailable_error()

    def _fail_queued(self) -> None:
        self._writes.fail_queued(_build_unavailable_error)
        self._reads.fail_queued(_build_unavailable_error)

    async def _run_ticks(self) -> NoReturn:
        while True:
            await trio.sleep(self.lease.tick_seconds)
            self.lease.detect_process_pause()
            self._ticks_since_renewal += 1
            if not self._connection_error:
                if self._ticks_since_renewal > RECONNECT_TICKS:
                    self._attempt_scope.cancel()
            elif self._ticks_since_renewal > TICKS_PER_LEASE:
                self._fail_queued()

    async def _run_reconnect_loop(self) -> NoReturn:
        while True:
            cause: BaseException = TimeoutError()
            try:
                self._attempt_scope = trio.move_on_after(_START_TIMEOUT_SECONDS)
                with ExitStack() as stack, self._attempt_scope:
                    await self._run_attempt(stack)
            except* (psycopg.Error, ConfigError, OSError, trio.TooSlowError) as group:
                cause = group.exceptions[0]
            error = " ".join(str(cause).split()) or "it does not answer"
            del cause  # its traceback holds the last batch
            if error != self._connection_error and self.lease.was_acquired:
                logger.warning("lost PostgreSQL: %s", error)
            self._connection_error = error
            self._first_attempt_done.set()
            await trio.sleep(RECONNECT_DELAY_SECONDS)

    async def _run_attempt(self, stack: ExitStack) -> None:
        connections = [stack.enter_context(closing(ThreadedConnection())) for _ in range(4)]
        for connection in connections:
            await connection.connect(self._parameters)
        writer, reader, renewer, listener = connections
        self._attempt_scope.deadline = float("inf")  # a migration or a failover may take long
        await writer.run(prepare_database)
        self.lease.record_server_uptime(await renewer.run(prepare_database))
        if not self.lease.was_acquired:
            await listener.verify_notifications(writer)
        async with trio.open_nursery() as nursery:
            await nursery.start(self._receive_notifications, listener)
            was_acquired = self.lease.was_acquired
            await self._renew_lease(renewer)
            if was_acquired:
                logger.warning("PostgreSQL is back")
            self._connection_error = None
            self._first_attempt_done.set()
            nursery.start_soon(self._writes.run, partial(_run_batch, writer, run_writes))
            nursery.start_soon(self._reads.run, partial(_run_batch, reader, run_reads))
            with trio.CancelScope() as self._renewal_scope:
                while True:
                    await trio.sleep(self.lease.tick_seconds)
                    await self._renew_lease(renewer)

    async def _renew_lease(self, connection: ThreadedConnection) -> None:
        lease, requested_at = self.lease, trio.current_time()
        parameters = self._node, lease.seconds, lease.detect_process_pause() > lease.seconds / 2
        query = "SELECT * FROM trioflux.renew_lease(%s, %s, %s)"
        rows = await connection.run(lambda handle: handle.execute(query, parameters).fetchall())
        lease.record_renewal({node.decode(): requested_at + seconds for node, seconds in rows})
        self._ticks_since_renewal = 0


async def _run_batch(
    connection: ThreadedConnection, function: Callable[..., None], batch: list[Any]
) -> None:
    try:
        with trio.fail_after(_BATCH_TIMEOUT_SECONDS):
            await connection.run(function, batch)
    except (trio.Cancelled, trio.TooSlowError) as error:
        connection.close()  # so that the thread sets no result after the batch is requeued
        if isinstance(error, trio.TooSlowError):
            for operation in batch:
                if not operation.is_done:
                    operation.set_error(_build_unavailable_error())
        raise
