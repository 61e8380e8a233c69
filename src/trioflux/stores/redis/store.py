"""The `Store` on Redis. Each method runs the Lua operation of the same name in `scripts/`."""

import logging
import math
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager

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
from trioflux.stores.redis.connection import RedisConnection
from trioflux.stores.redis.coordinator import RedisCoordinator
from trioflux.stores.redis.encoding import (
    decode_session_result,
    encode_change,
    encode_chunk,
    encode_file,
    encode_rank,
)
from trioflux.stores.redis.lease import Lease
from trioflux.stores.redis.server import Server

logger = logging.getLogger("trioflux")


class RedisStore(Store):
    """A store in Redis or Valkey, which many nodes can share.

    Args:
        url: The server's `redis://` or `rediss://` URL.
        allow_forgetful: Accept a server that cannot confirm a disk sync, or that evicts keys.

    Raises:
        ConfigError: If `url` is malformed.
    """

    coordinator: RedisCoordinator

    def __init__(self, url: str, *, allow_forgetful: bool = False) -> None:
        self._server = Server.parse_url(url)
        self.coordinator = RedisCoordinator(self._server.db)
        self._allow_forgetful = allow_forgetful
        self._connection: RedisConnection
        self._limits: Limits

    def open(self, config: StoreConfig) -> AbstractAsyncContextManager[object]:
        if hasattr(self, "_connection") and self._connection.is_open:
            raise ConfigError("this RedisStore is open already: give each runtime its own")
        self._connection = RedisConnection(
            self._server,
            Lease(config),
            self.coordinator.receive_notifications,
            allow_forgetful=self._allow_forgetful,
        )
        self.coordinator.bind(self._connection, config)
        self._limits = config.limits
        return self._connection.open()

    async def check_writable(self) -> None:
        await self._connection.call_with_timeout("check_writable")

    async def write(self, change: Change) -> bool:
        fields = encode_change(change, self._limits)
        result = await self._connection.call(
            "write", change.session.id, fields, durable=change.durable
        )
        self._raise_quota_error(result)
        return bool(result == b"APPLIED")

    async def append(self, session: SessionRecord, chunk: Chunk) -> bool:
        return bool(
            await self._connection.call("append", session.id, session.version, *encode_chunk(chunk))
        )

    async def get_session(self, session_id: str) -> SessionRecord | None:
        result = await self._connection.call("get_session", session_id)
        return decode_session_result(*result) if result else None

    async def list_sessions(
        self,
        owner: str | None,
        limit: int,
        before: tuple[float, str] | None = None,
        order: SessionOrder = "created",
    ) -> list[SessionRecord]:
        rank = encode_rank(*before or (math.inf, ""))
        return await self._read_sessions(("list_sessions", owner or "", order), rank, limit)

    async def scan_sessions(
        self, limit: int, after: tuple[float, str] | None = None
    ) -> list[SessionRecord]:
        return await self._read_sessions(("scan_sessions",), encode_rank(*after or (0, "")), limit)

    async def list_orphaned_sessions(self) -> list[str]:
        return [id.decode() for id in await self._connection.call("list_orphaned_sessions")]

    async def delete_session(self, session_id: str) -> None:
        await self._connection.call("delete_session", session_id)

    async def get_turn(self, session_id: str, turn_id: str) -> TurnRecord | None:
        encoded = await self._connection.call("get_turn", session_id, turn_id)
        return decode_record(decode_turn, encoded) if encoded else None

    async def find_turn_by_event_id(self, session_id: str, event_id: int) -> TurnRecord | None:
        encoded = await self._connection.call("find_turn_by_event_id", session_id, event_id)
        return decode_record(decode_turn, encoded) if encoded else None

    async def list_messages(self, session_id: str, start: int, stop: int) -> list[Message]:
        page = await self._connection.call("list_messages", session_id, start, stop, READ_BYTES)
        return [decode_record(decode_message, encoded) for encoded in page]

    async def get_entry(self, session_id: str, key: str) -> bytes | None:
        value: bytes | None = await self._connection.call("get_entry", session_id, key)
        return value

    async def list_entries(self, session_id: str, after: str = "") -> list[tuple[str, bytes]]:
        page = await self._connection.call("list_entries", session_id, after, READ_BYTES)
        return [(key.decode(), value) for key, value in page]

    async def read_chunks(self, session_id: str, after: int, until: int) -> list[Chunk]:
        stream_ids = f"{after}-0", f"{until}-0"
        page = await self._connection.call("read_chunks", session_id, *stream_ids, READ_BYTES)
        return [Chunk(*fields) for fields in page]

    async def delete_expired_frames(
        self, now: float, keep: Collection[tuple[str, str]]
    ) -> float | None:
        grace_seconds = self._connection.lease.sweep_grace_seconds
        arguments = now, [*map("\n".join, keep)], grace_seconds, SWEEP_COUNT
        due_at = await self._connection.call("delete_expired_frames", *arguments)
        return float(due_at) if due_at else None

    async def write_file(self, record: FileRecord, part: bytes | None = None) -> None:
        fields = encode_file(record, part, self._limits)
        self._raise_quota_error(await self._connection.call("write_file", record.id, fields))

    async def get_file(self, file_id: str) -> FileRecord | None:
        encoded = await self._connection.call("get_file", file_id)
        return decode_record(decode_file, encoded) if encoded else None

    async def read_file_part(self, file_id: str, index: int) -> bytes | None:
        part: bytes | None = await self._connection.call("read_file_part", file_id, index)
        return part

    async def list_files(self, owner: str | None, limit: int, after: str = "") -> list[FileRecord]:
        page = await self._connection.call("list_files", owner or "", limit, after)
        return [decode_record(decode_file, encoded) for encoded in page]

    async def delete_file(self, file_id: str) -> None:
        await self._connection.call("delete_file", file_id)

    async def delete_expired_files(self, now: float) -> float | None:
        due_at = await self._connection.call("delete_expired_files", now, SWEEP_COUNT)
        return float(due_at) if due_at else None

    def _raise_quota_error(self, result: bytes) -> None:
        if result in (b"SESSION_QUOTA", b"USER_QUOTA"):
            raise build_quota_error(self._limits, is_user_quota=result == b"USER_QUOTA")

    async def _read_sessions(
        self, operation: tuple[str, ...], rank: str, limit: int
    ) -> list[SessionRecord]:
        """Repeat a paged `operation` from `rank` until it has `limit` undamaged sessions."""
        records: list[SessionRecord] = []
        while rank and (count := limit - len(records)) > 0:
            page, last_rank = await self._connection.call(*operation, rank, count, READ_BYTES)
            rank = last_rank.decode() if last_rank else ""
            for fields in page:
                try:
                    records.append(decode_session_result(*fields))
                except StoreError as error:
                    logger.warning("%s omits a session: %s", operation[0], error)
        return records
