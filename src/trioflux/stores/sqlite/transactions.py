"""Runs a batch of operations in one transaction, and bisects it to isolate those that fail."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

import attrs

from trioflux.core.errors import StoreError, TooLarge, TriofluxError
from trioflux.core.frames import Chunk
from trioflux.core.records import SessionRecord
from trioflux.stores.group_commit import Operation
from trioflux.stores.sqlite.schema import FORMAT_VERSION
from trioflux.stores.sqlite.space import (
    DiskSpace,
    get_error_code,
    is_storage_error,
    read_pragma,
    truncate_wal,
)
from trioflux.stores.sqlite.tables import Tables

# After this many failed transactions for one batch, its remaining operations fail untried.
_MAX_STORAGE_FAILURES = 32
_HEALTHY_FREE_BYTES = 64 * 1024


class DatabaseLockedError(Exception):
    """Another program holds the write lock. Operations that are not done can be retried."""


@attrs.define(eq=False)
class SQLiteOperation(Operation):
    """A call to the store: either `function` or, to be journalled with others, `append`."""

    function: Callable[[Tables], Any] | None = None
    append: tuple[SessionRecord, Chunk] | None = None
    # Synced even if the store's `sync` is off.
    durable: bool = False
    # The fraction of the disk reserve that it may use.
    reserve_fraction: float = 0
    is_read: bool = False
    # On Trio's clock: when it stops waiting for another program's write lock.
    lock_deadline: float = inf


def _convert_error(error: Exception) -> Exception:
    """Return a new `StoreError` caused by `error`, unless that is a `TriofluxError`."""
    if isinstance(error, TriofluxError):
        return error
    converted = StoreError(f"the SQLite store failed: {error}")
    converted.__cause__ = error
    return converted


class Committer:
    """Runs operations on `db`. Its methods block, and one thread at a time calls them.

    `before_sync` is called when only waiting for the disk remains.
    """

    def __init__(
        self,
        db: sqlite3.Connection,
        space: DiskSpace,
        tables: Tables,
        *,
        sync: bool,
        before_sync: Callable[[], None],
    ) -> None:
        self._db = db
        self._space = space
        self._tables = tables
        self._sync = sync
        self._before_sync = before_sync
        self._is_synchronous = True
        self._page_size = read_pragma(db, "page_size")
        self._page_count = read_pragma(db, "page_count")
        self._storage_errors: list[Exception] = []

    def run_reads(self, operations: list[SQLiteOperation]) -> None:
        """Set the result or error of each of `operations`, which must not write."""
        for operation in operations:
            assert operation.function
            try:
                operation.set_result(operation.function(self._tables))
            except Exception as error:
                operation.set_error(_convert_error(error))

    def run_writes(self, operations: list[SQLiteOperation]) -> None:
        """Commit `operations`, if possible in one transaction. Raises `DatabaseLockedError`."""
        self._storage_errors.clear()
        self._space.fill_reserve()
        self._commit_or_bisect(operations)

    def check_writable(self) -> None:
        """Change nothing, but raise if the open transaction cannot write or the file grow."""
        self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._space.extend_database(self._page_count * self._page_size + _HEALTHY_FREE_BYTES)

    def _commit_or_bisect(self, operations: list[SQLiteOperation]) -> None:
        if len(self._storage_errors) >= _MAX_STORAGE_FAILURES and all(
            operation.reserve_fraction < 1
            for operation in operations  # a delete is always tried
        ):
            for operation in operations:
                operation.set_error(_convert_error(self._storage_errors[-1]))
            return
        if (error := self._try_commit(operations)) is None:
            return
        if is_storage_error(error):
            self._storage_errors.append(error)
            if len(self._storage_errors) == 1 and truncate_wal(self._db):
                return self._commit_or_bisect(operations)
        if middle := len(operations) // 2:
            self._commit_or_bisect(operations[:middle])
            self._commit_or_bisect(operations[middle:])
            return
        if is_storage_error(error) and operations[0].reserve_fraction:
            with self._space.release_reserve(operations[0].reserve_fraction):
                error = self._try_commit(operations)
                truncate_wal(self._db)
        if error:
            operations[0].set_error(_convert_error(error))

    def _try_commit(self, operations: list[SQLiteOperation]) -> Exception | None:
        """Run one transaction. If it fails, roll it back and return the error."""
        try:
            self._set_synchronous(self._sync or any(operation.durable for operation in operations))
            self._db.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            if get_error_code(error) == sqlite3.SQLITE_BUSY:
                raise DatabaseLockedError from error
            return error
        try:
            self._apply_operations(operations)
            if (page_count := read_pragma(self._db, "page_count")) > self._page_count:
                self._space.extend_database(page_count * self._page_size)
            if self._is_synchronous:
                self._before_sync()
            self._db.commit()
        except Exception as error:
            self._tables.frames.invalidate_cache()
            with suppress(sqlite3.Error):
                self._db.rollback()
            return error
        self._page_count = page_count
        for operation in operations:
            operation.is_done = True
        return None

    def _apply_operations(self, operations: list[SQLiteOperation]) -> None:
        # Always first: it may reload the tails, which is incorrect in the middle of a write.
        accepted = iter(
            self._tables.frames.append_chunks(
                [operation.append for operation in operations if operation.append]
            )
        )
        for operation in operations:
            if operation.function is None:
                operation.result = next(accepted)
                continue
            try:
                operation.result, operation.error = operation.function(self._tables), None
            except TooLarge as error:  # raised before any change, so nothing needs a rollback
                operation.error = error

    def _set_synchronous(self, is_synchronous: bool) -> None:
        if is_synchronous != self._is_synchronous:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if is_synchronous else 'NORMAL'}")
            self._is_synchronous = is_synchronous
