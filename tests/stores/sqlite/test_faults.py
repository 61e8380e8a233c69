"""The SQLite store with bad operations, damaged records, outside locks and deleted text."""

import random
import sqlite3
import subprocess
from collections import defaultdict
from contextlib import closing

import attrs
import pytest
import trio

from support import records
from support.agents import ControllableAgent
from support.disk_faults import limit_file_size
from support.observation import collect_frames, get_terminal_reason, wait_until
from trioflux import Message, StoreError, open_runtime
from trioflux.core.errors import TooLarge
from trioflux.stores import SQLiteStore
from trioflux.stores.sqlite import store as sqlite
from trioflux.stores.sqlite.reclaim import Progress


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trioflux.db"


@pytest.fixture
async def store(path):
    store = SQLiteStore(path)
    async with store.open(records.build_config(max_session_bytes=100_000)):
        yield store


def connect_externally(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def read_store_files(path):
    """Reads in a child process, as closing a file here would release SQLite's locks."""
    return subprocess.check_output(["cat", *path.parent.glob(f"{path.name}*")])


def build_creation(session_id, *texts):
    return records.build_create_change(
        session_id, messages=[Message("user", text) for text in texts]
    )


async def gather_outcomes(*calls):
    outcomes = [None] * len(calls)

    async def run_call(index):
        try:
            outcomes[index] = await calls[index]
        except Exception as error:
            outcomes[index] = type(error)

    async with trio.open_nursery() as nursery:
        for index in range(len(calls)):
            nursery.start_soon(run_call, index)
    return outcomes


async def test_each_operation_of_a_batch_has_its_own_error(store):
    running = await records.start_session(store)
    unencodable = records.build_create_change("half written", messages=[Message("user", "x")])
    unencodable = attrs.evolve(
        unencodable, session=attrs.evolve(unencodable.session, message_count=2**70)
    )
    outcomes = await gather_outcomes(
        store.append(running, records.build_chunk(1, "a")),
        store.write(records.build_create_change("good")),
        store.write(records.build_create_change("bad owner", owner=object())),
        store.write(unencodable),
        store.write(attrs.evolve(build_creation("large", "x" * 200_000), checks_quota=True)),
        store.delete_session("\ud800"),
        store.get_session("\ud800"),
        store.find_turn_by_event_id("s", -(2**70)),
        store.get_session("missing"),
    )
    assert outcomes == [
        True,
        True,
        StoreError,
        StoreError,
        TooLarge,
        *[StoreError] * 3,
        None,
    ]
    assert {item.id for item in await store.list_sessions(None, 10, None)} == {"s", "good"}
    assert await store.read_chunks("s", 0, 1) == [records.build_chunk(1, "a").copy_without_cache()]


async def test_a_write_that_does_not_fit_on_the_disk_fails_alone(store):
    with limit_file_size(500_000):
        outcomes = await gather_outcomes(
            store.write(build_creation("large", "x" * 600_000)),
            *(store.write(build_creation(f"small {index}", "x")) for index in range(20)),
        )
    assert outcomes == [StoreError, *[True] * 20]


@pytest.mark.parametrize("damage", ["x'7b'", "'[]'", "CAST(x'ff' AS TEXT)", "5"])
async def test_a_damaged_record_affects_only_its_session(damage, path):
    async with (store := SQLiteStore(path)).open(records.build_config()):
        for session_id in ("good", "with damage"):
            record = await records.write_change(store, records.build_create_change(session_id))
            record = await records.write_turn(store, record, "first")
            await records.write_change(store, records.build_start_change(record, "second"))
    with connect_externally(path) as db:
        db.execute(f"UPDATE sessions SET record = {damage} WHERE number = 2")
        db.execute(f"UPDATE turns SET record = {damage} WHERE session = 2")
    async with store.open(records.build_config("restarted")):
        with pytest.raises(StoreError):
            await store.get_session("with damage")
        assert await store.list_orphaned_sessions() == ["good"]
        (record,) = await store.list_sessions(None, 1, None)
        assert await store.append(record, records.build_chunk(4, "next"))
        assert await store.delete_expired_frames(1000.0, set()) is None
        assert await store.read_chunks("good", 0, 3) == []
        await store.delete_session("with damage")
        assert await store.get_session("with damage") is None


async def test_an_outside_write_lock_delays_writes_but_ends_no_turn(path):
    agent = ControllableAgent()
    async with open_runtime(agent, store=path) as runtime, trio.open_nursery() as nursery:
        stopped, delayed = await runtime.create_session(), await runtime.create_session()
        async with stopped.stream("hang") as frames:
            await anext(aiter(frames))
            with connect_externally(path) as db:
                db.execute("BEGIN IMMEDIATE")
                nursery.start_soon(collect_frames, delayed.stream("hello"))
                nursery.start_soon(stopped.stop)
                await wait_until(lambda: agent.running == 0)
                with trio.move_on_after(0.5):
                    while True:
                        assert len(await stopped.messages()) == 1
                        await trio.sleep(0.1)
                assert await delayed.messages() == []
            assert get_terminal_reason([frame async for frame in frames]) == "stopped"
        await wait_until(lambda: not runtime.statistics().live_turns)
        assert get_terminal_reason(await collect_frames(delayed.attach(0))) == "complete"


async def test_a_write_fails_after_the_lock_timeout(store, path, monkeypatch):
    monkeypatch.setattr("trioflux.stores.sqlite.store.LOCK_TIMEOUT_SECONDS", 0.1)
    with connect_externally(path) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked"):
            await store.check_writable()
    await store.check_writable()


@pytest.mark.parametrize(("seed", "scrub_pages"), [(0, 4096), (1, 4096), (2, 100)])
async def test_deleted_text_leaves_every_file_and_the_database_shrinks(
    seed, scrub_pages, path, monkeypatch
):
    monkeypatch.setattr("trioflux.stores.sqlite.reclaim._SCRUB_PAGES", scrub_pages)
    monkeypatch.setitem(sqlite._RECLAIM_DELAYS, Progress.SCRUBBING, 0.001)
    rng, latest, texts = random.Random(seed), {}, defaultdict(list)
    async with (store := SQLiteStore(path, sync=False)).open(records.build_config()):
        for _ in range(300):
            session_id = f"<id {rng.randrange(12)}>"
            record = latest.get(session_id) or await records.start_session(store, session_id)
            text = session_id * rng.choice([3, 30, 100, 5000])
            texts[session_id].append(text)
            chunk = records.build_chunk(record.last_id + 1, text)
            assert await store.append(record, chunk)
            change = records.build_change(record, [Message("user", text)], last_id=chunk.last_id)
            latest[session_id] = await records.write_change(store, change)
        assert path.stat().st_size > 4_000_000
        for session_id in latest:
            assert session_id.encode() in read_store_files(path)
            stored = []
            while page := await store.list_messages(session_id, len(stored), 300):
                stored += [item.content for item in page]
            assert stored == texts[session_id]
            await store.delete_session(session_id)
            if scrub_pages == 100:  # the scan continues in the background
                await wait_until(lambda: not store._reclaimer._needs_scrub)
            assert read_store_files(path).count(session_id.encode()) == 0
            with connect_externally(path) as db:
                assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert path.stat().st_size < 120_000


async def test_text_that_an_outside_reader_holds_is_erased_when_it_finishes(store, path):
    await records.write_change(store, build_creation("s", "confidential"))
    with connect_externally(path) as db:
        db.execute("BEGIN")
        db.execute("SELECT * FROM sessions").fetchall()
        await store.delete_session("s")
        assert b"confidential" in read_store_files(path)
    with trio.fail_after(10):
        while b"confidential" in read_store_files(path):
            await trio.sleep(0.1)


async def test_a_session_created_during_a_purge_keeps_its_rows(store):
    await records.write_change(store, build_creation("s", *["x" * 100_000] * 50))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.delete_session, "s")
        while await store.get_session("s"):
            pass
        await records.write_change(store, build_creation("s", "new"))
    assert [item.content for item in await store.list_messages("s", 0, 100)] == ["new"]


async def test_the_database_shrinks_when_frames_expire(store, path):
    record = await records.start_session(store)
    await records.write_change(
        store, records.build_end_change(record, records.build_chunk(1, "x" * 8_000_000))
    )
    assert path.stat().st_size > 8_000_000
    await store.delete_expired_frames(1000.0, set())
    await wait_until(lambda: path.stat().st_size < 120_000)
