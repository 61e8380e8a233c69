"""Session stores: memory, SQLite, PostgreSQL and Redis."""

import os
from importlib.util import find_spec

from trioflux.core.errors import ConfigError, format_missing_extra
from trioflux.stores.base import Store
from trioflux.stores.memory import MemoryStore
from trioflux.stores.sqlite import SQLiteStore

__all__ = ["MemoryStore", "SQLiteStore", "Store", "StoreSpec", "choose_store"]

StoreSpec = Store | str | os.PathLike[str]


def choose_store(
    spec: StoreSpec, *, allow_forgetful_redis: bool = False, sqlite_sync: bool = True
) -> Store:
    """Return the store for `spec`: `memory`, a file's path, a server's URL or a `Store`.

    `allow_forgetful_redis` is passed to `RedisStore`, and `sqlite_sync` to `SQLiteStore`.
    Raises `ConfigError` if `spec` is none of these, or if the URL's extra is missing.
    """
    if isinstance(spec, Store):
        return spec
    if not isinstance(spec, str):
        return SQLiteStore(spec, sync=sqlite_sync)
    if spec.lower() in ("memory", ":memory:"):
        return MemoryStore()
    scheme, is_url, _ = spec.partition("://")
    if is_url and scheme.lower() in ("redis", "rediss"):
        if not find_spec("coredis"):
            raise ConfigError(format_missing_extra("redis"))
        from trioflux.stores.redis import RedisStore

        return RedisStore(spec, allow_forgetful=allow_forgetful_redis)
    if is_url and scheme.lower() in ("postgres", "postgresql"):
        if not find_spec("psycopg"):
            raise ConfigError(format_missing_extra("postgres"))
        from trioflux.stores.postgres import PostgresStore

        return PostgresStore(spec)
    if is_url or not spec:
        description = f"a {scheme}:// URL" if is_url else "empty"
        raise ConfigError(
            f"the store must be memory, a file's path, postgresql://… or redis://…,"
            f" not {description}"
        )
    return SQLiteStore(spec, sync=sqlite_sync)
