"""The SQLite store, which one process owns."""

from trioflux.stores.sqlite.store import SQLiteStore

__all__ = ["SQLiteStore"]
