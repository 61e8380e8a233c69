import random
import sqlite3
from contextlib import closing
from pathlib import Path

import attrs
import pytest
import trio

from support import records
from support.agents import approval_agent, counting_agent
from support.disk_faults import limit_file_size
from support.observation import (
    collect_frames,
    get_event_ids,
    get_payloads,
    get_terminal_reason,
    wait_until,
)
from trioflux import ConfigError, StoreError, open_runtime
from trioflux.core.frames import Chunk
from trioflux.stores import choose_store
from trioflux.stores.sqlite.frames import FrameTables

SAMPLES = Path(__file__).with_name("samples")


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


async def test_the_sample_of_format_1_opens_whole(tmp_path):
    """A killed server wrote the sample. Never regenerate it with newer code."""
    run_sql(tmp_path / "db", (SAMPLES / "sqlite-format-1.sql").read_text())
    async with open_runtime(approval_agent, store=tmp_path / "db") as runtime:
        listed = (await runtime.list_sessions(user="ann")).sessions
        assert [(info.id, info.status) for info in listed] == [
            ("idle", "idle"),
            ("cut", "error"),
            ("waiting", "interrupted"),
            ("done", "done"),
        ]
        done, waiting, cut = (runtime.session(id, user="ann") for id in ("done", "waiting", "cut"))

        history = await done.messages()
        assert [m.role for m in history] == ["user", "assistant", "tool", "assistant"]
        assert (history[0].content, history[0].attachment_ids) == ("退款", ("file-1",))
        assert history[1].provider_state == {"signature": "abc"}
        assert (history[2].modified_args, history[3].usage.output_tokens) == ({"amount": 2}, 7)
        replayed = await collect_frames(done.stream("退款", ["file-1"], turn_id="first"))
        assert (get_event_ids(replayed), get_terminal_reason(replayed)) == (
            [1, 2, 3, 4],
            "interrupt",
        )
        assert (
            get_terminal_reason(await collect_frames(done.stream("x", turn_id="stopped early")))
            == "stopped"
        )

        approved = await collect_frames(
            waiting.resume(listed[2].interrupt["interrupt_id"], "approve")
        )
        assert get_payloads(approved, "turn.tool_result")[0]["result"] == {"refunded": 5}

        frames = await collect_frames(cut.attach())
        assert (get_payloads(frames), get_terminal_reason(frames)) == (
            ["half ", "an answer"],
            "server_lost",
        )
        assert (await cut.messages())[-1].content == "half an answer"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("PRAGMA journal_mode = WAL; CREATE TABLE theirs (x)", "another program's"),
        (f"PRAGMA application_id = {int.from_bytes(b'tflx')}; PRAGMA user_version = 99", "newer"),
        (None, "not a database"),
    ],
)
async def test_a_newer_or_foreign_file_is_refused_untouched(script, cause, tmp_path):
    path = tmp_path / "db"
    run_sql(path, script) if script else path.write_text("notes\n" * 100)
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=cause):
        async with open_runtime(counting_agent, store=path):
            pass
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


async def test_one_runtime_owns_a_file_by_any_of_its_names(tmp_path):
    (tmp_path / "link").symlink_to(path := tmp_path / "new directory" / "a?b#c.db")
    async with open_runtime(counting_agent, store=path) as runtime:
        session = await runtime.create_session()
        with pytest.raises(ConfigError, match="in use"):
            async with open_runtime(counting_agent, store=tmp_path / "link"):
                pass
        await collect_frames(session.stream("1"))
    async with open_runtime(counting_agent, store=tmp_path / "link") as runtime:
        assert len(await runtime.session(session.id).messages()) == 2


