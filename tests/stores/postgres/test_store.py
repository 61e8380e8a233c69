"""Start-up, outages and takeover on a real PostgreSQL. The contract suite covers the rest."""

import traceback

import attrs
import pytest
import trio

import trioflux
from support.postgres_server import PostgresServer, create_database
from support.records import (
    build_chunk,
    build_config,
    build_create_change,
    build_start_change,
    write_change,
)
from support.turns import read_turn
from trioflux.core.errors import ConfigError
from trioflux.stores.postgres import PostgresStore


@pytest.fixture
def database():
    with create_database() as database:
        yield database


@pytest.fixture
def server():
    with PostgresServer() as server:
        yield server


async def create_session(url, session_id="s"):
    store = PostgresStore(url)
    async with store.open(build_config(node=session_id)):
        await write_change(store, build_create_change(session_id))


def assert_frames_complete(frames, expected_text):
    assert [int(frame.event_id) for frame in frames] == list(range(1, len(frames) + 1))
    assert "".join(frame.payload for frame in frames if frame.type == "content") == expected_text
    assert frames[-1].type == "done"


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
async def test_concurrent_nodes_create_the_schema_once(database, isolation):
    name = database.url.rpartition("/")[2]
    database.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = '{isolation}'")
    async with trio.open_nursery() as nursery:
        for index in range(6):
            nursery.start_soon(create_session, database.url, f"s{index}")
    assert database.execute("SELECT count(*) FROM trioflux.server") == [(1,)]
    assert database.execute("SELECT count(*) FROM trioflux.sessions") == [(6,)]


async def test_newer_schema_is_refused_and_unchanged(database):
    await create_session(database.url)
    database.execute("UPDATE trioflux.server SET schema_version = 99")
    with pytest.raises(ConfigError, match="version 99, from a newer trioflux"):
        await create_session(database.url)
    assert database.execute("SELECT schema_version FROM trioflux.server") == [(99,)]


@pytest.mark.parametrize("has_schema", [False, True])
async def test_read_only_database_is_refused(database, has_schema):
    if has_schema:
        await create_session(database.url)
    name = database.url.rpartition("/")[2]
    database.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with pytest.raises(ConfigError, match="read-only"):
        await create_session(database.url)


async def test_replica_is_refused(server):
    server.kill()
    (server.directory / "data" / "standby.signal").touch()
    server.start()
    with pytest.raises(ConfigError, match="replica"):
        await create_session(server.url)


async def test_wrong_password_is_refused_and_never_shown(server, caplog):
    server.execute("CREATE ROLE app LOGIN SUPERUSER PASSWORD 'correct@1'")
    server.kill()
    rules = "host all app 127.0.0.1/32 scram-sha-256\nhost all trioflux 127.0.0.1/32 trust\n"
    (server.directory / "data" / "pg_hba.conf").write_text(rules)
    server.start()
    address = f"127.0.0.1:{server.port}/postgres"
    cases = {
        f"app:hunter2@{address}": "password authentication failed",
        f"app@{address}?password=hunter2": "password authentication failed",
        f"app:hunter2%zz@{address}": "percent-encoded",
        f"app:hunter2@{address}?unknown=1": "libpq's parameters",
    }
    for remainder, expected_message in cases.items():
        with pytest.raises(ConfigError, match=expected_message) as raised:
            await create_session(f"postgresql://{remainder}")
        assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text
    await create_session(f"postgresql://app:correct%401@{address}")


async def test_session_is_created_with_a_nonzero_last_id(database):
    store, change = PostgresStore(database.url), build_create_change()
    change = attrs.evolve(change, session=attrs.evolve(change.session, last_id=41))
    async with store.open(build_config()):
        record = await write_change(store, change)
        assert await store.get_session("s") == record
        record = await write_change(store, build_start_change(record))
        assert not await store.append(record, build_chunk(43, "a"))
        assert await store.append(record, chunk := build_chunk(42, "a"))
        assert await store.read_chunks("s", 0, 99) == [chunk]


async def test_promotion_skips_frame_ids(server):
    await create_session(server.url)
    server.kill()
    (server.directory / "data" / "standby.signal").touch()
    server.start()
    assert server.execute("SELECT pg_promote()") == [(True,)]
    store = PostgresStore(server.url)
    async with store.open(build_config()):
        record = await store.get_session("s")
    assert record.last_id >= 1_000_000
    assert list(record.id_gaps) == [(1, record.last_id)]


async def test_running_turn_survives_a_server_restart(server, caplog):
    async def agent(turn):
        await turn.emit("a")
        await trio.sleep(0.05)
        await trio.to_thread.run_sync(server.kill)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, server.start)
            for text in "bcd":
                await turn.emit(text)
                await trio.sleep(0.01)

    async with trioflux.open_runtime(agent, store=server.url, lease_seconds=30) as runtime:
        session = await runtime.create_session()
        result = await read_turn(session, session.stream("go"))
    assert_frames_complete(result.frames, "abcd")
    assert result.messages[-1].content == "abcd"
    assert "PostgreSQL is back" in caplog.text


async def test_another_node_takes_over_a_resumable_turn(database):
    step_attempts, frames = [], []

    async def record_attempt(attempt):
        step_attempts.append(attempt)
        return "a"

    @trioflux.resumable
    async def agent(turn):
        await turn.emit(await turn.run_step("first", record_attempt, turn.attempt))
        if turn.attempt == 1:
            await trio.sleep_forever()
        await turn.emit("b")

    # Without LOGIN, the first node can neither renew nor release its lease, as after a crash.
    role = database.url.rpartition("/")[2]
    database.execute(f"CREATE ROLE {role} LOGIN SUPERUSER")
    first_url = database.url.replace("trioflux@", f"{role}@")
    async with (
        trioflux.open_runtime(agent, store=database.url, lease_seconds=2) as second,
        trioflux.open_runtime(agent, store=first_url, lease_seconds=2) as first,
    ):
        async with first.session("s").stream("go", turn_id="t", create=True):
            pass
        with trio.fail_after(30):
            async with second.session("s").stream("go", turn_id="t") as reader:
                async for frame in reader:
                    frames.append(frame)
                    if frame.payload == "a":
                        database.execute(f"ALTER ROLE {role} NOLOGIN")
                        query = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                        database.execute(f"{query} WHERE usename = %s", role)
        database.execute(f"ALTER ROLE {role} LOGIN")
    assert_frames_complete(frames, "ab")
    assert frames[-1].payload["attempts"] == 2
    assert step_attempts == [1]
