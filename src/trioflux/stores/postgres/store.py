"""The `Store` on PostgreSQL. Writes are the SQL functions in `sql/`, and reads are queries."""

import logging
import math
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from trioflux.core.errors import ConfigError, StoreError
from trioflux.core.frames import Chunk
from trioflux.core.limits import Limits
from trioflux.core.messages import Message
from trioflux.core.records import (
    Change,
    FileRecord,
    SessionRecord,
    TurnRecord,
    decode_file,
    decode_message,
    decode_turn,
)
from trioflux.stores.base import (
    READ_BYTES,
    SWEEP_COUNT,
    SessionOrder,
    Store,
    StoreConfig,
    build_quota_error,
)
from trioflux.stores.encoding import decode_record
from trioflux.stores.postgres.client import PostgresClient
from trioflux.stores.postgres.connection import parse_url
from trioflux.stores.postgres.coordinator import PostgresCoordinator
from trioflux.stores.postgres.encoding import (
    SESSION_COLUMNS,
    compute_owner_key,
    decode_session_row,
    encode_change,
    encode_chunk,
    encode_file,
    encode_text,
)

T = TypeVar("T")

_MAX_PAGE_ROWS = 2048
_MAX_BIGINT = 2**63 - 1
_ORDER_COLUMNS = {"created": "created_at", "updated": "updated_at"}

logger = logging.getLogger("trioflux")


def _build_page_query(table: str, columns: str, key_column: str, condition: str) -> str:
    """Return a query for a session's first rows that meet `condition`, up to `READ_BYTES`."""
    return (
        f"SELECT {columns} FROM (SELECT *, sum(length(data)) OVER (ORDER BY {key_column})"
        f" - length(data) AS preceding_bytes FROM (SELECT * FROM trioflux.{table}"
        f" WHERE session_id = %s AND {condition} ORDER BY {key_column} LIMIT {_MAX_PAGE_ROWS}) rows"
        f") page WHERE preceding_bytes < {READ_BYTES} ORDER BY {key_column}"
    )


_MESSAGES_QUERY = _build_page_query("messages", "data", "index", "index >= %s AND index < %s")
_ENTRIES_QUERY = _build_page_query("entries", "key, data", "key", "key > %s")
_CHUNKS_QUERY = _build_page_query(
    "chunks", "first_id, last_id, data", "last_id", "last_id > %s AND last_id <= %s"
)
_ORPHANS_QUERY = " UNION ".join(
    f"SELECT id FROM trioflux.sessions WHERE {column} IS NOT NULL"
    f" AND {column} NOT IN (SELECT node FROM trioflux.leases WHERE node <> %s)"
    for column in ("running_node", "queue_node")
)


