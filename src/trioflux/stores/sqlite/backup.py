"""Backs up and restores a SQLite store."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from trioflux.core.errors import ConfigError
from trioflux.stores.sqlite.file import (
    check_header,
    connect_file,
    create_directory,
    lock_file,
    read_format,
    sync_path,
)
from trioflux.stores.sqlite.space import truncate_wal

_LOG_SUFFIXES = ("-wal", "-shm", "-journal")


def back_up_store(store_path: Path, backup_path: Path) -> None:
    """Write a snapshot of the store at `store_path`, which may be in use, to `backup_path`.

    An earlier backup there is replaced atomically. Raises `ConfigError` if `backup_path` is any
    other file, or if the store is missing or damaged.
    """
    store_path, backup_path = _resolve_paths(store_path, backup_path)
    try:
        if backup_path.exists():
            if _has_sibling(backup_path, ".lock", "-wal"):
                raise ConfigError(f"{backup_path} is a store, so a backup cannot replace it")
            check_header(backup_path)
        with _create_snapshot(store_path, "mode=rw", backup_path) as snapshot_path:
            snapshot_path.replace(backup_path)
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"cannot back up {store_path} to {backup_path}: {error}") from error


def restore_store(store_path: Path, backup_path: Path) -> None:
    """Replace the store at `store_path`, which may be missing or damaged, with `backup_path`.

    Raises `ConfigError`, leaving the store as it was, if it is in use or is another program's
    file, or if the backup is missing or damaged.
    """
    store_path, backup_path = _resolve_paths(store_path, backup_path)
    parameters = "mode=ro" if _has_sibling(backup_path, "-wal") else "immutable=1"
    try:
        if store_path.exists():
            try:
                check_header(store_path)
            except sqlite3.DatabaseError:
                if not _has_sibling(store_path, ".lock", "-wal"):  # it never was a store
                    raise
        create_directory(store_path.parent)
        with (
            lock_file(store_path),
            _create_snapshot(backup_path, parameters, store_path) as snapshot_path,
        ):
            if store_path.exists() and os.geteuid() == 0:  # the server may run as another user
                status = store_path.stat()
                os.chown(snapshot_path, status.st_uid, status.st_gid)
            _remove_logs(store_path)
            snapshot_path.replace(store_path)
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"cannot restore {store_path} from {backup_path}: {error}") from error


def _resolve_paths(store_path: Path, backup_path: Path) -> tuple[Path, Path]:
    store_path, backup_path = store_path.expanduser().resolve(), backup_path.expanduser().resolve()
    if str(backup_path) in (
        f"{store_path}{end}" for end in ("", ".lock", ".reserve", *_LOG_SUFFIXES)
    ):
        raise ConfigError(f"{backup_path} is one of the store's own files, not a backup")
    return store_path, backup_path


def _has_sibling(path: Path, *suffixes: str) -> bool:
    return any(Path(f"{path}{suffix}").exists() for suffix in suffixes)


@contextmanager
def _create_snapshot(source: Path, parameters: str, destination: Path) -> Iterator[Path]:
    """Yield a verified, synced copy of `source`, for the caller to rename to `destination`."""
    if not source.is_file():
        raise ConfigError(f"there is no file at {source}")
    create_directory(destination.parent)
    descriptor, name = tempfile.mkstemp(".partial", f"{destination.name}.", destination.parent)
    os.close(descriptor)
    snapshot_path = Path(name)
    try:
        with closing(connect_file(source, parameters)) as db:
            if not read_format(db, source):
                raise ConfigError(f"{source} is empty, not a trioflux store")
            # One read transaction, so a server's commits neither wait for it nor restart it.
            db.execute("VACUUM INTO ?", (name,))
        with closing(connect_file(snapshot_path, "immutable=1")) as db:
            if (problem := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise ConfigError(f"{source} is damaged: {problem}")
        sync_path(snapshot_path)
        yield snapshot_path
        sync_path(destination.parent)
    finally:
        snapshot_path.unlink(missing_ok=True)


def _remove_logs(store_path: Path) -> None:
    """Remove the WAL, which SQLite would otherwise apply to the restored file."""
    # After a checkpoint, the old store is complete if the process dies before the rename.
    with suppress(sqlite3.Error), closing(connect_file(store_path, "mode=rw")) as db:
        truncate_wal(db)
    for suffix in _LOG_SUFFIXES:
        Path(f"{store_path}{suffix}").unlink(missing_ok=True)
    sync_path(store_path.parent)
