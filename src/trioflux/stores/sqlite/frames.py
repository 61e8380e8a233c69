"""The tables of frames: `chunks`, and a journal in front of it.

Rows for many sessions would each dirty a separate page of `chunks`. So a commit's small appends
go into one row of `journal`, and are later flushed to `chunks` as one row per session. Frames that
are only in the journal are also cached in memory, and are read from there.
"""

import sqlite3
from collections import OrderedDict
from collections.abc import Container
from contextlib import closing
from functools import cached_property
from itertools import takewhile

import attrs
import msgspec

from trioflux.core.frames import Chunk
from trioflux.core.records import SessionRecord, decode_turn
from trioflux.stores.base import READ_BYTES, SWEEP_COUNT
from trioflux.stores.sqlite.rows import decode_or_skip
from trioflux.stores.sqlite.schema import KEY_BITS, LAST_KEY

# A session's frames are flushed once they nearly fill a page, or are this many journal rows old.
_TAIL_BYTES = 3500
_JOURNAL_ROWS = 256

# A session's number and version, then a chunk's fields. A journal row is a list of them.
_JournalEntry = tuple[int, str, int, int, bytes]
_encode_entries = msgspec.msgpack.Encoder().encode
_decode_entries = msgspec.msgpack.Decoder(list[_JournalEntry]).decode


@attrs.define(eq=False)
class _Tail:
    """A running turn's frames after `flushed_id`, which are not in `chunks` yet."""

    number: int
    version: str
    flushed_id: int
    last_id: int
    data: bytearray = attrs.Factory(bytearray)