class PostgresStore(Store):
    """A store in PostgreSQL, which many nodes can share.

    Args:
        url: The database's `postgresql://` URL, with any of libpq's parameters.

    Raises:
        ConfigError: If `url` is malformed.
    """

    coordinator: PostgresCoordinator

    def __init__(self, url: str) -> None:
        self._parameters = parse_url(url)
        self.coordinator = PostgresCoordinator()
        self._client: PostgresClient
        self._limits: Limits
        self._node: str

    def open(self, config: StoreConfig) -> AbstractAsyncContextManager[object]:
        if hasattr(self, "_client") and self._client.is_open:
            raise ConfigError("this PostgresStore is open already: give each runtime its own")
        receive_notifications = self.coordinator.receive_notifications
        self._client = PostgresClient(self._parameters, config, receive_notifications)
        self.coordinator.bind(self._client, config)
        self._limits, self._node = config.limits, config.node
        return self._client.open()

    async def check_writable(self) -> None:
        await self._client.write_with_timeout({"name": "check_writable"})

    async def write(self, change: Change) -> bool:
        return await self._write_within_quota(encode_change(change, self._limits))

    async def append(self, session: SessionRecord, chunk: Chunk) -> bool:
        fields = encode_chunk(chunk)
        fields.update(name="append", id=encode_text(session.id), version=session.version.encode())
        return bool(await self._client.write(fields, is_exclusive=False))

    async def get_session(self, session_id: str) -> SessionRecord | None:
        query = f"SELECT {SESSION_COLUMNS} FROM trioflux.sessions WHERE id = %s"
        rows = await self._client.read(query, session_id)
        return decode_session_row(*rows[0]) if rows else None

    async def list_sessions(
        self,
        owner: str | None,
        limit: int,
        before: tuple[float, str] | None = None,
        order: SessionOrder = "created",
    ) -> list[SessionRecord]:
        column = _ORDER_COLUMNS[order]
        clauses = f"owner_key = %s AND ({column}, id) < (%s, %s) ORDER BY {column} DESC, id DESC"
        cursor = before or (math.inf, "")
        return await self._read_sessions(column, clauses, [compute_owner_key(owner)], cursor, limit)

    async def scan_sessions(
        self, limit: int, after: tuple[float, str] | None = None
    ) -> list[SessionRecord]:
        clauses = "(updated_at, id) > (%s, %s) ORDER BY updated_at, id"
        return await self._read_sessions("updated_at", clauses, [], after or (-math.inf, ""), limit)

    async def list_orphaned_sessions(self) -> list[str]:
        return [id.decode() for (id,) in await self._client.read(_ORPHANS_QUERY, *[self._node] * 2)]

    async def delete_session(self, session_id: str) -> None:
        await self._client.write({"name": "delete_session", "id": encode_text(session_id)})

    async def get_turn(self, session_id: str, turn_id: str) -> TurnRecord | None:
        query = "SELECT record FROM trioflux.turns WHERE session_id = %s AND id = %s"
        return await self._read_value(decode_turn, query, session_id, turn_id)

    async def find_turn_by_event_id(self, session_id: str, event_id: int) -> TurnRecord | None:
        query = (
            "SELECT record FROM trioflux.turns WHERE session_id = %s AND first_id <= %s"
            " ORDER BY first_id DESC LIMIT 1"
        )
        return await self._read_value(decode_turn, query, session_id, min(event_id, _MAX_BIGINT))

    async def list_messages(self, session_id: str, start: int, stop: int) -> list[Message]:
        rows = await self._client.read(_MESSAGES_QUERY, session_id, start, stop)
        return [decode_record(decode_message, encoded) for (encoded,) in rows]

    async def get_entry(self, session_id: str, key: str) -> bytes | None:
        query = "SELECT data FROM trioflux.entries WHERE session_id = %s AND key = %s"
        return await self._read_value(bytes, query, session_id, key)

    async def list_entries(self, session_id: str, after: str = "") -> list[tuple[str, bytes]]:
        rows = await self._client.read(_ENTRIES_QUERY, session_id, after)
        return [(key.decode(errors="surrogatepass"), data) for key, data in rows]

    async def read_chunks(self, session_id: str, after: int, until: int) -> list[Chunk]:
        rows = await self._client.read(_CHUNKS_QUERY, session_id, after, until)
        return [Chunk(*row) for row in rows]

    async def delete_expired_frames(
        self, now: float, keep: Collection[tuple[str, str]]
    ) -> float | None:
        return await self._run_sweep(
            "delete_expired_frames",
            now,
            keep=[[encode_text(id) for id in ids] for ids in keep],
            grace_seconds=self._client.lease.sweep_grace_seconds,
        )

    async def write_file(self, record: FileRecord, part: bytes | None = None) -> None:
        await self._write_within_quota(encode_file(record, part, self._limits))

    async def get_file(self, file_id: str) -> FileRecord | None:
        query = "SELECT record FROM trioflux.files WHERE id = %s"
        return await self._read_value(decode_file, query, file_id)

    async def read_file_part(self, file_id: str, index: int) -> bytes | None:
        query = "SELECT data FROM trioflux.file_parts WHERE file_id = %s AND index = %s"
        return await self._read_value(bytes, query, file_id, index)

    async def list_files(self, owner: str | None, limit: int, after: str = "") -> list[FileRecord]:
        query = "SELECT record FROM trioflux.files WHERE owner_key = %s AND id > %s ORDER BY id"
        rows = await self._client.read(f"{query} LIMIT %s", compute_owner_key(owner), after, limit)
        return [decode_record(decode_file, encoded) for (encoded,) in rows]

    async def delete_file(self, file_id: str) -> None:
        await self._client.write({"name": "delete_file", "id": encode_text(file_id)})

    async def delete_expired_files(self, now: float) -> float | None:
        return await self._run_sweep("delete_expired_files", now)

    async def _write_within_quota(self, fields: dict[str, object]) -> bool:
        result = await self._client.write(fields)
        if result in ("SESSION_QUOTA", "USER_QUOTA"):
            raise build_quota_error(self._limits, is_user_quota=result == "USER_QUOTA")
        return bool(result == "APPLIED")

    async def _run_sweep(self, name: str, now: float, **fields: object) -> float | None:
        fields.update(name=name, now=repr(now), count=SWEEP_COUNT)
        due_at = await self._client.write(fields)
        return None if due_at is None else float(due_at)

    async def _read_value(
        self, decode: Callable[[bytes], T], query: str, *parameters: object
    ) -> T | None:
        rows = await self._client.read(query, *parameters)
        return decode_record(decode, rows[0][0]) if rows else None

    async def _read_sessions(
        self, column: str, clauses: str, parameters: list[object], cursor: Any, limit: int
    ) -> list[SessionRecord]:
        """Read from `cursor`, a value of (`column`, id), until `limit` sessions are undamaged."""
        query = f"SELECT {column}, id, {SESSION_COLUMNS} FROM trioflux.sessions WHERE {clauses}"
        records: list[SessionRecord] = []
        while (count := limit - len(records)) > 0:
            rows = await self._client.read(f"{query} LIMIT %s", *parameters, *cursor, count)
            for row in rows:
                cursor = row[:2]
                try:
                    records.append(decode_session_row(*row[2:]))
                except StoreError as error:
                    logger.warning("a listing omits session %r: %s", row[1].decode(), error)
            if len(rows) < count:
                break
        return records
