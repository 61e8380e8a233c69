"""Writes the contents of an export to a store."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import attrs

from trioflux.core.errors import ConfigError, StoreError
from trioflux.core.frames import Chunk
from trioflux.core.messages import Message
from trioflux.core.records import Change, FileRecord, SessionControl, SessionRecord
from trioflux.core.requests import generate_id
from trioflux.stores import SQLiteStore, Store, StoreSpec
from trioflux.stores.operations import open_store
from trioflux.stores.sqlite.schema import LAST_KEY
from trioflux.stores.transfer import format as items
from trioflux.stores.transfer.format import PARTIAL_VERSION_PREFIX, ExportReader

# A file is unreferenced until its sessions are imported, and must not expire before then.
_FILE_GRACE_SECONDS = 24 * 3600


async def import_store(
    spec: StoreSpec, source: BinaryIO, on_progress: Callable[[], object] = lambda: None
) -> tuple[int, int, int]:
    """Add the sessions and files of the export `source` to the store `spec`.

    Those that exist are left unchanged, and those that an interrupted import left incomplete are
    written again. `on_progress` is called after each session and file.

    Returns the numbers of imported sessions, imported files and skipped sessions.
    Raises `ConfigError` if `source` is not a complete export, `StoreError` or `OSError`.
    """
    reader, session_count, file_count, skipped_count = ExportReader(source), 0, 0, 0
    await reader.require_header()
    async with open_store(spec) as store:
        while not isinstance(item := await reader.read_item(), items.End):
            if isinstance(item, items.FileStart):
                file_count += await _import_file(store, reader, item.record)
            elif not isinstance(item, items.SessionStart):
                raise reader.build_error("expected a session or a file")
            elif await _import_session(store, reader, item.record):
                session_count += 1
            else:
                skipped_count += 1
            on_progress()
        if item.session_count != session_count + skipped_count:
            raise reader.build_error(f"expected {item.session_count} sessions before this line")
    return session_count, file_count, skipped_count


async def _import_file(store: Store, reader: ExportReader, record: FileRecord) -> bool:
    stored = await store.get_file(record.id)
    is_needed = stored is None or (not stored.is_complete and stored.owner == record.owner)
    expires_at = max(record.expires_at, time.time() + _FILE_GRACE_SECONDS)
    record, part_count = attrs.evolve(record, expires_at=expires_at), 0
    while isinstance(item := await reader.read_item(), items.FilePart):
        part_count += 1
        if is_needed:
            partial = attrs.evolve(record, part_count=part_count, is_complete=False)
            await store.write_file(partial, item.data)
    if not isinstance(item, items.FileEnd) or part_count != record.part_count:
        raise reader.build_error(f"expected {record.part_count} parts of file {record.id!r}")
    if is_needed:
        await store.write_file(record)
    return is_needed


async def _import_session(store: Store, reader: ExportReader, record: SessionRecord) -> bool:
    if stored := await store.get_session(record.id):
        if not stored.version.startswith(PARTIAL_VERSION_PREFIX):
            while not isinstance(await reader.read_item(), items.SessionEnd):
                pass
            return False
        await store.delete_session(record.id)  # it has no file references yet
    if isinstance(store, SQLiteStore) and record.last_id >= LAST_KEY:
        raise ConfigError(
            f"session {record.id!r} has skipped to frame id {record.last_id}, and SQLite's limit"
            f" is {LAST_KEY}: import into PostgreSQL or Redis"
        )
    session = _PartialSession(store, record)
    await session.create()
    while not isinstance(item := await reader.read_item(), items.SessionEnd):
        match item:
            case items.Messages():
                await session.update(messages=item.messages)
            case items.Entries():
                await session.update(entries=item.entries)
            case items.Frames():
                await session.skip_ids(item.first_id - 1)
                await session.update(chunk=item.to_chunk())
            case items.PastTurn():
                await session.skip_ids(item.record.last_id or 0)
                await session.update(turn=item.record)
            case _:
                raise reader.build_error(f"expected the rest of session {record.id!r}")
    if session.record.message_count != record.message_count:
        raise reader.build_error(f"expected {record.message_count} messages in {record.id!r}")
    await session.finish(record, item.file_ids)
    return True


class _PartialSession:
    """A session that is written in bounded steps. Its version marks it until the last one."""

    def __init__(self, store: Store, exported: SessionRecord) -> None:
        self._store = store
        self.record = SessionRecord(
            exported.id,
            exported.owner,
            PARTIAL_VERSION_PREFIX + generate_id(),
            exported.created_at,
            exported.updated_at,
            SessionControl(generate_id()),
        )

    async def create(self) -> None:
        await self._write(Change(session=self.record))

    async def update(
        self,
        *,
        messages: Sequence[Message] = (),
        entries: Mapping[str, bytes] | None = None,
        chunk: Chunk | None = None,
        **fields: Any,
    ) -> None:
        session = attrs.evolve(
            self.record,
            version=PARTIAL_VERSION_PREFIX + generate_id(),
            message_count=self.record.message_count + len(messages),
            last_id=chunk.last_id if chunk else self.record.last_id,
            **fields,
        )
        change = Change(session=session, messages=messages, entries=entries or {}, chunk=chunk)
        await self._write(attrs.evolve(change, expected_version=self.record.version))

    async def skip_ids(self, last_id: int) -> None:
        """Advance to `last_id` past expired or lost frames. Only a chunk can do so in a `Store`."""
        if last_id > self.record.last_id:
            await self.update(chunk=Chunk(self.record.last_id + 1, last_id, b""))

    async def finish(self, exported: SessionRecord, file_ids: Sequence[str]) -> None:
        await self.skip_ids(exported.last_id)
        change = Change(
            session=exported,
            expected_version=self.record.version,
            expected_control_version=self.record.control.version,
            file_ids=file_ids,
        )
        await self._write(change)

    async def _write(self, change: Change) -> None:
        if not await self._store.write(change):
            raise StoreError(
                f"session {self.record.id!r} changed during the import:"
                " stop the servers and repeat it"
            )
        self.record = change.session