class FrameTables:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        # The tails that have frames, oldest first, with the journal row of each one's first frame.
        self._unflushed: OrderedDict[_Tail, int] = OrderedDict()
        self._first_row = self._next_row = 0

    def invalidate_cache(self) -> None:
        """Reload the tails from the tables on their next use. Required after a rollback."""
        vars(self).pop("_tails", None)

    def get_last_id(self, session_id: str, recorded_last_id: int) -> int:
        """Return a session's last frame id, counting the frames appended since its record."""
        tail = self._tails.get(session_id)
        return tail.last_id if tail else recorded_last_id

    def append_chunks(self, appends: list[tuple[SessionRecord, Chunk]]) -> list[bool]:
        """Apply `Store.append` to each of `appends`, in one journal row, and return the results."""
        tails, accepted = self._tails, []
        entries: list[_JournalEntry] = []
        for session, chunk in appends:
            tail = tails.get(session.id)
            if tail is None or tail.version != session.version:
                accepted.append(False)
                continue
            accepted.append(True)
            if chunk.last_id > tail.last_id:
                tail.last_id = chunk.last_id
                tail.data += chunk.data
                if len(tail.data) >= _TAIL_BYTES:
                    self._flush_tail(tail)
                else:
                    self._unflushed.setdefault(tail, self._next_row)
                    entries.append(
                        (tail.number, tail.version, chunk.first_id, chunk.last_id, chunk.data)
                    )
        if entries:
            row = self._next_row, _encode_entries(entries)
            self._db.execute("INSERT INTO journal VALUES (?, ?)", row)
            self._next_row += 1
            if self._next_row - self._first_row >= _JOURNAL_ROWS + _JOURNAL_ROWS // 16:
                self._truncate_journal(self._next_row - _JOURNAL_ROWS)
        return accepted

    def advance_session(self, number: int, record: SessionRecord, chunk: Chunk | None) -> None:
        """Flush the tail and `chunk`. The new `record` invalidates earlier journal entries."""
        tail = self._tails.pop(record.id, None)
        if chunk:
            tail = tail or _Tail(number, record.version, chunk.first_id - 1, 0)
            tail.last_id = chunk.last_id
            tail.data += chunk.data
        if tail:
            self._flush_tail(tail)
        if record.active_turn:
            self._tails[record.id] = _Tail(number, record.version, record.last_id, record.last_id)

    def read_chunks(self, session_id: str, after: int, until: int) -> list[Chunk]:
        """Implement `Store.read_chunks`."""
        query = "SELECT number FROM sessions WHERE id = ?"
        if not (session_row := self._db.execute(query, (session_id,)).fetchone()):
            return []
        query = f"SELECT first_id, key & {LAST_KEY}, data FROM chunks WHERE key > ? AND key <= ?"
        base_key, chunks, byte_count = session_row[0] << KEY_BITS, [], 0
        keys = base_key + min(after, LAST_KEY), base_key + LAST_KEY
        with closing(self._db.execute(f"{query} ORDER BY key", keys)) as rows:
            for row in rows:
                chunks.append(Chunk(*row))
                if (byte_count := byte_count + len(row[2])) >= READ_BYTES or row[1] >= until:
                    break
            else:
                if (tail := self._tails.get(session_id)) and tail.data and tail.last_id > after:
                    chunks.append(Chunk(tail.flushed_id + 1, tail.last_id, bytes(tail.data)))
        return [
            chunk.slice_until(until) for chunk in chunks if max(chunk.first_id, after + 1) <= until
        ]

    def delete_expired(self, now: float, keep: Container[tuple[str, str]]) -> float | None:
        """Implement `Store.delete_expired_frames`."""
        query = """SELECT expires_at, sessions.id, key, CAST(turns.record AS BLOB) FROM turns
            JOIN sessions ON number = session WHERE expires_at IS NOT NULL ORDER BY expires_at"""
        key_ranges: list[tuple[int, int]] = []
        next_expiry: float | None = None
        with closing(self._db.execute(query)) as rows:
            for expires_at, session_id, key, encoded in rows:
                if expires_at > now or len(key_ranges) == SWEEP_COUNT:
                    next_expiry = expires_at
                    break
                turn = decode_or_skip(decode_turn, f"a turn of session {session_id!r}", encoded)
                if turn is None:
                    key_ranges.append((key, key))
                elif turn.last_id and (session_id, turn.id) not in keep:
                    key_ranges.append((key, key - turn.first_id + turn.last_id))
        for first_key, last_key in key_ranges:
            self._db.execute("DELETE FROM chunks WHERE key BETWEEN ? AND ?", (first_key, last_key))
            self._db.execute("UPDATE turns SET expires_at = NULL WHERE key = ?", (first_key,))
        self._truncate_journal(next(iter(self._unflushed.values()), self._next_row))
        return next_expiry

    def discard_tail(self, session_id: str) -> None:
        """Discard a deleted session's tail. `empty_journal` removes its entries."""
        if tail := self._tails.pop(session_id, None):
            self._unflushed.pop(tail, None)

    def empty_journal(self) -> None:
        """Flush every tail to `chunks`, and remove all rows of the journal."""
        self._truncate_journal(self._next_row)

    def _truncate_journal(self, first_row: int) -> None:
        for tail, _ in list(takewhile(lambda item: item[1] < first_row, self._unflushed.items())):
            self._flush_tail(tail)
        if first_row > self._first_row:
            self._db.execute("DELETE FROM journal WHERE row < ?", (first_row,))
            self._first_row = first_row

    def _flush_tail(self, tail: _Tail) -> None:
        if tail.data:
            self._unflushed.pop(tail, None)
            row = (tail.number << KEY_BITS) + tail.last_id, tail.flushed_id + 1, tail.data
            self._db.execute("INSERT INTO chunks VALUES (?, ?, ?)", row)
            tail.flushed_id, tail.data = tail.last_id, bytearray()

    @cached_property
    def _tails(self) -> dict[str, _Tail]:
        """The tail of each session that has an active turn, by session id."""
        query = f"""SELECT id, number, version, max(last_id, (
            SELECT coalesce(max(key), 0) & {LAST_KEY} FROM chunks
            WHERE key > number << {KEY_BITS} AND key <= (number << {KEY_BITS}) + {LAST_KEY}
        )) FROM sessions WHERE running_node IS NOT NULL"""
        tails = {
            session_id: _Tail(number, version, last_id, last_id)
            for session_id, number, version, last_id in self._db.execute(query)
        }
        tails_by_version = {(tail.number, tail.version): tail for tail in tails.values()}
        query = "SELECT row, CAST(entries AS BLOB) FROM journal ORDER BY row"
        rows = self._db.execute(query).fetchall()
        self._first_row, self._next_row = (rows[0][0], rows[-1][0] + 1) if rows else (0, 0)
        self._unflushed.clear()
        for row, encoded in rows:
            entries = decode_or_skip(_decode_entries, f"journal row {row}", encoded)
            for number, version, first_id, last_id, data in entries or ():
                if (
                    tail := tails_by_version.get((number, version))
                ) and first_id == tail.last_id + 1:
                    self._unflushed.setdefault(tail, row)
                    tail.last_id = last_id
                    tail.data += data
        return tails
