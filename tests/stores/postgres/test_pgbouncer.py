"""The store behind a real PgBouncer."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress

import psycopg
import pytest
import trio

from support.nodes import open_cluster
from support.postgres_server import Database, create_database, get_shared_server
from support.records import build_config
from support.redis_server import find_free_port
from support.requirements import find_executable
from trioflux.core.errors import ConfigError
from trioflux.stores.postgres import PostgresStore, connection


@contextmanager
def open_pooled_database(pool_mode):
    server, port = get_shared_server(), find_free_port()
    config_path = server.directory / f"pgbouncer-{port}.ini"
    config_path.write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port} user=trioflux\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = any\npool_mode = {pool_mode}\n"
    )
    user = "nobody" if os.geteuid() == 0 else None
    with (
        create_database() as database,
        subprocess.Popen([find_executable("pgbouncer"), str(config_path)], user=user) as process,
    ):
        try:
            pooled = Database(database.url.replace(f":{server.port}/", f":{port}/"))
            for _ in range(500):
                with suppress(psycopg.OperationalError):
                    pooled.execute("SELECT 1")
                    break
                time.sleep(0.02)
            yield pooled
        finally:
            process.kill()


async def test_session_pooling_supports_a_stop_through_another_node():
    async def agent(turn):
        await turn.emit("a")
        await trio.sleep_forever()

    with open_pooled_database("session") as database, trio.fail_after(30):
        async with open_cluster(database, agent) as cluster:
            first, second = cluster.sessions
            async with first.stream("go") as reader:
                async for frame in reader:
                    if frame.type == "content":
                        await second.stop()
    assert (frame.type, frame.payload["reason"]) == ("done", "stopped")


async def test_transaction_pooling_is_refused(monkeypatch):
    monkeypatch.setattr(connection, "_NOTIFICATION_TIMEOUT_SECONDS", 0.5)
    with (
        open_pooled_database("transaction") as database,
        pytest.raises(ConfigError, match="pool_mode = session"),
    ):
        async with PostgresStore(database.url).open(build_config()):
            pass
