"""Migrates layout 1 in place. Each step is an atomic compare-and-set, so any node can resume it."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import trio
from coredis.connection import TCPConnection
from coredis.exceptions import WrongTypeError

from trioflux.core.encoding import encode_json
from trioflux.core.errors import ConfigError
from trioflux.core.records import encode_session
from trioflux.stores.base import READ_BYTES, RECORD_BYTES
from trioflux.stores.migrations import migrate_message_v1, migrate_session_v1, migrate_turn_v1
from trioflux.stores.redis.encoding import encode_rank
from trioflux.stores.redis.server import FORMAT_VERSION, load_script, run_command

_MIGRATING = b"1 to 2"
_SESSION_PREFIX = b"trioflux:session:"
_SCAN_KEYS = 1000
# Concurrent steps share round trips and disk syncs.
_CONCURRENT_SESSIONS = 8
_MAX_LEASE_WAIT_MILLISECONDS = 60_000
_POLL_SECONDS = 0.1
_DAMAGE_WARNING = "session %r has a damaged record, left unchanged: %r"

logger = logging.getLogger("trioflux")


async def upgrade_layout(connection: TCPConnection, on_progress: Callable[[], None]) -> None:
    """Bring the database of `connection` to the current layout, calling `on_progress` per step.

    Raises `ConfigError` if the layout is unknown, or a node of release 0.1.0 is running.
    """
    migration = _Migration(connection, await load_script(connection, "migration"), on_progress)
    layout = await migration.fence_old_nodes()
    if layout == _MIGRATING:
        logger.warning("migrating the Redis store from layout 1 to layout %d", FORMAT_VERSION)
        await migration.migrate_database()
    elif layout != b"%d" % FORMAT_VERSION:
        raise ConfigError(
            f"its sessions are in layout {layout.decode(errors='replace')!r}, and this release"
            f" reads layout {FORMAT_VERSION}: upgrade trioflux"
        )


@attrs.frozen
class _Migration:
    connection: TCPConnection
    script: bytes
    on_progress: Callable[[], None]

    async def fence_old_nodes(self) -> bytes:
        """Wait until the leases of stopped 0.1.0 nodes expire, and return the stored layout."""
        first_lease_end = None
        while True:
            layout, *lease = await self._run_step("begin")
            if not lease:
                return bytes(layout)
            lease_end, now = lease
            first_lease_end = first_lease_end or lease_end
            if lease_end > first_lease_end or lease_end - now > _MAX_LEASE_WAIT_MILLISECONDS:
                raise ConfigError(
                    "a node of trioflux 0.1.0 holds a lease, so layout 1 cannot be migrated:"
                    " stop every 0.1.0 node, then start this one"
                )
            await trio.sleep(_POLL_SECONDS)

    async def migrate_database(self) -> None:
        cursor, options = b"0", ("MATCH", _SESSION_PREFIX + b"*", "COUNT", _SCAN_KEYS)
        while True:
            cursor, keys = await run_command(self.connection, b"SCAN", cursor, *options)
            self.on_progress()
            session_ids = iter([key.removeprefix(_SESSION_PREFIX) for key in keys])
            async with trio.open_nursery() as nursery:
                for _ in range(_CONCURRENT_SESSIONS):
                    nursery.start_soon(self._migrate_sessions, session_ids)
            if cursor == b"0":
                break
        await self._run_step("finish")

    async def _migrate_sessions(self, session_ids: Iterator[bytes]) -> None:
        for session_id in session_ids:
            try:
                while not await self._migrate_page(session_id):
                    pass
            except WrongTypeError:
                logger.warning("session %r has a key of the wrong type: not migrated", session_id)

    async def _migrate_page(self, session_id: bytes) -> bool:
        """Convert the session's next page. Returns whether the session is complete."""
        if not (page := await self._run_step("read", session_id, READ_BYTES)):
            return True
        first_message, first_turn, messages, turns, record, stopped_ids = page
        items = [_convert_record(migrate_message_v1, item, session_id) for item in messages]
        items += [_convert_record(migrate_turn_v1, item, session_id) for item in turns]
        is_last_page = record is not None
        fields = _convert_session(record, stopped_ids, session_id) if is_last_page else [b""] * 3
        header = (session_id, first_message, first_turn, len(messages), RECORD_BYTES)
        return bool(await self._run_step("write", *header, *fields, *items))

    async def _run_step(self, *arguments: bytes | str | int) -> Any:
        result = await run_command(self.connection, b"EVALSHA", self.script, 0, *arguments)
        self.on_progress()
        return result


def _convert_record(migrate: Callable[[bytes], bytes], encoded: bytes, session_id: bytes) -> bytes:
    try:
        return migrate(encoded)
    except Exception as error:  # a damaged record must not keep the other sessions from opening
        logger.warning(_DAMAGE_WARNING, session_id, error)
        return encoded


def _convert_session(encoded: bytes, stopped_ids: list[bytes], session_id: bytes) -> list[bytes]:
    """Return the session's record, control and update rank. Only the record if it is damaged."""
    try:
        record = migrate_session_v1(encoded, [id.decode() for id in stopped_ids])
    except Exception as error:
        logger.warning(_DAMAGE_WARNING, session_id, error)
        return [encoded or b"null", b"", b""]
    rank = encode_rank(record.updated_at, record.id).encode()
    return [encode_session(record), encode_json(record.control), rank]
