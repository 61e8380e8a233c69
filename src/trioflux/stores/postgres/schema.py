"""Validates a server, and creates or migrates the schema `trioflux`."""

from importlib.resources import files

from psycopg import Connection

from trioflux.core.errors import ConfigError

# The schema's version is the number of these files that have run. A released file never changes.
_MIGRATIONS = ("001_tables", "002_writes", "003_leases")
_MIN_SERVER_VERSION = 130000


def prepare_database(connection: Connection) -> float:
    """Make the database ready for a node, and return the server's uptime in seconds.

    Raises `ConfigError` if the server is unsupported or could lose writes.
    """
    ((is_replica, fsync, isolation, uptime_seconds),) = connection.execute(
        "SELECT pg_is_in_recovery(), current_setting('fsync'),"
        " current_setting('transaction_isolation'),"
        " extract(epoch FROM now() - pg_postmaster_start_time())::float8"
    )
    if connection.info.server_version < _MIN_SERVER_VERSION:
        raise ConfigError("it is older than PostgreSQL 13")
    if is_replica:
        raise ConfigError("it is a replica; give the primary's URL")
    if fsync != "on":
        raise ConfigError("it could lose writes, which would repeat tool calls: set `fsync = on`")
    if isolation != "read committed":  # a snapshot would predate the advisory lock
        connection.execute("SET default_transaction_isolation = 'read committed'")
    if _read_schema_version(connection) != len(_MIGRATIONS):
        _migrate_schema(connection)
    connection.execute("SELECT trioflux.detect_failover()")
    return float(uptime_seconds)


def _read_schema_version(connection: Connection) -> int:
    query = "SELECT FROM pg_tables WHERE schemaname = 'trioflux' AND tablename = 'server'"
    if not connection.execute(query).rowcount:
        return 0
    ((version,),) = connection.execute("SELECT schema_version FROM trioflux.server")
    return int(version)


def _migrate_schema(connection: Connection) -> None:
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('trioflux'), 1)")
        if (version := _read_schema_version(connection)) > len(_MIGRATIONS):
            raise ConfigError(f"its schema has version {version}, from a newer trioflux")
        # IF NOT EXISTS would need the CREATE privilege even if the schema exists.
        if not connection.execute("SELECT FROM pg_namespace WHERE nspname = 'trioflux'").rowcount:
            connection.execute("CREATE SCHEMA trioflux")
        for name in _MIGRATIONS[version:]:
            connection.execute((files(__package__) / "sql" / f"{name}.sql").read_bytes())
        connection.execute("UPDATE trioflux.server SET schema_version = %s", [len(_MIGRATIONS)])
