"""The migration from Redis layout 1, on a sample that `samples/write_layout_1.py` wrote."""

import json
import time
from pathlib import Path

import pytest
import redis as redis_py
import trio

import trioflux
from support.agents import approval_agent
from support.observation import collect_frames, get_event_ids, get_payloads, get_terminal_reason
from support.records import build_config
from support.redis_server import RedisServer
from trioflux.core.errors import ConfigError, StoreError
from trioflux.stores.base import RECORD_BYTES
from trioflux.stores.redis import RedisStore, migration

SAMPLES = Path(__file__).with_name("samples")
EXTRA_MESSAGE_COUNT = 600


@pytest.fixture
def redis():
    with RedisServer() as server:
        load_sample(server.client)
        yield server


def load_sample(client):
    client.flushall()
    pipeline = client.pipeline()
    for line in (SAMPLES / "redis-layout-1.jsonl").read_text("utf-8").splitlines():
        pipeline.execute_command(*json.loads(line))
    pipeline.execute()
    for node in client.hkeys("trioflux:leases"):
        client.hset("trioflux:leases", node, 1)  # expired on any clock


def extend_history(client):
    """Make the session `waiting` several pages long, with token counts that need repair."""
    usage = {"input_tokens": 1.25, "output_tokens": 2, "complete": True}
    messages = [
        json.dumps({"role": "assistant", "content": str(index), "usage": usage})
        for index in range(EXTRA_MESSAGE_COUNT)
    ]
    client.rpush("trioflux:messages:waiting", *messages)


def get_converted_data(client):
    lists = [
        f"trioflux:{name}:{id}" for name in ("messages", "offsets") for id in ("waiting", "cut")
    ]
    hashes = ["user_bytes", "session:waiting", "session:cut", "turns:waiting", "turns:cut"]
    return (
        client.get("trioflux:format"),
        [client.lrange(key, 0, -1) for key in lists],
        [client.hgetall(f"trioflux:{name}") for name in hashes],
    )


async def open_and_close(url, node="new"):
    async with RedisStore(url).open(build_config(node)):
        pass


def set_old_lease(client, seconds):
    client.hset("trioflux:leases", "old", int((time.time() + seconds) * 1000))


async def test_a_pending_approval_can_be_approved(redis):
    async with trioflux.open_runtime(approval_agent, store=redis.url) as runtime:
        (info,) = (await runtime.list_sessions(user="ann")).sessions
        waiting = runtime.session(info.id, user="ann")
        assert get_payloads(await collect_frames(waiting.attach(0))) == ["one", "第二"]
        frames = await collect_frames(waiting.resume(info.interrupt["interrupt_id"], "approve"))
        assert get_event_ids(frames) == [7, 8, 9] and frames[0].payload["result"] == {"refunded": 5}
        assert (await waiting.messages())[1].content == "one第二"


async def test_a_turn_that_was_running_ends_with_its_text(redis):
    async with trioflux.open_runtime(approval_agent, store=redis.url) as runtime:
        cut = runtime.session("cut")
        assert get_terminal_reason(await collect_frames(cut.attach())) == "server_lost"
        assert (await cut.messages())[-1].content == "so far"
        assert get_event_ids(await collect_frames(cut.stream("next")))[0] == 3


async def test_an_early_stop_still_applies(redis):
    async with trioflux.open_runtime(approval_agent, store=redis.url) as runtime:
        stream = runtime.session("waiting", user="ann").stream("x", turn_id="early")
        assert get_terminal_reason(await collect_frames(stream)) == "stopped"
    assert not redis.client.exists("trioflux:stops:waiting")


async def test_sessions_are_indexed_by_update_time(redis):
    store = RedisStore(redis.url)
    async with store.open(build_config()):
        assert [record.id for record in await store.scan_sessions(9)] == ["waiting", "cut"]
        (record,) = await store.list_sessions("ann", 9, order="updated")
        assert (record.id, record.control.stopped_turn_ids) == ("waiting", ("early",))


