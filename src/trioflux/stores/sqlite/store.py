"""The default store: one SQLite file, with one commit for all the sessions that are waiting."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from math import inf
from pathlib import Path
from typing import TypeVar

import trio

from trioflux.core.errors import StoreError
from trioflux.core.frames import Chunk
from trioflux.core.messages import Message
from trioflux.core.records import Change, FileRecord, SessionRecord, TurnRecord
from trioflux.stores.base import SessionOrder, Store, StoreConfig
from trioflux.stores.group_commit import GroupCommit
from trioflux.stores.sqlite.file import LOCK_TIMEOUT_SECONDS, open_file
from trioflux.stores.sqlite.reclaim import Progress, Reclaimer
from trioflux.stores.sqlite.tables import Tables
from trioflux.stores.sqlite.thread import StoreThread
from trioflux.stores.sqlite.transactions import Committer, DatabaseLockedError, SQLiteOperation

T = TypeVar("T")
_LOCK_RETRY_SECONDS = 0.05
_RECLAIM_RETRY_SECONDS = 1.0
_RECLAIM_DELAYS = {Progress.PURGING: -inf, Progress.SCRUBBING: 0.25, Progress.DONE: inf}

logger = logging.getLogger("trioflux")


class SQLiteStore(Store):
    """Keeps sessions in a SQLite file, which one process owns.

    Args:
        path: The file. It and its directory are created if they are missing.
        sync: Whether every commit is synced to disk before it returns. If false, only those that
            record tool calls or decisions are, so a power cut can lose the others.
    """

    def __init__(self, path: str | os.PathLike[str], *, sync: bool = True) -> None:
        self.path = Path(path)
        self.sync = sync
        self._node = ""
        self._queue = GroupCommit[SQLiteOperation]()
        self._queue.close()
        self._reclaim_waiters = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def open(self, config: StoreConfig) -> AsyncIterator[None]:
        with ExitStack() as stack:
            db, space = await trio.to_thread.run_sync(stack.enter_context, open_file(self.path))
            self._thread = thread = stack.enter_context(StoreThread())
            tables = Tables(db, config.limits)
            self._committer = Committer(
                db, space, tables, sync=self.sync, before_sync=thread.release_loop
            )
            self._reclaimer = Reclaimer(db, space, self._committer, thread.release_loop)
            async with trio.open_nursery() as nursery:
                self._node, self._queue = config.node, GroupCommit()
                self._queue.schedule_maintenance()  # a crash may have interrupted a purge
                nursery.start_soon(self._run_queue)
                try:
                    yield
                finally:
                    self._queue.close()

    async def check_writable(self) -> None:
        await self._write(lambda _: self._committer.check_writable())

    async def write(self, change: Change) -> bool:
        # A session can be deleted only once its turn has ended, so an ending may use the reserve.
        ends_turn = change.chunk and not change.writes_control and not change.session.active_turn
        return await self._write(
            lambda tables: tables.writer.write(change), 0.5 if ends_turn else 0, change.durable
        )

    async def append(self, session: SessionRecord, chunk: Chunk) -> bool:
        return bool(await self._queue.execute(SQLiteOperation(None, (session, chunk))))

    async def get_session(self, session_id: str) -> SessionRecord | None:
        return await self._read(lambda tables: tables.sessions.get_session(session_id))

    async def list_sessions(
        self,
        owner: str | None,
        limit: int,
        before: tuple[float, str] | None = None,
        order: SessionOrder = "created",
    ) -> list[SessionRecord]:
        return await self._read(
            lambda tables: tables.sessions.list_sessions(owner, limit, before, order)
        )

    async def scan_sessions(
        self, limit: int, after: tuple[float, str] | None = None
    ) -> list[SessionRecord]:
        return await self._read(lambda tables: tables.sessions.scan_sessions(limit, after))

    async def list_orphaned_sessions(self) -> list[str]:
        return await self._read(lambda tables: tables.sessions.list_orphaned_sessions(self._node))

    async def delete_session(self, session_id: str) -> None:
        await self._delete(lambda tables: tables.writer.delete_session(session_id))

    async def get_turn(self, session_id: str, turn_id: str) -> TurnRecord | None:
        return await self._read(lambda tables: tables.sessions.get_turn(session_id, turn_id))

    async def find_turn_by_event_id(self, session_id: str, event_id: int) -> TurnRecord | None:
        return await self._read(
            lambda tables: tables.sessions.find_turn_by_event_id(session_id, event_id)
        )

    async def list_messages(self, session_id: str, start: int, stop: int) -> list[Message]:
        return await self._read(
            lambda tables: tables.sessions.list_messages(session_id, start, stop)
        )

    async def get_entry(self, session_id: str, key: str) -> bytes | None:
        return await self._read(lambda tables: tables.sessions.get_entry(session_id, key))

    async def list_entries(self, session_id: str, after: str = "") -> list[tuple[str, bytes]]:
        return await self._read(lambda tables: tables.sessions.list_entries(session_id, after))

    async def read_chunks(self, session_id: str, after: int, until: int) -> list[Chunk]:
        return await self._read(lambda tables: tables.frames.read_chunks(session_id, after, until))

    async def delete_expired_frames(
        self, now: float, keep: Container[tuple[str, str]]
    ) -> float | None:
        def delete_frames(tables: Tables) -> tuple[float | None, bool]:
            return tables.frames.delete_expired(now, keep), self._reclaimer.has_excess_free_pages()

        next_expiry, should_shrink = await self._write(delete_frames, 0.5)
        if should_shrink:
            self._queue.schedule_maintenance()
        return next_expiry

    async def write_file(self, record: FileRecord, part: bytes | None = None) -> None:
        await self._write(lambda tables: tables.files.write_file(record, part))

    async def get_file(self, file_id: str) -> FileRecord | None:
        return await self._read(lambda tables: tables.files.get_file(file_id))

    async def read_file_part(self, file_id: str, index: int) -> bytes | None:
        return await self._read(lambda tables: tables.files.read_part(file_id, index))

    async def list_files(self, owner: str | None, limit: int, after: str = "") -> list[FileRecord]:
        return await self._read(lambda tables: tables.files.list_files(owner, limit, after))

    async def delete_file(self, file_id: str) -> None:
        await self._delete(lambda tables: tables.files.delete_file(file_id))

    async def delete_expired_files(self, now: float) -> float | None:
        next_expiry, deleted_count = await self._write(
            lambda tables: tables.files.delete_expired(now), 0.5
        )
        if deleted_count:
            self._queue.schedule_maintenance()
        return next_expiry

    def _read(self, function: Callable[[Tables], T]) -> Awaitable[T]:
        return self._queue.execute(SQLiteOperation(function, is_read=True))

    def _write(
        self, function: Callable[[Tables], T], reserve_fraction: float = 0, durable: bool = False
    ) -> Awaitable[T]:
        return self._queue.execute(SQLiteOperation(function, None, durable, reserve_fraction))

    async def _delete(self, function: Callable[[Tables], None]) -> None:
        """Run `function`, and wait until the rows are purged or the purge is postponed."""
        try:
            await self._write(function, 1)
        finally:  # a cancelled delete is still applied
            self._queue.schedule_maintenance()
        if not self._queue.is_closed:
            await self._reclaim_waiters.park()

    async def _run_queue(self) -> None:
        with trio.CancelScope(shield=True):  # every queued operation gets a result
            await self._queue.run(self._run_batch, self._reclaim_space)

    async def _run_batch(self, batch: list[SQLiteOperation]) -> float | None:
        if reads := [operation for operation in batch if operation.is_read]:
            await self._thread.run_job(partial(self._committer.run_reads, reads))
            for operation in reads:  # they need not wait for the commit's sync
                operation.wake_caller()
            batch = [operation for operation in batch if not operation.is_read]
        if batch:
            try:
                await self._thread.run_job(partial(self._committer.run_writes, batch))
            except DatabaseLockedError:
                self._fail_timed_out_writes(batch)
                return _LOCK_RETRY_SECONDS
        return None

    def _fail_timed_out_writes(self, writes: list[SQLiteOperation]) -> None:
        now = trio.current_time()
        for write in writes:
            write.lock_deadline = min(write.lock_deadline, now + LOCK_TIMEOUT_SECONDS)
            if not write.is_done and (self._queue.is_closed or write.lock_deadline <= now):
                write.set_error(StoreError("another program has locked the SQLite store"))

    async def _reclaim_space(self) -> None:
        waiter_count = len(self._reclaim_waiters)
        try:
            delay_seconds = _RECLAIM_DELAYS[await self._thread.run_job(self._reclaimer.run_step)]
        except Exception as error:
            logger.debug("postponed erasing deleted data: %r", error)
            delay_seconds = _RECLAIM_RETRY_SECONDS
        self._queue.schedule_maintenance(trio.current_time() + delay_seconds)
        if delay_seconds > 0:
            self._reclaim_waiters.unpark(count=waiter_count)
