"""Leases and LISTEN/NOTIFY between the nodes that share a database."""

import base64
import hashlib
import itertools
from contextlib import suppress
from typing import Any

import msgspec

from trioflux.core.errors import StoreError
from trioflux.stores.base import StoreConfig
from trioflux.stores.coordinator import Coordinator, Notification
from trioflux.stores.encoding import ENCODING_ERRORS
from trioflux.stores.postgres.client import PostgresClient
from trioflux.stores.postgres.connection import ThreadedConnection

# NOTIFY's payload is under 8000 bytes, so a message is sent as consecutive parts of a transaction.
# A payload is "NUMBER FLAG TEXT". NOTIFY would merge equal payloads, hence the number.
_PART_BYTES = 7900
_LAST_PART_FLAG, _MORE_PARTS_FLAG = ".", "+"

_encode_message = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(tuple[str, Notification]).decode


def _get_channel(node: str | None) -> str:
    return f"trioflux_{hashlib.sha256(node.encode()).hexdigest()[:32]}" if node else "trioflux"


class PostgresCoordinator(Coordinator):
    """The coordinator of a `PostgresStore`. It is usable once the store has called `bind`."""

    is_shared = True

    def __init__(self) -> None:
        self._client: PostgresClient
        self._config: StoreConfig
        self._part_numbers = itertools.count()

    def bind(self, client: PostgresClient, config: StoreConfig) -> None:
        """Use `client`, as the node that `config` describes."""
        self._client, self._config = client, config

    async def is_alive(self, node: str) -> bool:
        # A renewal deletes expired leases, unless it finds that the server was unavailable.
        query = "SELECT 1 FROM trioflux.leases WHERE node = %s"
        return self._client.lease.is_known_alive(node) or bool(await self._client.read(query, node))

    def notify(self, node: str | None, notification: Notification) -> None:
        with suppress(StoreError, *ENCODING_ERRORS):
            text = base64.b64encode(_encode_message((self._config.node, notification))).decode()
            parts = []
            for start in range(0, len(text), _PART_BYTES):
                flag = _MORE_PARTS_FLAG if start + _PART_BYTES < len(text) else _LAST_PART_FLAG
                parts.append(
                    f"{next(self._part_numbers)} {flag} {text[start : start + _PART_BYTES]}"
                )
            self._client.submit({"name": "notify", "channel": _get_channel(node), "parts": parts})

    async def receive_notifications(self, connection: ThreadedConnection, task_status: Any) -> None:
        """Listen on `connection`, and pass other nodes' notifications to the runtime."""
        statement = f"LISTEN {_get_channel(None)}; LISTEN {_get_channel(self._config.node)}"
        await connection.run(lambda handle: handle.execute(statement))
        task_status.started()
        parts: list[bytes] = []
        while True:
            for payload in await connection.receive_payloads():
                header, _, part = payload.rpartition(b" ")
                parts.append(part)
                if not header.endswith(_MORE_PARTS_FLAG.encode()):
                    self._deliver_message(b"".join(parts))
                    parts.clear()

    def _deliver_message(self, text: bytes) -> None:
        try:
            sender, notification = _decode_message(base64.b64decode(text))
        except ValueError:  # sent by a newer release or another program
            return
        if sender != self._config.node:
            self._config.on_notification(notification)
