"""Applies a `Change` to the tables, and deletes sessions."""

import sqlite3
from functools import cache
from typing import NamedTuple

from trioflux.core.encoding import encode_json
from trioflux.core.records import Change, SessionRecord, TurnRecord, encode_message, encode_session
from trioflux.stores.base import RECORD_BYTES
from trioflux.stores.sqlite.frames import FrameTables
from trioflux.stores.sqlite.quotas import Quotas
from trioflux.stores.sqlite.schema import KEY_BITS, LAST_KEY, NEXT_SESSION_NUMBER
from trioflux.stores.sqlite.uploads import FileTables


class _StoredSession(NamedTuple):
    """The columns of `sessions` that a write needs. The defaults describe a missing session."""

    number: int = 0
    version: str | None = None
    control_version: str | None = None
    last_id: int = 0
    message_count: int = 0
    turn_id: str | None = None
    updated_at: float = 0
    running_node: str | None = None
    queue_node: str | None = None
    quota_bytes: int = 0


_SELECT_SESSION = f"SELECT {', '.join(_StoredSession._fields)} FROM sessions WHERE id = ?"
_INDEXED_COLUMNS = ("updated_at", "running_node", "queue_node")


def build_record_columns(record: SessionRecord) -> dict[str, object]:
    """Return the columns of `sessions` that a write of the record sets."""
    return {
        "version": record.version,
        "last_id": record.last_id,
        "message_count": record.message_count,
        "turn_id": record.turn and record.turn.id,
        "updated_at": record.updated_at,
        "running_node": record.running_node,
        "record": encode_session(record),
    }


def build_control_columns(record: SessionRecord) -> dict[str, object]:
    """Return the columns of `sessions` that a write of the control sets."""
    return {
        "control_version": record.control.version,
        "queue_node": record.control.queue_node,
        "control": encode_json(record.control),
    }


class SessionWriter:
    def __init__(
        self, db: sqlite3.Connection, frames: FrameTables, files: FileTables, quotas: Quotas
    ) -> None:
        self._db = db
        self._frames = frames
        self._files = files
        self._quotas = quotas

    def write(self, change: Change) -> bool:
        """Implement `Store.write`. `TooLarge` is raised before any row changes."""
        record, writes_record = change.session, change.writes_record
        stored = _StoredSession(*self._db.execute(_SELECT_SESSION, (record.id,)).fetchone() or ())
        if writes_record:
            if stored.version == record.version:
                return True
            if stored.version != change.expected_version or (
                stored.number
                and self._frames.get_last_id(record.id, stored.last_id) != change.expected_last_id
            ):
                return False
        elif stored.control_version == record.control.version:
            return True
        if change.expected_control_version not in (None, stored.control_version):
            return False

        messages = [encode_message(message) for message in change.messages]
        growth = self._compute_growth(change, stored, messages)
        if change.checks_quota:
            self._quotas.require_capacity(record.owner, stored.quota_bytes + growth, growth)
        number = self._write_session_row(change, stored, stored.quota_bytes + growth)
        self._quotas.add_bytes(record.owner, growth)
        if writes_record:
            self._frames.advance_session(number, record, change.chunk)
            if record.turn:
                self._write_turn(number, record.turn)
            self._write_messages(number, change.first_message, messages, stored.message_count)
        for key, value in change.entries.items():
            if value is None:
                self._db.execute("DELETE FROM entries WHERE session = ? AND key = ?", (number, key))
            else:
                self._db.execute("REPLACE INTO entries VALUES (?, ?, ?)", (number, key, value))
        if change.file_ids:
            self._files.add_references(number, change.file_ids)
        return True

    def delete_session(self, session_id: str) -> None:
        """Remove the session in a small write, and leave its other rows to the purge."""
        query = "SELECT number, owner, quota_bytes FROM sessions WHERE id = ?"
        if row := self._db.execute(query, (session_id,)).fetchone():
            number, owner, quota_bytes = row
            self._db.execute("DELETE FROM sessions WHERE number = ?", (number,))
            self._db.execute("INSERT INTO deleted_sessions VALUES (?)", (number,))
            self._quotas.add_bytes(owner, -quota_bytes)
            self._files.delete_references(number)
            self._frames.discard_tail(session_id)

    def _compute_growth(self, change: Change, stored: _StoredSession, messages: list[bytes]) -> int:
        """Return the quota bytes that `change` adds, less those that it replaces or deletes."""
        growth, execute = 0 if stored.number else RECORD_BYTES, self._db.execute
        if change.writes_record:
            growth += sum(map(len, messages))
            if (turn := change.session.turn) and turn.id != stored.turn_id:
                growth += RECORD_BYTES
            if change.first_message < stored.message_count:
                query = "SELECT total(length(message)) FROM messages WHERE key BETWEEN ? AND ?"
                base_key = stored.number << KEY_BITS
                keys = base_key + change.first_message, base_key + LAST_KEY
                growth -= int(execute(query, keys).fetchone()[0])
        query = "SELECT length(value) FROM entries WHERE session = ? AND key = ?"
        for key, value in change.entries.items():
            row = execute(query, (stored.number, key)).fetchone()
            growth += len(value or b"") - (row[0] if row else 0)
        return growth

    def _write_session_row(self, change: Change, stored: _StoredSession, quota_bytes: int) -> int:
        """Insert or update the row of `sessions`, and return its number."""
        record = change.session
        columns = build_record_columns(record) if change.writes_record else {}
        if change.writes_control:
            columns |= build_control_columns(record)
        columns["quota_bytes"] = quota_bytes
        if not stored.number:
            columns |= {"id": record.id, "owner": record.owner, "created_at": record.created_at}
            return self._db.execute(_build_insert(*columns), [*columns.values()]).lastrowid or 0
        for name in _INDEXED_COLUMNS:  # SQLite rewrites the indexes of every assigned column
            if name in columns and columns[name] == getattr(stored, name):
                del columns[name]
        self._db.execute(_build_update(*columns), (*columns.values(), stored.number))
        return stored.number

    def _write_turn(self, number: int, turn: TurnRecord) -> None:
        # An upsert, because replacing the row would rewrite its entry in the index of turn ids.
        query = """INSERT OR REPLACE INTO turns VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (key) DO UPDATE SET expires_at = ?4, record = ?5"""
        key = (number << KEY_BITS) + turn.first_id
        self._db.execute(query, (key, number, turn.id, turn.expires_at, encode_json(turn)))

    def _write_messages(
        self, number: int, first_index: int, messages: list[bytes], stored_count: int
    ) -> None:
        base_key = number << KEY_BITS
        if first_index < stored_count:
            keys = base_key + first_index, base_key + LAST_KEY
            self._db.execute("DELETE FROM messages WHERE key BETWEEN ? AND ?", keys)
        if messages:
            rows = enumerate(messages, base_key + first_index)
            self._db.executemany("INSERT INTO messages VALUES (?, ?)", rows)


@cache
def _build_insert(*names: str) -> str:
    values = NEXT_SESSION_NUMBER + ", ?" * len(names)
    return f"INSERT INTO sessions (number, {', '.join(names)}) VALUES ({values})"


@cache
def _build_update(*names: str) -> str:
    return f"UPDATE sessions SET {' = ?, '.join(names)} = ? WHERE number = ?"
