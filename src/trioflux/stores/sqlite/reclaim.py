"""Erases deleted data from the SQLite file and shrinks it, in steps between other calls."""

import enum
import sqlite3
from collections.abc import Callable

from trioflux.stores.sqlite.purge import purge_deleted_rows
from trioflux.stores.sqlite.scrub import scrub_pages
from trioflux.stores.sqlite.space import DiskSpace, is_storage_error, read_pragma, truncate_wal
from trioflux.stores.sqlite.tables import Tables
from trioflux.stores.sqlite.transactions import Committer, DatabaseLockedError, SQLiteOperation

# The pages that one transaction purges or vacuums, normally and on a full disk.
_PURGE_PAGES = 256
_FULL_DISK_PURGE_PAGES = 8
_SCRUB_PAGES = 4096
# Page 1 holds the schema, and page 2 a pointer map.
_FIRST_DATA_PAGE = 3
# New frames soon reuse the pages of expired ones, so expiry leaves this many pages free.
_SPARE_PAGES = 1024


class Progress(enum.Enum):
    PURGING = enum.auto()
    # The rows are gone, the WAL is empty and the file has shrunk. Stale copies may remain.
    SCRUBBING = enum.auto()
    DONE = enum.auto()


class Reclaimer:
    """Its methods block, and run in the same thread as `committer`'s."""

    def __init__(
        self,
        db: sqlite3.Connection,
        space: DiskSpace,
        committer: Committer,
        before_sync: Callable[[], None],
    ) -> None:
        self._db = db
        self._space = space
        self._committer = committer
        self._before_sync = before_sync
        self._page_size = read_pragma(db, "page_size")
        # The scan is circular, so that frequent deletes cannot keep it from the end of the file.
        self._next_page = _FIRST_DATA_PAGE
        self._scrubbed_page_count = 0
        self._needs_scrub = True  # the last process may have exited during a scan

    def has_excess_free_pages(self) -> bool:
        """Return whether so much of the file is free that it should shrink."""
        free_page_count = read_pragma(self._db, "freelist_count")
        return free_page_count > max(_SPARE_PAGES, read_pragma(self._db, "page_count") // 4)

    def run_step(self) -> Progress:
        """Do a bounded amount of work. Whatever it raises, it can be retried later."""
        if self._purge_next_pages():
            return Progress.PURGING
        self._before_sync()
        if not truncate_wal(self._db):
            raise DatabaseLockedError
        if self._needs_scrub and read_pragma(self._db, "auto_vacuum") and self._scrub_next_pages():
            return Progress.SCRUBBING
        self._needs_scrub = False
        return Progress.DONE

    def _purge_next_pages(self) -> bool:
        operation = self._commit_purge(_PURGE_PAGES)
        if operation.error and is_storage_error(operation.error.__cause__):
            # Zeroing a large row needs as much space in the WAL. Vacuuming erases it too.
            self._db.execute("PRAGMA secure_delete = FAST")
            try:
                operation = self._commit_purge(_FULL_DISK_PURGE_PAGES)
            finally:
                self._db.execute("PRAGMA secure_delete = ON")
        if operation.error:
            raise operation.error
        return bool(operation.result)

    def _commit_purge(self, page_count: int) -> SQLiteOperation:
        def purge_pages(tables: Tables) -> bool:
            change_count = self._db.total_changes
            has_more = purge_deleted_rows(self._db, tables.frames, page_count * self._page_size)
            if self._db.total_changes != change_count:
                self._needs_scrub = True
                self._scrubbed_page_count = 0  # stale copies may now be behind the scan
            return has_more or self._vacuum_pages(page_count)

        self._committer.run_writes([operation := SQLiteOperation(purge_pages, reserve_fraction=1)])
        return operation

    def _vacuum_pages(self, page_count: int) -> bool:
        """Truncate the file by up to `page_count` free pages. Return whether more can follow."""
        free_page_count = read_pragma(self._db, "freelist_count")
        # Python steps a statement without result columns only once, which frees one page.
        for _ in range(min(page_count, free_page_count)):
            self._db.execute("PRAGMA incremental_vacuum(1)").close()
        if (remaining_count := read_pragma(self._db, "freelist_count")) < free_page_count:
            self._scrubbed_page_count = 0  # pages have moved
        return 0 < remaining_count < free_page_count

    def _scrub_next_pages(self) -> bool:
        """Scrub the next pages, and return whether more remain."""
        self._db.execute("BEGIN IMMEDIATE")
        try:
            if self._space.wal_path.stat().st_size:  # another program has written meanwhile
                raise DatabaseLockedError
            pages = range(_FIRST_DATA_PAGE, read_pragma(self._db, "page_count") + 1)
            if self._next_page not in pages or len(pages) <= _SCRUB_PAGES:
                self._next_page = pages.start
            step = range(self._next_page, min(self._next_page + _SCRUB_PAGES, pages.stop))
            scrub_pages(self._space.descriptor, self._page_size, step)
        finally:
            self._db.rollback()
            self._db.execute("PRAGMA shrink_memory")  # cached pages still have the stale copies
        self._next_page = step.stop
        self._scrubbed_page_count += len(step)
        return self._scrubbed_page_count < len(pages)
