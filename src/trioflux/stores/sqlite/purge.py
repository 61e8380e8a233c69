"""Removes the rows of deleted sessions and files, a bounded number of bytes at a time."""

import sqlite3
from contextlib import closing

from trioflux.stores.sqlite.frames import FrameTables
from trioflux.stores.sqlite.schema import KEY_BITS, LAST_KEY

# For each table of deleted numbers, the tables that hold their rows, with each one's large column.
_LARGE_COLUMNS = {
    "deleted_sessions": {
        "chunks": "data",
        "messages": "message",
        "turns": "record",
        "entries": "value",
    },
    "deleted_files": {"file_parts": "data"},
}


def purge_deleted_rows(db: sqlite3.Connection, frames: FrameTables, byte_count: int) -> bool:
    """Remove about `byte_count` bytes of deleted data. Return whether any may remain."""
    for deleted_table, columns in _LARGE_COLUMNS.items():
        numbers = db.execute(f"SELECT number FROM {deleted_table}").fetchall()
        for (number,) in numbers:
            for table, column in columns.items():
                if (byte_count := _purge_table(db, table, column, number, byte_count)) <= 0:
                    return True
        if numbers:
            frames.empty_journal()
            db.execute(f"DELETE FROM {deleted_table}")
    return False


def _purge_table(
    db: sqlite3.Connection, table: str, column: str, number: int, byte_count: int
) -> int:
    """Delete `number`'s rows until they total `byte_count`. Return what is left of that count."""
    if table == "entries":
        condition, parameters = "session = ?", [number]
    else:
        condition = "key BETWEEN ? AND ?"
        parameters = [number << KEY_BITS, (number << KEY_BITS) + LAST_KEY]
    query = f"SELECT key, length({column}) FROM {table} WHERE {condition} ORDER BY key"
    with closing(db.execute(query, parameters)) as rows:
        for key, row_bytes in rows:
            if (byte_count := byte_count - row_bytes) <= 0:
                condition, parameters = f"{condition} AND key <= ?", [*parameters, key]
                break
    db.execute(f"DELETE FROM {table} WHERE {condition}", parameters)
    return byte_count
