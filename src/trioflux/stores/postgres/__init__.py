"""The store in PostgreSQL, which many nodes can share. It needs the extra `postgres`."""

from trioflux.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
