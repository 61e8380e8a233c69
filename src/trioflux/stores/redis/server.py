"""Connecting to a Redis server, loading scripts, and validating its configuration."""

import enum
import ssl
from importlib.resources import files
from typing import Any, NoReturn, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import anyio
import attrs
import trio
from anyio.abc import ByteStream
from coredis.connection import TCPConnection, TCPLocation
from coredis.exceptions import AuthorizationError, ResponseError, UnknownCommandError

from trioflux.core.errors import ConfigError

FORMAT_VERSION = 2
# `appendfsync everysec` syncs within this time on a working disk.
_PROBE_SECONDS = 2.5
_SYNC_SCRIPT = b"#!lua flags=allow-oom\nreturn redis.call('INCR', 'trioflux:sync_count')"
_REJECTIONS = (ResponseError, AuthorizationError, UnknownCommandError)
_SCRIPT_PARTS = {
    "batch": ["batch_begin", "frames", "files", "session_writes", "session_reads", "batch_end"],
    "lease": ["lease"],
    "migration": ["migration"],
}
_SCRIPTS = {
    name: b"".join(
        (files("trioflux.stores.redis") / "scripts" / f"{part}.lua").read_bytes()
        for part in ["common", *parts]
    )
    for name, parts in _SCRIPT_PARTS.items()
}
_URL_FORM = (
    "a Redis URL is redis[s]://USER:PASSWORD@HOST:PORT/DB?ssl_ca_certs=FILE, where only the host"
    " is required, and characters such as / ? # in the password are percent-encoded"
)


class Durability(enum.Enum):
    """How a write is known to be on the server's disk."""

    ALWAYS = enum.auto()  # by its reply
    WAITAOF = enum.auto()
    NONE = enum.auto()


class _PreconnectedConnection(TCPConnection):
    """Created from a connected socket, because coredis leaks its buffers if connecting fails."""

    socket: ByteStream

    async def _connect(self) -> ByteStream:
        return self.socket


@attrs.frozen
class Server:
    """The address and credentials in a Redis URL."""

    location: TCPLocation
    db: int
    username: str | None
    password: str | None = attrs.field(repr=False)
    tls: ssl.SSLContext | None

    @classmethod
    def parse_url(cls, url: str) -> Self:
        """Raises `ConfigError`, which omits `url` because any part of it could be the password."""
        try:
            parts = urlsplit(url.strip())
            options = dict(parse_qsl(parts.query, keep_blank_values=True))
            port, db = parts.port or 6379, int(parts.path.strip("/") or 0)
        except ValueError:
            raise ConfigError(_URL_FORM) from None
        uses_tls = parts.scheme == "rediss"
        ca_file = options.pop("ssl_ca_certs", None) if uses_tls else None
        if options or parts.fragment or not parts.hostname or not parts.scheme.startswith("redis"):
            raise ConfigError(_URL_FORM)
        try:
            tls = ssl.create_default_context(cafile=ca_file) if uses_tls else None
        except OSError as error:
            raise ConfigError(f"cannot use ssl_ca_certs: {error.strerror}") from None
        username, password = unquote(parts.username or ""), unquote(parts.password or "")
        return cls(TCPLocation(parts.hostname, port), db, username or None, password or None, tls)

    async def connect(self, nursery: trio.Nursery) -> TCPConnection:
        """Return a connection that runs in `nursery`, and raises there if it is lost.

        It belongs to no pool, because coredis's pools lose a slot when a command is cancelled.
        """
        connection: TCPConnection = await nursery.start(self._run, name="Redis connection")
        return connection

    async def _run(self, task_status: trio.TaskStatus[TCPConnection]) -> NoReturn:
        host, port = self.location.host, self.location.port
        socket: ByteStream = await (
            anyio.connect_tcp(host, port, ssl_context=self.tls, tls_standard_compatible=False)
            if self.tls
            else anyio.connect_tcp(host, port)
        )
        connection = _PreconnectedConnection(
            self.location, db=self.db, username=self.username, password=self.password
        )
        connection.socket = socket
        async with trio.open_nursery() as nursery:
            await nursery.start(connection.run)
            task_status.started(connection)
        raise ConnectionError("the connection was closed")

    def describe_error(self, error: BaseException) -> str:
        """Describe the root cause, without echoed arguments, which may hold the password."""
        while cause := (
            error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
        ):
            if not (str(cause) or isinstance(error, BaseExceptionGroup)):
                break
            error = cause
        text = str(error).partition(", with args beginning")[0] or "the connection was lost"
        return f"Redis at {self.location}: {text}"


