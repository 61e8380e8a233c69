"""One psycopg connection, whose blocking calls run in threads."""

import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
import trio
from psycopg.conninfo import conninfo_to_dict

from trioflux.core.errors import ConfigError

T = TypeVar("T")

_DEFAULT_PARAMETERS = {
    "fallback_application_name": "trioflux",
    "connect_timeout": 10,
    "keepalives_idle": 30,
}
_NOTIFICATION_TIMEOUT_SECONDS = 5.0


def parse_url(url: str) -> dict[str, Any]:
    """Return libpq's parameters. Raises `ConfigError`, which omits `url` and so its password."""
    scheme, _, remainder = url.strip().partition("://")
    with suppress(psycopg.Error, UnicodeError):
        parameters = conninfo_to_dict(f"{scheme.lower()}://{remainder}")
        # An unencoded @ or / in the password leaves part of it in these, which errors show.
        host, port, database = (str(parameters.get(key, "")) for key in ("host", "port", "dbname"))
        if "@" not in host + database and not port.strip("0123456789,"):
            return _DEFAULT_PARAMETERS | parameters | {"client_encoding": "UTF8"}
    raise ConfigError(
        "a PostgreSQL URL is postgresql://USER:PASSWORD@HOST:PORT/DATABASE?PARAMETER=VALUE, with"
        " libpq's parameters, and characters such as @ / % in the password are percent-encoded"
    )


class ThreadedConnection:
    """After a cancelled call, the connection must be closed."""

    def __init__(self) -> None:
        # Held by the thread that uses the connection.
        self._lock = threading.Lock()
        self._is_closed = False
        self._connection: psycopg.Connection
        # A duplicate, so that it stays valid when libpq closes its own descriptor.
        self._socket: socket.socket | None = None
        # The application's threads may exhaust Trio's default limiter.
        self._limiter = trio.CapacityLimiter(1)

    async def connect(self, parameters: dict[str, Any]) -> None:
        """Connect with libpq's `parameters`. Raises `psycopg.Error`."""
        await self._run_in_thread(self._connect, parameters)

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(connection, *arguments)`, called in a thread."""

        def call_function() -> T:
            with self._lock:
                return function(self._connection, *arguments)

        return await self._run_in_thread(call_function)

    async def receive_payloads(self) -> list[bytes]:
        """Wait for input after LISTEN, without a thread, and return its notifications' payloads."""
        assert self._socket
        await trio.lowlevel.wait_readable(self._socket)
        self._connection.pgconn.consume_input()
        return [notify.extra for notify in iter(self._connection.pgconn.notifies, None)]

    async def verify_notifications(self, sender: "ThreadedConnection") -> None:
        """Raise `ConfigError` unless a NOTIFY from `sender` reaches this connection.

        A pooler in transaction mode accepts LISTEN, but discards the notifications.
        """
        channel = f"trioflux_{uuid.uuid4().hex}"
        await self.run(lambda handle: handle.execute(f"LISTEN {channel}"))
        await sender.run(lambda handle: handle.execute(f"NOTIFY {channel}"))
        with trio.move_on_after(_NOTIFICATION_TIMEOUT_SECONDS):
            while not await self.receive_payloads():
                pass
            return
        raise ConfigError(
            f"LISTEN received no notification within {_NOTIFICATION_TIMEOUT_SECONDS:g} s: connect"
            " directly, or set PgBouncer's `pool_mode = session`"
        )

    def close(self) -> None:
        """Close the connection, which makes a call in progress fail at once."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR if self._lock.locked() else socket.SHUT_RD)
        with self._lock:
            self._is_closed = True
            if self._socket:
                self._connection.close()
                self._socket.close()

    async def _run_in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await trio.to_thread.run_sync(
            function, *arguments, abandon_on_cancel=True, limiter=self._limiter
        )

    def _connect(self, parameters: dict[str, Any]) -> None:
        # Prepared statements would break behind a pooler.
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **parameters)
        with self._lock:
            if self._is_closed:
                connection.close()
            else:
                self._connection = connection
                self._socket = socket.socket(fileno=socket.dup(connection.fileno()))
