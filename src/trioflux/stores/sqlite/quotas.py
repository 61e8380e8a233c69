"""The `owners` table: the bytes that count towards each owner's `max_user_bytes`."""

import sqlite3

from trioflux.core.limits import Limits
from trioflux.stores.base import require_quota


class Quotas:
    def __init__(self, db: sqlite3.Connection, limits: Limits) -> None:
        self._db = db
        self._limits = limits

    def require_capacity(self, owner: str | None, session_bytes: int, growth: int) -> None:
        """Raise `TooLarge` if `session_bytes`, or `owner`'s bytes plus `growth`, exceed a quota."""
        query = "SELECT quota_bytes FROM owners WHERE owner = ?"
        row = None if owner is None else self._db.execute(query, (owner,)).fetchone()
        require_quota(self._limits, owner, session_bytes, growth + (row[0] if row else 0))

    def add_bytes(self, owner: str | None, growth: int) -> None:
        """Add `growth`, which may be negative, to `owner`'s bytes."""
        if owner is None or not growth:
            return
        query = """INSERT INTO owners VALUES (?1, ?2)
            ON CONFLICT (owner) DO UPDATE SET quota_bytes = quota_bytes + ?2"""
        self._db.execute(query, (owner, growth))
        if growth < 0:
            self._db.execute("DELETE FROM owners WHERE owner = ? AND quota_bytes = 0", (owner,))
