"""`trioflux store`."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Never

import attrs
import click
import trio
from tqdm import tqdm

from trioflux.core.errors import ConfigError, StoreError
from trioflux.core.records import SessionRecord
from trioflux.stores import SQLiteStore, Store, choose_store
from trioflux.stores.operations import delete_user, visit_sessions
from trioflux.stores.sqlite.backup import back_up_store, restore_store
from trioflux.stores.transfer import export_store, import_store
from trioflux.stores.transfer.format import read_header
from trioflux.web.settings import ENV_PREFIX, Settings

_file_argument = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
_store_option = click.option(
    "--store",
    "store_spec",
    metavar="FILE|URL",
    envvar=f"{ENV_PREFIX}_STORE",
    default=attrs.fields(Settings).store.default,
    show_default=True,
    show_envvar=True,
    help="The store. Backup and restore need a SQLite file.",
)


@click.group()
def store() -> None:
    """Back up, restore, export or import a store, list its sessions, or delete a user's data."""


@store.command("backup")
@_file_argument
@_store_option
def run_backup(file: Path, store_spec: str) -> None:
    """Write a snapshot of the store to FILE. A server may be running."""
    back_up_store(store_path := _get_sqlite_path(store_spec), file)
    click.echo(f"Backed up {store_path} to {file}")


@store.command("restore")
@_file_argument
@_store_option
def run_restore(file: Path, store_spec: str) -> None:
    """Replace the store with the backup FILE. Stop the server first."""
    restore_store(store_path := _get_sqlite_path(store_spec), file)
    click.echo(f"Restored {store_path} from {file}")


@store.command("export")
@click.argument(
    "file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), default="-"
)
@_store_option
def run_export(file: Path, store_spec: str) -> None:
    """Write all sessions and files to FILE or standard output. Stop the servers first."""
    chosen_store = _choose_existing_store(store_spec)
    with _show_progress("Exporting") as progress, _open_export(file) as output:
        session_count, file_count = trio.run(export_store, chosen_store, output, progress.update)
    click.echo(f"Exported sessions: {session_count}, files: {file_count}", err=True)


@store.command("import")
@click.argument("file", type=click.File("rb"), default="-")
@_store_option
def run_import(file: BinaryIO, store_spec: str) -> None:
    """Add the export in FILE or standard input to the store. Existing sessions are skipped."""
    if not (chosen_store := choose_store(store_spec)).is_persistent:
        raise ConfigError("import needs a persistent --store: a memory store ends with the command")
    with _show_progress("Importing") as progress:
        counts = trio.run(import_store, chosen_store, file, progress.update)
    summary = "Imported sessions: {}, files: {}. Skipped existing sessions: {}"
    click.echo(summary.format(*counts), err=True)


@store.command("delete-user")
@click.argument("user")
@_store_option
def run_delete_user(user: str, store_spec: str) -> None:
    """Delete all sessions and files of USER. With SQLite, stop the server first."""
    chosen_store = _choose_existing_store(store_spec)
    with _show_progress("Deleting") as progress:
        session_count, file_count = trio.run(delete_user, chosen_store, user, progress.update)
    click.echo(f"Deleted sessions: {session_count}, files: {file_count}")


@store.command("list")
@_store_option
def run_list(store_spec: str) -> None:
    """Print all users' sessions as JSON Lines. With SQLite, stop the server first."""
    trio.run(visit_sessions, _choose_existing_store(store_spec), _print_session)


@contextmanager
def _show_progress(description: str) -> Iterator["tqdm[Never]"]:
    """Yield a progress display, and report a failure of the store or of a file as one line."""
    try:
        with tqdm(desc=description, unit=" items", disable=None) as progress:
            yield progress
    except (StoreError, OSError) as error:
        raise click.ClickException(str(error)) from error


@contextmanager
def _open_export(path: Path) -> Iterator[BinaryIO]:
    """Yield standard output, or a file of mode 0600 that replaces `path` once it is complete."""
    if path == Path("-"):
        yield sys.stdout.buffer
        return
    if path.exists() and not _is_replaceable(path):
        raise ConfigError(f"{path} exists and is not an export: choose another FILE")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as directory:
        (temporary_path := Path(directory, path.name)).touch(0o600)
        with temporary_path.open("wb") as output:
            yield output
            os.fsync(output.fileno())
        temporary_path.replace(path)


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return read_header(file) is not None


def _print_session(record: SessionRecord) -> None:
    fields = {"id": record.id, "user": record.owner, "title": record.control.title}
    click.echo(json.dumps(fields | {"status": record.status, "updated_at": record.updated_at}))


def _choose_existing_store(store_spec: str) -> Store:
    chosen_store = choose_store(store_spec)
    if isinstance(chosen_store, SQLiteStore) and not chosen_store.path.exists():
        raise ConfigError(f"there is no store at {chosen_store.path}")
    return chosen_store


def _get_sqlite_path(store_spec: str) -> Path:
    if not isinstance(chosen_store := choose_store(store_spec), SQLiteStore):
        raise ConfigError(
            "backup and restore need --store to be a SQLite file: a memory store has no file,"
            " and PostgreSQL and Redis are backed up with their own tools"
        )
    return chosen_store.path
