"""Disk space management that lets the SQLite store start and delete on a full disk.

A delete needs space in the WAL. A checkpoint frees the WAL, but only if the database file can take
its pages, so the file is extended before each commit that adds pages. A reserve file holds space
that only deletes, turn endings and start-up may use.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MAX_RESERVE_BYTES = 4 * 1024 * 1024
_RESERVE_STEP_BYTES = 32 * 1024
_STORAGE_ERROR_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


def get_error_code(error: BaseException) -> int:
    """Return the primary SQLite result code of `error`, or 0 if it has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_storage_error(error: BaseException | None) -> bool:
    """Return whether `error` means that the disk is full or failing."""
    if error is None:
        return False
    return isinstance(error, OSError) or get_error_code(error) in _STORAGE_ERROR_CODES


def read_pragma(db: sqlite3.Connection, name: str) -> int:
    """Return the value of the integer pragma `name`."""
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def truncate_wal(db: sqlite3.Connection) -> bool:
    """Checkpoint and empty the WAL. Return False if another connection or the disk prevents it."""
    try:
        return not read_pragma(db, "wal_checkpoint(TRUNCATE)")
    except sqlite3.OperationalError:
        return False


class DiskSpace:
    """The space of the database at `path`. Close it only after the database's connections.

    Closing any descriptor of a file releases all of the process's POSIX locks on that file.
    """

    def __init__(self, path: Path) -> None:
        self.wal_path = Path(f"{path}-wal")
        self._reserve_path = Path(f"{path}.reserve")
        self._reserve_bytes = min(_MAX_RESERVE_BYTES, shutil.disk_usage(path).total // 8)
        self._is_reserve_complete = False
        self.descriptor = os.open(path, os.O_RDWR)

    def close(self) -> None:
        os.close(self.descriptor)

    def extend_database(self, size: int) -> None:
        """Allocate the database file up to `size` bytes. Raises `OSError` if they do not fit."""
        current_size = os.fstat(self.descriptor).st_size
        # macOS has no such call, and its copy-on-write file system could not honour it.
        if size > current_size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptor, current_size, size - current_size)

    def fill_reserve(self) -> None:
        """Extend the reserve file to its full size, or as far as the disk allows."""
        if self._is_reserve_complete:
            return
        with suppress(OSError):
            self._reserve_path.touch(0o600)
            with self._reserve_path.open("ab", buffering=0) as file:
                block = os.urandom(_RESERVE_STEP_BYTES)  # a file system may compress zeros
                while file.tell() < self._reserve_bytes:
                    file.write(block)
            self._is_reserve_complete = True

    @contextmanager
    def release_reserve(self, fraction: float) -> Iterator[None]:
        """Make up to `fraction` of the full reserve available inside the block."""
        kept_bytes = int(self._reserve_bytes * (1 - fraction))
        self._is_reserve_complete = False
        with suppress(OSError):
            os.truncate(self._reserve_path, min(kept_bytes, self._reserve_path.stat().st_size))
        try:
            yield
        finally:
            self.fill_reserve()
