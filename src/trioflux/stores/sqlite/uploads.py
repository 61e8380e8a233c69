"""The tables of uploaded files: `files`, `file_parts` and `file_references`."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from itertools import islice

from trioflux.core.encoding import encode_json
from trioflux.core.records import FileRecord, decode_file
from trioflux.stores.base import RECORD_BYTES, SWEEP_COUNT
from trioflux.stores.sqlite.quotas import Quotas
from trioflux.stores.sqlite.rows import decode_or_skip
from trioflux.stores.sqlite.schema import KEY_BITS, LAST_KEY, NEXT_FILE_NUMBER

_FILE_KEY = f"(SELECT number << {KEY_BITS} FROM files WHERE id = ?1)"


class FileTables:
    """Implements the file methods of `Store`."""

    def __init__(self, db: sqlite3.Connection, quotas: Quotas) -> None:
        self._db = db
        self._quotas = quotas

    def write_file(self, record: FileRecord, part: bytes | None) -> None:
        execute, index = self._db.execute, record.part_count - 1
        query = f"""SELECT (
            SELECT length(data) FROM file_parts WHERE key = (number << {KEY_BITS}) + ?2
        ) FROM files WHERE id = ?1"""
        row = execute(query, (record.id, index)).fetchone()
        growth = 0 if row else RECORD_BYTES
        if part is not None:
            growth += len(part) - ((row and row[0]) or 0)
        if growth > 0:
            self._quotas.require_capacity(record.owner, 0, growth)
        query = f"""INSERT INTO files VALUES ({NEXT_FILE_NUMBER}, ?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (id) DO UPDATE SET record = ?5, quota_bytes = quota_bytes + ?4,
                expires_at = CASE WHEN expires_at IS NOT NULL THEN ?3 END"""
        execute(query, (record.id, record.owner, record.expires_at, growth, encode_json(record)))
        if part is not None:
            query = f"INSERT OR REPLACE INTO file_parts VALUES ({_FILE_KEY} + ?2, ?3)"
            execute(query, (record.id, index, part))
        self._quotas.add_bytes(record.owner, growth)

    def get_file(self, file_id: str) -> FileRecord | None:
        row = self._db.execute("SELECT record FROM files WHERE id = ?", (file_id,)).fetchone()
        return decode_file(row[0]) if row else None

    def read_part(self, file_id: str, index: int) -> bytes | None:
        if not 0 <= index <= LAST_KEY:
            return None
        query = f"SELECT data FROM file_parts WHERE key = {_FILE_KEY} + ?2"
        row = self._db.execute(query, (file_id, index)).fetchone()
        return row[0] if row else None

    def list_files(self, owner: str | None, limit: int, after: str) -> list[FileRecord]:
        query = "SELECT id, CAST(record AS BLOB) FROM files WHERE owner IS ? AND id > ? ORDER BY id"
        with closing(self._db.execute(query, (owner, after))) as rows:
            records = (decode_or_skip(decode_file, f"file {id!r}", record) for id, record in rows)
            return list(islice(filter(None, records), limit))

    def delete_file(self, file_id: str) -> None:
        """Remove the file in a small write, and leave its parts to the purge."""
        execute = self._db.execute
        query = "SELECT number, owner, quota_bytes FROM files WHERE id = ?"
        if row := execute(query, (file_id,)).fetchone():
            number, owner, quota_bytes = row
            execute("DELETE FROM files WHERE number = ?", (number,))
            execute("DELETE FROM file_references WHERE file = ?", (number,))
            execute("INSERT INTO deleted_files VALUES (?)", (number,))
            self._quotas.add_bytes(owner, -quota_bytes)

    def delete_expired(self, now: float) -> tuple[float | None, int]:
        """Delete some expired files. Return the next expiry, and the number deleted."""
        query = "SELECT id FROM files WHERE expires_at <= ? ORDER BY expires_at LIMIT ?"
        rows = self._db.execute(query, (now, SWEEP_COUNT)).fetchall()
        for (file_id,) in rows:
            self.delete_file(file_id)
        query = "SELECT min(expires_at) FROM files WHERE expires_at IS NOT NULL"
        return self._db.execute(query).fetchone()[0], len(rows)

    def add_references(self, session_number: int, file_ids: Sequence[str]) -> None:
        """Record that a session refers to the existing files among `file_ids`."""
        query = "INSERT OR IGNORE INTO file_references SELECT ?, number FROM files WHERE id = ?"
        for file_id in file_ids:
            if self._db.execute(query, (session_number, file_id)).rowcount:
                self._db.execute("UPDATE files SET expires_at = NULL WHERE id = ?", (file_id,))

    def delete_references(self, session_number: int) -> None:
        """Remove a session's references, and the files that no other session refers to."""
        query = """SELECT id FROM file_references JOIN files ON number = file
            WHERE session = ?1 AND NOT EXISTS (
                SELECT 1 FROM file_references WHERE file = number AND session != ?1
            )"""
        for (file_id,) in self._db.execute(query, (session_number,)).fetchall():
            self.delete_file(file_id)
        self._db.execute("DELETE FROM file_references WHERE session = ?", (session_number,))
