"""The Redis store, which many nodes share."""

from trioflux.stores.redis.store import RedisStore

__all__ = ["RedisStore"]