async def test_sessions_with_frames_waiting_share_a_commit(tmp_path, monkeypatch):
    start_event, sizes, append = trio.Event(), [], FrameTables.append_chunks

    async def agent(turn):
        await start_event.wait()
        await turn.emit("x")

    def count_appends(self, appends):
        sizes.append(len(appends))
        return append(self, appends)

    monkeypatch.setattr(FrameTables, "append_chunks", count_appends)
    async with open_runtime(agent, store=tmp_path / "db") as runtime:
        for _ in range(100):
            async with (await runtime.create_session()).stream("go"):
                pass
        start_event.set()
        await wait_until(lambda: not runtime.statistics().live_turns)
    assert sum(sizes) == 100 and sum(map(bool, sizes)) <= 3


def dump_database(path):
    with closing(sqlite3.connect(path)) as db:
        return "\n".join(db.iterdump())


@pytest.mark.parametrize("seed", range(3))
async def test_journalled_frames_survive_reopening(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("trioflux.stores.sqlite.frames._TAIL_BYTES", 500)
    monkeypatch.setattr("trioflux.stores.sqlite.frames._JOURNAL_ROWS", 16)
    rng, latest, logs = random.Random(seed), {}, {}

    async def apply_random_step(store, id):
        record, log = latest.get(id), logs.setdefault(id, [])
        chunk, random_value = records.build_chunk(len(log) + 1, f"{id}{rng.random()}"), rng.random()
        if record is None:
            latest[id] = await records.start_session(store, id)
        elif random_value < 0.03:
            await store.delete_session(id)
            del latest[id], logs[id]
        elif record.status != "running":
            latest[id] = await records.write_change(
                store, records.build_start_change(record, f"t{len(log)}")
            )
        else:
            log.append(chunk)
            if random_value < 0.08:
                latest[id] = await records.write_change(
                    store, records.build_end_change(record, chunk)
                )
            elif random_value < 0.13:
                latest[id] = await records.write_change(
                    store, records.build_change(record, chunk=chunk)
                )
            else:
                assert await store.append(record, chunk)
                latest[id] = attrs.evolve(record, last_id=chunk.last_id)

    for _ in range(20):
        store = choose_store(tmp_path / "db")
        async with store.open(records.build_config()):
            for id, log in logs.items():
                assert await store.get_session(id) == latest[id]
                if until := rng.randint(0, len(log)):
                    assert Chunk.join(await store.read_chunks(id, 0, until)) == Chunk.join(
                        log[:until]
                    )
            for _ in range(rng.randrange(60)):
                await apply_random_step(store, rng.choice("abcd"))


@pytest.mark.parametrize("cause", ["deleted", "expired"])
async def test_removed_frames_do_not_stay_in_the_journal(cause, tmp_path):
    store = choose_store(path := tmp_path / "db")
    async with store.open(records.build_config()):
        await store.append(
            record := await records.start_session(store), records.build_chunk(1, "secret")
        )
        await records.write_change(
            store, records.build_end_change(record, records.build_chunk(2, "end"))
        )
        assert dump_database(path).count(b"secret".hex().upper()) == 2
        await (
            store.delete_session("s")
            if cause == "deleted"
            else store.delete_expired_frames(1000.0, set())
        )
        assert b"secret".hex().upper() not in dump_database(path)


async def test_a_full_disk_ends_the_turn_and_the_store_recovers_when_space_is_free(tmp_path):
    async with open_runtime(counting_agent, store=tmp_path / "db") as runtime:
        session = await runtime.create_session()
        with limit_file_size(1_000_000):
            *received, last = await collect_frames(session.stream("1000000"))
            assert received and (last.event_id, last.payload["code"]) == (None, "store_error")
            with pytest.raises(StoreError):
                await runtime.check_health()
            assert (await collect_frames(session.attach(0)))[:-1] == received
        await wait_until(lambda: not runtime.statistics().live_turns)
        await runtime.check_health()
        saved = await collect_frames(session.attach(0))
        assert saved[: len(received)] == received and get_terminal_reason(saved) == "store_error"
        assert get_event_ids(await collect_frames(session.stream("1")))[0] == len(saved) + 1
