"""Keeps a node connected to Redis.

One TCP connection runs batches and lease renewals, a second receives notifications, and a third,
if needed, waits for disk syncs. If one fails, all are reopened, and incomplete operations are
sent again.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio
from coredis.connection import TCPConnection

from trioflux.core.errors import ConfigError, StoreError
from trioflux.stores.lease import (
    RECONNECT_DELAY_SECONDS,
    RECONNECT_TICKS,
    SHORT_TIMEOUT_SECONDS,
    TICKS_PER_LEASE,
)
from trioflux.stores.redis.batching import Batcher, ScriptOperation
from trioflux.stores.redis.encoding import encode_operation
from trioflux.stores.redis.lease import Lease
from trioflux.stores.redis.migration import upgrade_layout
from trioflux.stores.redis.server import (
    Durability,
    Server,
    load_script,
    run_command,
    validate_server,
)

logger = logging.getLogger("trioflux")


def _build_unavailable_error() -> StoreError:
    # HTTP clients see this message, so the address and the cause are only logged.
    return StoreError("the Redis store does not answer", retry_after=1)


class RedisConnection:
    """A reconnecting connection to `server`, which renews `lease`.

    `receive_notifications` is started, with `nursery.start`, on each new pub/sub connection.
    """

    def __init__(
        self,
        server: Server,
        lease: Lease,
        receive_notifications: Callable[..., Awaitable[None]],
        *,
        allow_forgetful: bool,
    ) -> None:
        self.lease = lease
        self.is_open = False
        self._server = server
        self._receive_notifications = receive_notifications
        self._allow_forgetful = allow_forgetful
        self._batcher = Batcher(lease)
        self._queue = self._batcher.queue
        self._attempt_scope = trio.CancelScope()
        self._tcp_connections: list[TCPConnection] = []
        self._first_attempt_done = trio.Event()
        # None while connected.
        self._connection_error: str | None = "not connected yet"
        self._ticks_without_progress = 0
        self._is_closing = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Hold the connections and the lease. Raises `ConfigError` if the first attempt fails."""
        self.is_open = True
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._run_reconnect_loop)
                nursery.start_soon(self._run_ticks)
                await self._first_attempt_done.wait()
                if not (start_error := self._connection_error):
                    yield
                    self._is_closing = True
                    with suppress(StoreError):
                        await self.call_with_timeout("release_lease")
                nursery.cancel_scope.cancel()
        finally:
            self.is_open, self._connection_error = False, "the store is closed"
            self._batcher.requeue_unsynced()
            self._queue.close()
            self._queue.fail_queued(_build_unavailable_error)
        if start_error:
            raise ConfigError(f"cannot use {start_error}")

    async def call(self, *name_and_arguments: object, durable: bool = False) -> Any:
        """Return the result of a Lua operation, waiting up to about one lease during an outage.

        With `durable`, return only once its writes are on disk. Raises `StoreError`.
        """
        if self._connection_error and self._ticks_without_progress > TICKS_PER_LEASE:
            raise _build_unavailable_error()
        encoded = encode_operation(name_and_arguments)
        return await self._queue.execute(ScriptOperation(encoded, durable, byte_count=len(encoded)))

    async def call_with_timeout(self, name: str) -> None:
        """Run a Lua operation without waiting for a reconnection. Raises `StoreError`."""
        if not self._connection_error:
            with trio.move_on_after(SHORT_TIMEOUT_SECONDS):
                await self.call(name)
                return
        raise _build_unavailable_error()

    def submit(self, *name_and_arguments: object) -> None:
        """Queue a Lua operation without waiting for it, or drop it during an outage."""
        if not self._connection_error:
            encoded = encode_operation(name_and_arguments)
            self._queue.submit(ScriptOperation(encoded, byte_count=len(encoded)))

    def _record_progress(self) -> None:
        self._ticks_without_progress = 0

    async def _run_ticks(self) -> None:
        # The first attempt gets at least this long, however short the lease is.
        with trio.move_on_after(SHORT_TIMEOUT_SECONDS):
            await self._first_attempt_done.wait()
        while True:
            await trio.sleep(self.lease.tick_seconds)
            self.lease.detect_process_pause()
            self._queue.schedule_maintenance()
            self._ticks_without_progress += 1
            if self._ticks_without_progress % RECONNECT_TICKS == 0:
                self._attempt_scope.cancel()

    async def _run_reconnect_loop(self) -> None:
        while True:
            cause: BaseException = TimeoutError("it does not answer")
            try:
                with trio.CancelScope() as self._attempt_scope:
                    async with trio.open_nursery() as nursery:
                        await self._run_attempt(nursery)
            except* Exception as group:  # coredis does not wrap the errors of anyio or the OS
                if not self._attempt_scope.cancel_called:
                    cause = group
            self._release_connections()
            self._batcher.requeue_unsynced()
            error = self._server.describe_error(cause)
            if error != self._connection_error and self.lease.was_acquired:
                logger.warning("lost %s", error)
            self._connection_error = error
            self._first_attempt_done.set()
            if self._ticks_without_progress > TICKS_PER_LEASE:
                self._queue.fail_queued(_build_unavailable_error)
            await trio.sleep(RECONNECT_DELAY_SECONDS)

    async def _open_connection(self, nursery: trio.Nursery) -> TCPConnection:
        self._tcp_connections.append(connection := await self._server.connect(nursery))
        return connection

    def _release_connections(self) -> None:
        # A lost connection is in a cycle with its error, whose traceback holds the last request
        # and reply. If it predates `gc.freeze()`, the collector would never free them.
        while self._tcp_connections:
            vars(self._tcp_connections.pop()).clear()

    async def _run_attempt(self, nursery: trio.Nursery) -> None:
        commands = await self._open_connection(nursery)
        uptime, durability = await validate_server(commands, allow_forgetful=self._allow_forgetful)
        self.lease.record_server_uptime(uptime)
        await upgrade_layout(commands, self._record_progress)
        batch_script = await load_script(commands, "batch")
        lease_script = await load_script(commands, "lease")
        if durability is Durability.WAITAOF:
            syncs = await self._open_connection(nursery)
            nursery.start_soon(self._batcher.complete_synced_operations, syncs)
        notifications = await self._open_connection(nursery)
        await nursery.start(self._receive_notifications, notifications)
        self._queue.schedule_maintenance()
        await self._queue.run(
            partial(self._run_batch, commands, batch_script, durability),
            partial(self._renew_lease, commands, notifications, lease_script, durability),
        )

    async def _run_batch(
        self,
        connection: TCPConnection,
        script: bytes,
        durability: Durability,
        batch: list[ScriptOperation],
    ) -> None:
        if await self._batcher.send_batch(connection, script, durability, batch):
            self._record_progress()
        elif self._is_closing:
            for operation in batch:
                operation.set_error(_build_unavailable_error())
        else:
            self._queue.schedule_maintenance()

    async def _renew_lease(
        self,
        commands: TCPConnection,
        notifications: TCPConnection,
        script: bytes,
        durability: Durability,
    ) -> None:
        if self._is_closing:
            return
        await run_command(notifications, b"PING")
        was_acquired = self.lease.was_acquired
        await self.lease.renew(commands, script, durability)
        if was_acquired and self._connection_error:
            logger.warning("Redis at %s is back", self._server.location)
        self._connection_error = None
        self._first_attempt_done.set()
        if not self._queue:
            self._record_progress()