async def test_records_are_repaired_and_counted_in_the_quota(redis):
    extend_history(redis.client)
    store = RedisStore(redis.url)
    async with store.open(build_config()):
        last_index = EXTRA_MESSAGE_COUNT + 3
        (message,) = await store.list_messages("waiting", last_index, last_index + 1)
        assert (message.content, message.usage.input_tokens) == (str(EXTRA_MESSAGE_COUNT - 1), 2)
        message_bytes = sum(map(len, redis.client.lrange("trioflux:messages:waiting", 0, -1)))
        user_bytes = int(redis.client.hget("trioflux:user_bytes", "ann"))
        assert user_bytes == message_bytes + 3 * RECORD_BYTES
        await store.delete_session("waiting")
        assert not redis.client.hexists("trioflux:user_bytes", "ann")


async def test_concurrent_nodes_convert_each_record_once(redis):
    extend_history(redis.client)
    await open_and_close(redis.url)
    expected = get_converted_data(redis.client)
    load_sample(redis.client)
    extend_history(redis.client)
    async with trio.open_nursery() as nursery:
        for node in "abcd":
            nursery.start_soon(open_and_close, redis.url, node)
    assert get_converted_data(redis.client) == expected


async def test_a_migration_that_is_cut_off_after_any_step_resumes(redis, monkeypatch):
    run_command, step_count, step_limit = migration.run_command, 0, None

    async def run_until_limit(*arguments):
        nonlocal step_count
        if step_count == step_limit:
            raise ConnectionError("cut off")
        step_count += 1
        return await run_command(*arguments)

    monkeypatch.setattr(migration, "run_command", run_until_limit)
    extend_history(redis.client)
    await open_and_close(redis.url)
    expected, total_steps = get_converted_data(redis.client), step_count
    assert total_steps >= 10
    for limit in range(1, total_steps):
        load_sample(redis.client)
        extend_history(redis.client)
        step_count, step_limit = 0, limit
        with pytest.raises(ConfigError, match="cut off"):
            await open_and_close(redis.url)
        assert redis.client.get("trioflux:format") == b"1 to 2"
        step_limit = None
        await open_and_close(redis.url)
        assert get_converted_data(redis.client) == expected


async def test_a_damaged_session_does_not_stop_the_migration(redis):
    redis.client.hset("trioflux:session:cut", "record", "{")
    redis.client.set("trioflux:session:mistyped", "x")
    store = RedisStore(redis.url)
    async with store.open(build_config()):
        assert (await store.get_session("waiting")).interrupt.call.id == "c1"
        with pytest.raises(StoreError, match="damaged"):
            await store.get_session("cut")


async def test_a_running_old_node_prevents_the_migration(redis):
    async def renew_old_lease():
        while True:
            await trio.sleep(0.05)
            set_old_lease(redis.client, 10)

    set_old_lease(redis.client, 10)
    expected = get_converted_data(redis.client)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(renew_old_lease)
        with pytest.raises(ConfigError, match=r"stop every 0\.1\.0 node"):
            await open_and_close(redis.url)
        nursery.cancel_scope.cancel()
    assert get_converted_data(redis.client) == expected


@pytest.mark.parametrize("database", ["layout 1", "empty"])
async def test_the_scripts_of_a_paused_old_node_fail_without_writing(redis, database):
    if database == "empty":
        redis.client.flushall()
    set_old_lease(redis.client, 0.3)
    await open_and_close(redis.url)
    change_count = redis.client.info("persistence")["rdb_changes_since_last_save"]
    delete_call = b"\x92\xa6delete\xa7waiting"
    for name, arguments in [("lease", (1, 1)), ("calls", (delete_call,))]:
        script = (SAMPLES / f"redis-layout-1-{name}.lua").read_bytes()
        with pytest.raises(redis_py.ResponseError, match="WRONGTYPE"):
            redis.client.eval(script, 0, "old", 10_000, *arguments)
    assert redis.client.info("persistence")["rdb_changes_since_last_save"] == change_count
