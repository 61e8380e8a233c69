"""Uploaded files."""

import hashlib
import re
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from typing import Self

import attrs
import trio

from trioflux.core.encoding import encode_json, replace_surrogates
from trioflux.core.errors import InvalidRequest, NotFound, StoreError, TooLarge
from trioflux.core.files import FILE_ID_PREFIX, File, FileInfo, is_file_id
from trioflux.core.records import FileRecord
from trioflux.core.requests import generate_id, is_valid_id, validate_user
from trioflux.runtime.retention import RetentionSweeper
from trioflux.stores.base import READ_BYTES, Store

UNUSED_FILE_SECONDS = 24 * 60 * 60
_MAX_NAME_LENGTH = 255
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w!#$&^.+-]{0,126}/[a-z0-9][\w!#$&^.+-]{0,126}", re.ASCII)


@attrs.frozen
class Files:
    """A runtime's files. Each belongs to a `user`, and is `NotFound` for any other.

    A file lasts as long as a session refers to it, or for 24 hours if none ever does.
    """

    _store: Store
    _max_file_bytes: int
    _retention: RetentionSweeper

    async def upload(
        self,
        data: bytes | AsyncIterable[bytes],
        *,
        name: str = "",
        media_type: str = "application/octet-stream",
        user: str | None = None,
        deduplicate: bool = False,
    ) -> FileInfo:
        """Store a file, and return its description.

        Args:
            data: The bytes, or an async iterable that is stored as it arrives.
            name: The file's name.
            media_type: Its type, such as `image/png`. Parameters are dropped.
            user: Its owner.
            deduplicate: Store equal `bytes` with the same name and type once, under one id.

        Raises:
            InvalidRequest: `name` or `media_type` is invalid.
            TooLarge: It is over `max_file_bytes`, or the user would be over `max_user_bytes`.
        """
        fields = validate_user(user), _validate_name(name), _validate_media_type(media_type)
        id = generate_id()
        if deduplicate and isinstance(data, bytes):
            digest = hashlib.sha256(encode_json(fields))
            await trio.to_thread.run_sync(digest.update, data)
            id = digest.hexdigest()[:32]
        expires_at = self._retention.get_time() + UNUSED_FILE_SECONDS
        record = FileRecord(FILE_ID_PREFIX + id, *fields, expires_at)
        existing = await self._store.get_file(record.id) if deduplicate else None
        self._retention.schedule_sweep(expires_at)
        if existing and existing.is_complete:
            if existing.expires_at < expires_at - UNUSED_FILE_SECONDS / 2:
                await self._store.write_file(attrs.evolve(existing, expires_at=expires_at))
            return _describe(existing)
        try:
            return _describe(await self._write_parts(record, data, is_shared=deduplicate))
        except BaseException:
            if not deduplicate:  # or another request may be writing the same file
                with trio.move_on_after(5, shield=True), suppress(StoreError):
                    await self._store.delete_file(record.id)
            raise

    async def get_info(self, file_id: str, *, user: str | None = None) -> FileInfo:
        """Return the description of a file."""
        return _describe(await self._get_record(file_id, user))

    async def get_parts(self, file_id: str, *, user: str | None = None) -> AsyncIterator[bytes]:
        """Return an iterator over a file's bytes, which holds one part at a time."""
        return _Parts(self._store, await self._get_record(file_id, user))

    async def read(self, file_id: str, *, user: str | None = None) -> File:
        """Return a whole file."""
        record = await self._get_record(file_id, user)
        parts = [part async for part in _Parts(self._store, record)]
        return File.create(_describe(record), b"".join(parts))

    async def delete(self, file_id: str, *, user: str | None = None) -> None:
        """Remove a file, even if messages refer to it."""
        await self._store.delete_file((await self._get_record(file_id, user)).id)

    async def _get_record(self, file_id: str, user: str | None) -> FileRecord:
        is_valid = is_valid_id(file_id) and is_file_id(file_id)
        record = await self._store.get_file(file_id) if is_valid else None
        if record is None or record.owner != user or not record.is_complete:
            raise NotFound(f"no such file: {file_id!r:.80}")
        return record

    async def _write_parts(
        self, record: FileRecord, data: bytes | AsyncIterable[bytes], *, is_shared: bool
    ) -> FileRecord:
        buffer = bytearray()

        async def write(chunk: bytes, *, is_last: bool) -> None:
            nonlocal record
            if record.size + len(buffer) + len(chunk) > self._max_file_bytes:
                raise TooLarge(f"the file is larger than max_file_bytes ({self._max_file_bytes})")
            buffer.extend(chunk)
            while len(buffer) >= READ_BYTES or (is_last and buffer):
                part = bytes(buffer[:READ_BYTES])
                del buffer[:READ_BYTES]
                size, count = record.size + len(part), record.part_count + 1
                record = attrs.evolve(record, size=size, part_count=count)
                stored = await self._store.get_file(record.id) if is_shared else None
                if not (stored and stored.part_count >= count):
                    await self._store.write_file(record, part)

        if isinstance(data, bytes | bytearray):
            for start in range(0, len(data), READ_BYTES):
                await write(data[start : start + READ_BYTES], is_last=False)
        else:
            async for chunk in data:
                await write(chunk, is_last=False)
        await write(b"", is_last=True)
        await self._store.write_file(record := attrs.evolve(record, is_complete=True))
        return record


@attrs.define
class _Parts:
    _store: Store
    _record: FileRecord
    _index: int = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._index == self._record.part_count:
            raise StopAsyncIteration
        if (part := await self._store.read_file_part(self._record.id, self._index)) is None:
            raise NotFound(f"the file {self._record.id!r} was deleted while it was being read")
        self._index += 1
        return part


def _describe(record: FileRecord) -> FileInfo:
    return FileInfo(record.id, record.name, record.media_type, record.size)


def _validate_name(name: str) -> str:
    if not isinstance(name, str) or len(name) > _MAX_NAME_LENGTH:
        raise InvalidRequest(f"name must be text of at most {_MAX_NAME_LENGTH} characters")
    return re.sub(r"[\x00-\x1f\x7f]", " ", replace_surrogates(name)).strip()


def _validate_media_type(media_type: str) -> str:
    essence = str(media_type).partition(";")[0].strip().lower() or "application/octet-stream"
    if not _MEDIA_TYPE.fullmatch(essence):
        raise InvalidRequest(f"media_type must be of the form image/png, not {media_type!r:.80}")
    return essence
