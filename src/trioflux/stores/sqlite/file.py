"""Opens the SQLite file: checks its format, locks it, and creates or migrates its tables."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from trioflux.core.errors import ConfigError
from trioflux.stores.sqlite.migration import migrate_from_format_1
from trioflux.stores.sqlite.schema import APPLICATION_ID, FORMAT_VERSION, create_schema
from trioflux.stores.sqlite.space import (
    DiskSpace,
    get_error_code,
    is_storage_error,
    read_pragma,
    truncate_wal,
)

# How long a write waits for another program's lock.
LOCK_TIMEOUT_SECONDS = 30.0
# Once the store is open, its thread also serves reads, so it retries instead of blocking.
_BUSY_TIMEOUT_MILLISECONDS = 5
_WAL_SIZE_LIMIT = 64 * 1024 * 1024

logger = logging.getLogger("trioflux")


@contextmanager
def open_file(path: Path) -> Iterator[tuple[sqlite3.Connection, DiskSpace]]:
    """Create or migrate the store at `path`, and lock it against other processes.

    Raises `ConfigError` if the file is in use, foreign, of a newer format or unusable.
    """
    path = path.expanduser().resolve()
    with ExitStack() as stack:
        try:
            if not path.exists():
                create_directory(path.parent)
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
                sync_path(path.parent)
            check_header(path)  # before anything is created beside another program's file
            stack.enter_context(lock_file(path))
            space = stack.enter_context(closing(DiskSpace(path)))
            try:
                db = _connect(path)
            except sqlite3.Error as error:
                if not is_storage_error(error):
                    raise
                with space.release_reserve(1):
                    db = _connect(path)
            stack.enter_context(closing(db))
            space.fill_reserve()
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot use {path} as the store: {error}") from error
        yield db, space


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold the lock of the store at `path`. Raises `ConfigError` if another process has it."""
    import filelock  # here, because its older versions import asyncio, which is slow to load

    lock = filelock.FileLock(f"{path}.lock", mode=0o600, thread_local=False)
    try:
        held_lock = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ConfigError(
            f"{path} is in use by another trioflux process. One process owns a SQLite file:"
            " stop that process, use another store, or share a Postgres or Redis store"
        ) from None
    with held_lock:
        yield


def connect_file(path: Path, parameters: str) -> sqlite3.Connection:
    """Connect in autocommit mode to the absolute `path`, with SQLite's URI `parameters`."""
    return sqlite3.connect(
        f"{path.as_uri()}?{parameters}",
        uri=True,
        isolation_level=None,
        check_same_thread=False,
        timeout=LOCK_TIMEOUT_SECONDS,
    )


def check_header(path: Path) -> None:
    """Raise `ConfigError` if `path` is foreign or newer. Creates and changes no file."""
    try:
        with closing(connect_file(path, "immutable=1")) as db:
            read_format(db, path)
    except sqlite3.DatabaseError as error:
        # `immutable` ignores the WAL and the rollback journal. After an interrupted checkpoint
        # or commit, the database is consistent only together with them.
        has_log = Path(f"{path}-wal").exists() or Path(f"{path}-journal").exists()
        if not (has_log and get_error_code(error) == sqlite3.SQLITE_CORRUPT):
            raise


def read_format(db: sqlite3.Connection, path: Path) -> int:
    """Return the format of `db`, or 0 if it is empty. Raises `ConfigError` if foreign or newer."""
    application_id = read_pragma(db, "application_id")
    if application_id == 0 and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        return 0
    if application_id != APPLICATION_ID:
        raise ConfigError(f"{path} is another program's database, not a trioflux store")
    if (version := read_pragma(db, "user_version")) > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format {version}, from a newer trioflux; this one reads {FORMAT_VERSION}"
        )
    return version


def create_directory(directory: Path) -> None:
    """Create `directory` and its missing parents, and sync each new directory entry."""
    if not directory.exists():
        create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_path(directory.parent)


def sync_path(path: Path) -> None:
    """Sync a directory, or a file to which this process has no SQLite connection."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _connect(path: Path) -> sqlite3.Connection:
    if Path(f"{path}-wal").exists():  # a writable connection would checkpoint a refused file
        with closing(connect_file(path, "mode=ro")) as db:
            read_format(db, path)
    db = connect_file(path, "mode=rw")
    try:
        version = read_format(db, path)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS, fsync leaves data in the drive's cache
        db.execute("PRAGMA secure_delete = ON")
        if version == 0:
            path.chmod(0o600)
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            create_schema(db)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute(f"PRAGMA journal_size_limit = {_WAL_SIZE_LIMIT}")
        if version == 1:
            logger.info("migrating %s from format 1 to format %d", path, FORMAT_VERSION)
            migrate_from_format_1(db)
        if not read_pragma(db, "auto_vacuum"):
            _enable_auto_vacuum(db, path)
        db.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MILLISECONDS}")
        truncate_wal(db)  # also syncs a commit that a killed process wrote but did not sync
    except BaseException:
        db.close()
        raise
    return db


def _enable_auto_vacuum(db: sqlite3.Connection, path: Path) -> None:
    """Rebuild a file from format 1, atomically. This also erases the text that it had deleted."""
    try:
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("VACUUM")
    except sqlite3.OperationalError as error:
        logger.warning("%s cannot shrink until a later start rebuilds it: %s", path, error)