async def run_command(connection: TCPConnection, name: bytes, *arguments: bytes | str | int) -> Any:
    """Return the reply to the command `name`, or raise its error."""
    return await connection.create_request(name, *arguments)


async def load_script(connection: TCPConnection, name: str) -> bytes:
    """Load `scripts/NAME.lua` into the server, and return its digest."""
    return bytes(await run_command(connection, b"SCRIPT LOAD", _SCRIPTS[name]))


async def wait_for_sync(connection: TCPConnection, timeout_seconds: float) -> bool:
    """Return whether every earlier write reached the server's disk within `timeout_seconds`.

    It blocks `connection`. WAITAOF covers the log up to that connection's last write, so one is
    made first.
    """
    await run_command(connection, b"EVAL", _SYNC_SCRIPT, 0)
    synced, _ = await run_command(connection, b"WAITAOF", 1, 0, int(timeout_seconds * 1000))
    return bool(synced)


async def validate_server(
    connection: TCPConnection, *, allow_forgetful: bool
) -> tuple[float, Durability]:
    """Return the server's uptime in seconds and its durability.

    Raises `ConfigError` if it is unsupported, or is not durable and `allow_forgetful` is false.
    """
    report: Any = await connection.create_request(b"INFO", decode=True)
    info = dict(line.split(":", 1) for line in report.splitlines() if ":" in line)
    if int(info.get("redis_version", "0").partition(".")[0]) < 7:
        raise ConfigError("it is older than Redis 7")
    if info.get("cluster_enabled") == "1" or info.get("role") != "master":
        raise ConfigError("it is a replica, a sentinel or a cluster; give a single primary's URL")
    has_aof = info.get("aof_enabled") == "1"
    durability = await _detect_durability(connection) if has_aof else Durability.NONE
    required_settings = {
        "`appendonly yes`": has_aof,
        "`maxmemory-policy noeviction`": info.get("maxmemory_policy") == "noeviction",
        "`appendfsync always` (with `no-appendfsync-on-rewrite no`, and CONFIG GET permitted;"
        " Redis 7.2 and Valkey may use `everysec`)": not has_aof or durability != Durability.NONE,
    }
    unmet = [name for name, is_met in required_settings.items() if not is_met]
    if unmet and not allow_forgetful:
        raise ConfigError(
            "it could lose writes, which would repeat tool calls:"
            f" set {' and '.join(unmet)}, or accept that with --allow-forgetful-redis"
        )
    return float(info.get("uptime_in_seconds", 0)), durability


async def _detect_durability(connection: TCPConnection) -> Durability:
    try:
        config = await run_command(connection, b"CONFIG GET", "*appendfsync*")
    except _REJECTIONS:  # managed services disable CONFIG
        config = {}
    policy = config.get(b"appendfsync")
    if policy == b"always" and config.get(b"no-appendfsync-on-rewrite") == b"no":
        return Durability.ALWAYS
    try:
        await run_command(connection, b"WAITAOF", 0, 0, 1)
    except _REJECTIONS:
        return Durability.NONE
    # With `appendfsync no`, WAITAOF never succeeds.
    is_syncing = policy != b"no" if policy else await wait_for_sync(connection, _PROBE_SECONDS)
    return Durability.WAITAOF if is_syncing else Durability.NONE
