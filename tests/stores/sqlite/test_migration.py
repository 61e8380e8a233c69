"""The migration from SQLite format 1. See also `test_release_sample.py`."""

import os
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import attrs
import pytest
import trio

from support import records
from support.disk_faults import build_preload_environment
from trioflux import Message, StoreError
from trioflux.core.errors import TooLarge
from trioflux.core.records import encode_message
from trioflux.stores import SQLiteStore
from trioflux.stores.base import RECORD_BYTES

SAMPLE = Path(__file__).with_name("samples") / "sqlite-format-1.sql"
OPEN_FILE = """import pathlib, sys
from trioflux.stores.sqlite.file import open_file
with open_file(pathlib.Path(sys.argv[1])): pass"""


def create_sample(path, script=""):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"{SAMPLE.read_text()} {script}; PRAGMA journal_mode = WAL")
    return path


def dump_database(path):
    with closing(sqlite3.connect(path)) as db:
        pragmas = ("user_version", "auto_vacuum", "integrity_check")
        return [*db.iterdump(), *(db.execute(f"PRAGMA {name}").fetchone() for name in pragmas)]


async def test_a_fractional_token_count_is_repaired_and_damage_stays_in_its_session(tmp_path):
    script = """UPDATE messages SET message = CAST(
        replace(CAST(message AS TEXT), '"output_tokens":7', '"output_tokens":1.25') AS BLOB);
        UPDATE sessions SET record = x'7b' WHERE id = 'idle'"""
    store = SQLiteStore(create_sample(tmp_path / "db", script))
    async with store.open(records.build_config()):
        assert (await store.list_messages("done", 3, 4))[0].usage.output_tokens == 2
        with pytest.raises(StoreError):
            await store.get_session("idle")


async def test_migrated_sessions_count_towards_their_owners_quota(tmp_path):
    store = SQLiteStore(create_sample(tmp_path / "db"))
    async with store.open(records.build_config()):
        messages = [
            m for id in ("done", "waiting", "cut") for m in await store.list_messages(id, 0, 9)
        ]
    used_bytes = sum(len(encode_message(item)) for item in messages) + (4 + 4) * RECORD_BYTES

    def build_creation(session_id):
        return attrs.evolve(records.build_create_change(session_id, "ann"), checks_quota=True)

    async with store.open(records.build_config(max_user_bytes=used_bytes + RECORD_BYTES * 3 // 2)):
        await records.write_change(store, build_creation("fits"))
        with pytest.raises(TooLarge):
            await store.write(build_creation("exceeds"))
        await store.delete_session("idle")
        await records.write_change(store, build_creation("exceeds"))


async def test_a_migrated_file_loses_text_deleted_earlier_and_shrinks(tmp_path):
    script = """PRAGMA secure_delete = OFF;
        INSERT INTO messages VALUES (1, replace(hex(zeroblob(50000)), '0', 'confidential'));
        DELETE FROM messages WHERE key = 1"""
    path = create_sample(tmp_path / "db", script)
    assert b"confidential" in path.read_bytes()
    async with (store := SQLiteStore(path)).open(records.build_config()):
        await records.write_change(
            store, records.build_create_change(messages=[Message("user", "x" * 2_000_000)])
        )
        await store.delete_session("s")
        assert path.stat().st_size < 120_000
    assert b"confidential" not in path.read_bytes()


@pytest.mark.parametrize(
    ("suffix", "write_number"), [("-wal", 6), ("-wal", 30), (".db", 2), (".db", 12)]
)
async def test_a_killed_migration_is_completed_by_the_next_start(suffix, write_number, tmp_path):
    reference, path = create_sample(tmp_path / "reference"), create_sample(tmp_path / "trioflux.db")
    faults = {"KILL_FILE": suffix, "KILL_AT_WRITE": str(write_number)}
    env = os.environ | build_preload_environment(tmp_path) | faults
    killed = await trio.run_process([sys.executable, "-c", OPEN_FILE, path], env=env, check=False)
    assert killed.returncode == -signal.SIGKILL
    for item in (reference, path):
        async with SQLiteStore(item).open(records.build_config()):
            pass
    assert dump_database(path) == dump_database(reference)
    assert dump_database(path)[-3:] == [(2,), (2,), ("ok",)]


async def test_a_format_1_file_killed_inside_a_checkpoint_opens(tmp_path):
    path = create_sample(tmp_path / "trioflux.db")
    script = """import sqlite3, sys
sqlite3.connect(sys.argv[1]).executescript(
    "INSERT INTO chunks VALUES (1, 1, zeroblob(180000)); PRAGMA wal_checkpoint"
)"""
    env = os.environ | build_preload_environment(tmp_path)
    env |= {"KILL_FILE": ".db", "KILL_AT_WRITE": "3"}
    await trio.run_process([sys.executable, "-c", script, path], env=env, check=False)
    without_wal = sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)
    with closing(without_wal), pytest.raises(sqlite3.DatabaseError, match="malformed"):
        without_wal.execute("PRAGMA application_id")
    async with (store := SQLiteStore(path)).open(records.build_config()):
        assert len(await store.list_messages("done", 0, 9)) == 4
