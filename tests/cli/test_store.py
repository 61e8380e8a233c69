"""`trioflux store`, with the commands of docs/stores.md."""

import json
import shlex
import sqlite3
from contextlib import closing

import pytest
import trio
from click.testing import CliRunner

from support import records
from support.docs import read_code_blocks
from support.http_client import create_session_path, open_http_client, open_stream, parse_frames
from support.observation import get_terminal_reason
from support.server import ServerProcess
from trioflux import Message
from trioflux.cli import main
from trioflux.core.records import FileRecord
from trioflux.stores import SQLiteStore


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_store_command(*args, env=None):
    return CliRunner().invoke(main, ["store", *args], env=env, catch_exceptions=False)


async def create_store(path, session_id="s"):
    async with (store := SQLiteStore(path)).open(records.build_config()):
        messages = [Message("user", "x" * 100_000)]
        await records.write_change(
            store, records.build_create_change(session_id, messages=messages)
        )


async def list_session_ids(path):
    async with (store := SQLiteStore(path)).open(records.build_config()):
        return [item.id for item in await store.list_sessions(None, 10, None)]


async def test_a_backup_of_a_busy_server_is_restored_over_a_crashed_store(tmp_path):
    backup, restore = (shlex.split(item)[2:] for item in read_code_blocks("docs/stores.md", "sh"))
    with ServerProcess("support.agents:counting_agent", cwd=tmp_path) as server:
        async with open_http_client(server) as client:
            kept, busy = await create_session_path(client), await create_session_path(client)
            original = await client.post(f"{kept}/stream", json={"content": "3"})
            async with open_stream(
                client, "POST", f"{busy}/stream", json={"content": "900 0.001"}
            ) as response:
                await response.read_frame()
                assert (await trio.to_thread.run_sync(run_store_command, *backup)).exit_code == 0
            later = await create_session_path(client)
        assert (tmp_path / backup[1]).stat().st_mode & 0o777 == 0o600
        refused = run_store_command(*restore)
        assert refused.exit_code == 1 and "in use" in refused.output
        server.kill()
        assert (tmp_path / "trioflux.db-wal").stat().st_size
        assert run_store_command(*restore).exit_code == 0
        server.start()
        async with open_http_client(server) as client:
            replayed = await client.get(f"{kept}/stream?after=0")
            assert parse_frames(replayed.content) == parse_frames(original.content)
            assert (
                get_terminal_reason(parse_frames((await client.get(f"{busy}/stream")).content))
                == "server_lost"
            )
            assert (await client.get(later)).status_code == 404


async def test_a_backup_replaces_an_earlier_one_and_restores_a_damaged_or_missing_store(tmp_path):
    env = {"TRIOFLUX_STORE": "data/a?b.db"}
    for session_id in ("first", "second"):
        await create_store("data/a?b.db", session_id)
        assert run_store_command("backup", "copy.db", env=env).exit_code == 0
    (tmp_path / "data/a?b.db").write_text("damaged" * 1000)
    for path in ("data/a?b.db", "new/store.db"):
        assert run_store_command("restore", "copy.db", "--store", path).exit_code == 0
        assert await list_session_ids(path) == ["second", "first"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("backup copy.db --store memory", "SQLite file"),
        ("restore good.db --store redis://localhost", "SQLite file"),
        ("backup copy.db --store missing.db", "no file"),
        ("backup trioflux.db", "own files"),
        ("backup trioflux.db-wal", "own files"),
        ("backup trioflux.db --store good.db", "is a store"),
        ("backup notes.txt", "not a database"),
        ("backup foreign.db", "another program's"),
        ("restore missing.db", "no file"),
        ("restore empty.db", "empty"),
        ("restore notes.txt", "not a database"),
        ("restore foreign.db", "another program's"),
        ("restore truncated.db", "malformed"),
        ("restore zeroed.db", "malformed"),
        ("restore good.db --store notes.txt", "not a database"),
        ("restore good.db --store foreign.db", "another program's"),
    ],
)
async def test_a_refused_command_names_the_cause_and_changes_no_file(command, cause, tmp_path):
    await create_store("trioflux.db")
    run_store_command("backup", "good.db")
    good = (tmp_path / "good.db").read_bytes()
    (tmp_path / "truncated.db").write_bytes(good[:-8192])
    (tmp_path / "zeroed.db").write_bytes(good[:-40960] + bytes(40960))
    (tmp_path / "empty.db").touch()
    (tmp_path / "notes.txt").write_text("notes\n" * 100)
    with closing(sqlite3.connect("foreign.db")) as db:
        db.execute("CREATE TABLE theirs (x)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_store_command(*command.split())
    assert result.exit_code == 1 and cause in result.output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_delete_user_removes_only_that_users_sessions_and_files():
    async def create_users():
        async with (store := SQLiteStore("trioflux.db")).open(records.build_config()):
            for user in ("ann", "bob"):
                await records.write_change(store, records.build_create_change(user, user))
                await store.write_file(FileRecord(user, user, "name", "text/plain", 1e12))

    assert "there is no store" in run_store_command("delete-user", "ann").output
    trio.run(create_users)
    lines = run_store_command("list").output.splitlines()
    assert [json.loads(line)["user"] for line in lines] == ["ann", "bob"]
    for user, count in [("ann", 1), ("ann", 0), ("bob", 1)]:
        output = run_store_command("delete-user", user).output
        assert output == f"Deleted sessions: {count}, files: {count}\n"


def test_export_and_import_use_a_file_or_the_standard_streams(tmp_path):
    trio.run(create_store, "trioflux.db")
    for _ in range(2):
        assert run_store_command("export", "all.jsonl").exit_code == 0
    assert (tmp_path / "all.jsonl").stat().st_mode & 0o777 == 0o600
    data = run_store_command("export").stdout_bytes
    assert data == (tmp_path / "all.jsonl").read_bytes()
    result = run_store_command("import", "all.jsonl", "--store", "a.db")
    assert result.stderr == "Imported sessions: 1, files: 0. Skipped existing sessions: 0\n"
    windows_data = b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")
    CliRunner().invoke(main, ["store", "import", "--store", "b.db"], input=windows_data)
    assert trio.run(list_session_ids, "a.db") == trio.run(list_session_ids, "b.db") == ["s"]

    (tmp_path / "truncated.jsonl").write_bytes(data[:-100])
    (tmp_path / "damaged.jsonl").write_bytes(data.replace(b'"messages"', b'"other"'))
    for command, cause in [
        ("export trioflux.db", "is not an export"),
        ("export missing/all.jsonl", "No such file"),
        ("export --store missing.db", "there is no store"),
        ("import all.jsonl --store memory", "persistent"),
        ("import a.db", "not the output of"),
        ("import truncated.jsonl --store c.db", "truncated at line 3"),
        ("import damaged.jsonl --store c.db", "damaged at line 3"),
    ]:
        result = run_store_command(*command.split())
        assert result.exit_code == 1 and cause in result.output
