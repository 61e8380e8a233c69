"""`export_store` and `import_store`, checked through the runtime."""

import io

import attrs
import pytest

import trioflux
from support import records
from support.postgres_server import create_database
from support.redis_server import RedisServer
from support.turns import read_turn, send_message
from trioflux import ToolCall
from trioflux.core.errors import ConfigError, NotFound
from trioflux.core.frames import Chunk
from trioflux.core.records import QueuedTurn
from trioflux.stores import MemoryStore
from trioflux.stores.operations import open_store
from trioflux.stores.transfer import export_store, import_store

FILE_DATA = bytes(range(256)) * 2500


async def agent(turn):
    turn.state["count"] = turn.state.get("count", 0) + 1
    if turn.decision:
        turn.begin_call(call := turn.open_calls[0])
        await turn.add_result(call, "refunded")
    elif turn.content == "refund":
        await turn.end_step([ToolCall("call", "refund", {"amount": 3})])
        await turn.interrupt(turn.open_calls[0])
    await turn.emit("第三 \0 answer")


async def export_bytes(spec):
    await export_store(spec, output := io.BytesIO())
    return output.getvalue()


async def import_bytes(spec, data):
    return await import_store(spec, io.BytesIO(data))


async def read_session(runtime):
    session = await runtime.get_session("s", user="ann")
    replays = [(await read_turn(session, session.attach(after))).frames for after in (0, None)]
    messages = await session.messages(superseded=True)
    return await session.info(), messages, await session.get_state(), replays


async def read_file(runtime, file_id):
    return b"".join([part async for part in await runtime.files.get_parts(file_id, user="ann")])


async def create_deployment(spec, data=FILE_DATA):
    async with trioflux.open_runtime(agent, store=spec) as runtime:
        await runtime.create_session(id="empty")
        file = await runtime.files.upload(data, name="a.bin", user="ann")
        session = await runtime.create_session(user="ann", id="s", chat=("ag-ui", "chat"))
        await session.update(title="Title", metadata={"a": [1]})
        await send_message(session, "first", file.id)
        await read_turn(session, session.stream("replaced", message_id="m", turn_id="second"))
        result = await read_turn(session, session.stream("refund", rewind_to="m"))
        return file.id, result.frames[-1], await read_session(runtime)


async def test_a_deployment_moves_through_every_store_and_continues(tmp_path):
    file_id, interrupt, expected = await create_deployment(tmp_path / "source.db")
    assert any(message.superseded for message in expected[1])
    data = await export_bytes(tmp_path / "source.db")
    with RedisServer() as redis, create_database() as postgres:
        for spec in (redis.url, postgres.url, tmp_path / "target.db"):
            assert await import_bytes(spec, data) == (2, 1, 0)
            data = await export_bytes(spec)
            async with trioflux.open_runtime(agent, store=spec) as runtime:
                assert await read_session(runtime) == expected
                assert (await runtime.store.get_turn("s", "second")).ending.reason == "complete"
                session = await runtime.get_session("s", user="ann")
                stream = session.resume(interrupt.payload["interrupt_id"], "approve")
                frames = (await read_turn(session, stream)).frames
                assert int(frames[0].event_id) == int(interrupt.event_id) + 1
                assert frames[-1].payload["reason"] == "complete"
                approved = await read_session(runtime)
                assert "refunded" in [message.content for message in approved[1]]
            assert await import_bytes(spec, data) == (0, 0, 2)
            async with trioflux.open_runtime(agent, store=spec) as runtime:
                assert await read_session(runtime) == approved
                await runtime.store.delete_expired_files(1e12)
                assert await read_file(runtime, file_id) == FILE_DATA
                await runtime.store.delete_session("s")
                with pytest.raises(NotFound):
                    await runtime.files.read(file_id, user="ann")


async def test_expired_frames_a_running_turn_and_a_queue_move_through_every_store(tmp_path):
    async with open_store(MemoryStore()) as source:
        record = await records.write_change(source, records.build_create_change())
        for turn_id in ("a", "b"):
            record = await records.write_turn(source, record, turn_id)
        await source.delete_expired_frames(1e12, set())
        record = attrs.evolve(
            record, control=attrs.evolve(record.control, queue=(QueuedTurn("q", "digest", ""),))
        )
        start = attrs.evolve(records.build_start_change(record), entries={"journal/0": b"\xff"})
        record = await records.write_change(source, start)
        assert await source.append(record, chunk := records.build_chunk(7, "x"))
        expected = await source.get_session("s")
    data = await export_bytes(source)
    with RedisServer() as redis, create_database() as postgres:
        for spec in (redis.url, postgres.url, tmp_path / "target.db"):
            await import_bytes(spec, data)
            assert await export_bytes(spec) == data
            async with open_store(spec) as store:
                assert await store.get_session("s") == expected
                assert await store.list_orphaned_sessions() == ["s"]
                assert await store.get_entry("s", "journal/0") == b"\xff"
                await store.delete_expired_frames(1e12, set())
                assert await store.read_chunks("s", 0, 7) == [chunk]


async def test_an_import_that_is_truncated_at_any_line_can_be_repeated():
    file_id, _, expected = await create_deployment(source := MemoryStore(), b"data")
    lines = (data := await export_bytes(source)).splitlines(keepends=True)
    for line_count in range(1, len(lines)):
        with pytest.raises(ConfigError, match=f"truncated at line {line_count + 1}"):
            await import_bytes(target := MemoryStore(), b"".join(lines[:line_count]) + b"{")
        await import_bytes(target, data)
        async with trioflux.open_runtime(agent, store=target) as runtime:
            assert await read_session(runtime) == expected
            assert await read_file(runtime, file_id) == b"data"


async def test_sqlite_refuses_frame_ids_above_its_limit(tmp_path):
    async with open_store(MemoryStore()) as source:
        record = await records.write_change(source, records.build_create_change())
        await records.write_change(source, records.build_change(record, chunk=Chunk(1, 2**50, b"")))
    with pytest.raises(ConfigError, match="SQLite's limit"):
        await import_bytes(tmp_path / "target.db", await export_bytes(source))
