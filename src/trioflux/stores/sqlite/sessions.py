"""Reads sessions, and their turns, messages and entries."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from math import inf

import attrs

from trioflux.core.messages import Message
from trioflux.core.records import (
    SessionRecord,
    TurnRecord,
    decode_message,
    decode_session,
    decode_turn,
)
from trioflux.stores.base import SessionOrder
from trioflux.stores.sqlite.frames import FrameTables
from trioflux.stores.sqlite.rows import decode_or_skip, fetch_page
from trioflux.stores.sqlite.schema import KEY_BITS, LAST_KEY

_SESSION_NUMBER = "(SELECT number FROM sessions WHERE id = ?1)"
_SESSION_KEY = f"({_SESSION_NUMBER} << {KEY_BITS})"


class SessionReader:
    """Implements the methods of `Store` that have the same names."""

    def __init__(self, db: sqlite3.Connection, frames: FrameTables) -> None:
        self._db = db
        self._frames = frames

    def get_session(self, session_id: str) -> SessionRecord | None:
        query = "SELECT record, control FROM sessions WHERE id = ?"
        row = self._db.execute(query, (session_id,)).fetchone()
        return self._update_last_id(decode_session(*row)) if row else None

    def list_sessions(
        self, owner: str | None, limit: int, before: tuple[float, str] | None, order: SessionOrder
    ) -> list[SessionRecord]:
        column = {"created": "created_at", "updated": "updated_at"}[order]
        clauses = f"WHERE owner IS ? AND ({column}, id) < (?, ?) ORDER BY {column} DESC, id DESC"
        return self._select_sessions(clauses, (owner, *(before or (inf, ""))), limit)

    def scan_sessions(self, limit: int, after: tuple[float, str] | None) -> list[SessionRecord]:
        clauses = "WHERE (updated_at, id) > (?, ?) ORDER BY updated_at, id"
        return self._select_sessions(clauses, after or (-inf, ""), limit)

    def list_orphaned_sessions(self, node: str) -> list[str]:
        clauses = """INDEXED BY active_sessions
            WHERE (running_node IS NOT NULL OR queue_node IS NOT NULL)
            AND (running_node != ?1 OR queue_node != ?1)"""
        return [record.id for record in self._select_sessions(clauses, (node,), None)]

    def get_turn(self, session_id: str, turn_id: str) -> TurnRecord | None:
        query = f"SELECT record FROM turns WHERE session = {_SESSION_NUMBER} AND id = ?2"
        row = self._db.execute(query, (session_id, turn_id)).fetchone()
        return decode_turn(row[0]) if row else None

    def find_turn_by_event_id(self, session_id: str, event_id: int) -> TurnRecord | None:
        query = f"""SELECT record FROM turns
            WHERE key BETWEEN {_SESSION_KEY} AND {_SESSION_KEY} + ?2 ORDER BY key DESC LIMIT 1"""
        row = self._db.execute(query, (session_id, min(event_id, LAST_KEY))).fetchone()
        return decode_turn(row[0]) if row else None

    def list_messages(self, session_id: str, start: int, stop: int) -> list[Message]:
        query = f"""SELECT message FROM messages
            WHERE key >= {_SESSION_KEY} + ?2 AND key < {_SESSION_KEY} + ?3 ORDER BY key"""
        rows = fetch_page(self._db.execute(query, (session_id, start, min(stop, LAST_KEY))))
        return [decode_message(encoded) for (encoded,) in rows]

    def get_entry(self, session_id: str, key: str) -> bytes | None:
        query = f"SELECT value FROM entries WHERE session = {_SESSION_NUMBER} AND key = ?2"
        row = self._db.execute(query, (session_id, key)).fetchone()
        return row[0] if row else None

    def list_entries(self, session_id: str, after: str) -> list[tuple[str, bytes]]:
        query = f"""SELECT key, value FROM entries
            WHERE session = {_SESSION_NUMBER} AND key > ?2 ORDER BY key"""
        return fetch_page(self._db.execute(query, (session_id, after)))

    def _select_sessions(
        self, clauses: str, parameters: Sequence[object], limit: int | None
    ) -> list[SessionRecord]:
        """Return the first `limit` undamaged sessions that `clauses` select."""
        query = f"SELECT id, CAST(record AS BLOB), CAST(control AS BLOB) FROM sessions {clauses}"
        with closing(self._db.execute(query, parameters)) as rows:
            decoded = (decode_or_skip(decode_session, f"session {id!r}", *row) for id, *row in rows)
            records = list(islice(filter(None, decoded), limit))
        return [self._update_last_id(record) for record in records]

    def _update_last_id(self, record: SessionRecord) -> SessionRecord:
        last_id = self._frames.get_last_id(record.id, record.last_id)
        return record if last_id == record.last_id else attrs.evolve(record, last_id=last_id)
