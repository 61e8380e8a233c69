"""Migrates a SQLite file from format 1, which release 0.1.0 wrote."""

import logging
import sqlite3
from collections.abc import Callable
from functools import partial

from trioflux.core.records import SessionRecord
from trioflux.stores.base import RECORD_BYTES
from trioflux.stores.migrations import migrate_message_v1, migrate_session_v1, migrate_turn_v1
from trioflux.stores.sqlite.schema import FORMAT_VERSION, KEY_BITS, LAST_KEY, TABLES_FROM_FORMAT_2
from trioflux.stores.sqlite.session_writer import build_control_columns, build_record_columns

_BEGIN_MIGRATION = f"""
BEGIN IMMEDIATE;
UPDATE turns SET record = migrate_turn_v1(CAST(record AS BLOB));
UPDATE messages SET message = migrate_message_v1(CAST(message AS BLOB));
ALTER TABLE sessions RENAME TO sessions_v1;
{TABLES_FROM_FORMAT_2}
"""
_SELECT_SESSIONS = f"""SELECT number, id, owner, created_at, version, CAST(record AS BLOB), (
    SELECT {RECORD_BYTES} * (1 + count(*)) FROM turns WHERE session = number
) + (
    SELECT coalesce(sum(length(message)), 0) FROM messages
    WHERE key BETWEEN number << {KEY_BITS} AND (number << {KEY_BITS}) + {LAST_KEY}
) FROM sessions_v1"""
_FINAL_STATEMENTS = (
    """INSERT INTO owners
    SELECT owner, sum(quota_bytes) FROM sessions WHERE owner IS NOT NULL GROUP BY owner""",
    "DROP TABLE sessions_v1",
    "DROP TABLE stops",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

logger = logging.getLogger("trioflux")


def migrate_from_format_1(db: sqlite3.Connection) -> None:
    """Convert `db` to the current format, in one transaction. Damaged records stay as they are."""
    for migrate in (migrate_turn_v1, migrate_message_v1):
        db.create_function(migrate.__name__, 1, partial(_migrate_record, migrate))
    db.executescript(_BEGIN_MIGRATION)
    for number, id, owner, created_at, version, encoded, quota_bytes in db.execute(
        _SELECT_SESSIONS
    ):
        stops = db.execute("SELECT turn_id FROM stops WHERE session = ? ORDER BY rowid", (number,))
        try:
            record = migrate_session_v1(encoded, [turn_id for (turn_id,) in stops])
            overrides = {}
        except Exception as error:  # one damaged record must not keep the others from opening
            logger.warning("left the damaged record of session %r unchanged: %r", id, error)
            record = SessionRecord(id, owner or None, version, created_at, created_at)
            overrides = {"record": encoded}
        columns = {"number": number, "id": id, "owner": record.owner, "created_at": created_at}
        columns |= build_record_columns(record) | build_control_columns(record) | overrides
        query = f"INSERT INTO sessions (quota_bytes, {', '.join(columns)})"
        db.execute(f"{query} VALUES (?{', ?' * len(columns)})", (quota_bytes, *columns.values()))
    for statement in _FINAL_STATEMENTS:
        db.execute(statement)
    db.commit()


def _migrate_record(migrate: Callable[[bytes], bytes], encoded: bytes) -> bytes:
    try:
        return migrate(encoded)
    except Exception as error:
        logger.warning("%s left a damaged record unchanged: %r", migrate.__name__, error)
        return encoded
