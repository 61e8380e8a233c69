"""Leases and pub/sub notifications between the nodes that share a Redis database."""

from contextlib import aclosing, suppress
from typing import Any

import msgspec
from coredis.connection import TCPConnection

from trioflux.core.errors import StoreError
from trioflux.stores.base import StoreConfig
from trioflux.stores.coordinator import Coordinator, Notification
from trioflux.stores.encoding import ENCODING_ERRORS
from trioflux.stores.redis.connection import RedisConnection

_encode_message = msgspec.json.Encoder().encode
_decode_message = msgspec.json.Decoder(tuple[str, Notification]).decode


class RedisCoordinator(Coordinator):
    """The coordinator of a `RedisStore`. It is usable once the store has called `bind`."""

    is_shared = True

    def __init__(self, database: int) -> None:
        self._broadcast_channel = f"trioflux:{database}:"  # channels span a server's databases
        self._connection: RedisConnection
        self._config: StoreConfig

    def bind(self, connection: RedisConnection, config: StoreConfig) -> None:
        """Use `connection`, as the node that `config` describes."""
        self._connection, self._config = connection, config

    async def is_alive(self, node: str) -> bool:
        is_known_alive = self._connection.lease.is_known_alive(node)
        return is_known_alive or bool(await self._connection.call("is_alive", node))

    def notify(self, node: str | None, notification: Notification) -> None:
        with suppress(StoreError, *ENCODING_ERRORS):
            message = _encode_message((self._config.node, notification)).decode()
            self._connection.submit("publish", self._broadcast_channel + (node or ""), message)

    async def receive_notifications(self, connection: TCPConnection, task_status: Any) -> None:
        """Subscribe on `connection`, and pass other nodes' notifications to the runtime."""
        node, channel = self._config.node, self._broadcast_channel
        connection.send_command(b"SUBSCRIBE", channel, channel + node)
        task_status.started()
        message: Any
        async with aclosing(connection.push_messages) as messages:
            async for message in messages:
                if message[0] == b"message":
                    with suppress(msgspec.DecodeError):  # sent by a newer release
                        sender, notification = _decode_message(message[2])
                        if sender != node:
                            self._config.on_notification(notification)
