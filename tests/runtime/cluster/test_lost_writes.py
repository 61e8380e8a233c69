"""Restarts and failovers of Redis: an id never names two frames, and intact turns continue."""

import os
from contextlib import asynccontextmanager

import pytest
import trio

import trioflux
from support.observation import (
    collect_frames,
    get_event_ids,
    get_payloads,
    get_terminal_reason,
    wait_until,
)
from support.redis_server import RedisServer
from support.server import ServerProcess
from trioflux.client import open_client
from trioflux.core.errors import Gone
from trioflux.stores.redis import RedisStore


class Agent:
    """Emits `kept`. For the message `wait`, it then emits what the test sends, until None."""

    def __init__(self):
        self.texts, self._received = trio.open_memory_channel(10)

    async def __call__(self, turn):
        await turn.emit("kept")
        while turn.content == "wait" and (text := await self._received.receive()):
            await turn.emit(text)


@pytest.fixture
def everysec_redis():
    with RedisServer("--appendfsync", "everysec") as server:
        yield server


@asynccontextmanager
async def open_node(redis, agent=None):
    store = RedisStore(redis.url, allow_forgetful=True)
    async with trioflux.open_runtime(agent or Agent(), store=store) as runtime:
        yield runtime


def get_aof_position(redis):
    """Return the path and size of the append-only file, for `crash_and_truncate`."""
    (path,) = redis.directory.glob("appendonlydir/*.incr.aof")
    while redis.client.info("persistence")["aof_buffer_length"]:
        pass
    return path, path.stat().st_size


def crash_and_truncate(redis, position):
    redis.kill()
    os.truncate(*position)
    redis.start()


async def expect_gone(stream):
    with pytest.raises(Gone):
        await collect_frames(stream)


@pytest.mark.parametrize(("policy", "shutdown"), [("always", "kill"), ("everysec", "stop")])
async def test_a_restart_that_lost_nothing_keeps_running_turns(policy, shutdown):
    agent = Agent()
    with RedisServer("--appendfsync", policy) as redis:
        async with open_node(redis, agent) as first, open_node(redis) as second:
            session = await first.create_session()
            async with session.stream("wait") as reader:
                frames = [await anext(reader)]
                for _ in range(2):
                    getattr(redis, shutdown)()
                    redis.start()
                    assert (await second.session(session.id).info()).status == "running"
                    await agent.texts.send("more")
                    frames.append(await anext(reader))
                await agent.texts.send(None)
                frames += [frame async for frame in reader]
            assert (
                get_event_ids(frames) == [1, 2, 3, 4] and get_terminal_reason(frames) == "complete"
            )
            assert await collect_frames(second.session(session.id).attach(1)) == frames[1:]


async def test_with_appendfsync_always_ids_stay_consecutive_when_everything_restarts(redis):
    async with open_node(redis) as runtime:
        session = await runtime.create_session()
        await collect_frames(session.stream("one"))
    redis.kill()
    redis.start()
    async with open_node(redis) as runtime:
        assert get_event_ids(await collect_frames(runtime.session(session.id).stream("two"))) == [
            3,
            4,
        ]


async def test_lost_ids_are_not_reused_when_every_node_restarts_too(everysec_redis):
    async with open_node(everysec_redis) as runtime:
        session_id = (session := await runtime.create_session()).id
        kept = await collect_frames(session.stream("one"))
        position = get_aof_position(everysec_redis)
        lost_ids = get_event_ids(await collect_frames(session.stream("lost")))
    for _ in range(2):  # the second crash also loses the record of the first gap
        crash_and_truncate(everysec_redis, position)
        async with open_node(everysec_redis) as runtime:
            session = runtime.session(session_id)
            await expect_gone(session.attach(lost_ids[-1]))
            last_id = (await session.info()).last_event_id
            assert (
                await collect_frames(session.attach(last_id))
                == await collect_frames(session.attach(2))
                == []
            )
            frames = await collect_frames(session.stream("two", turn_id="two"))
            assert get_event_ids(frames)[0] > max(lost_ids)
            for cursor in [2, *lost_ids]:
                await expect_gone(session.attach(cursor))
            assert await collect_frames(session.attach(0)) == kept
            assert await collect_frames(session.attach(last_id)) == frames
            assert await collect_frames(session.attach(get_event_ids(frames)[0])) == frames[1:]
            assert (await session.turn(after=2)).id == "two"
            lost_ids += get_event_ids(frames)


@pytest.mark.parametrize("policy", ["everysec", "always"])  # with `always`, a restored backup
async def test_a_running_turn_that_lost_frames_ends_and_its_cursors_are_gone(policy):
    agent = Agent()
    with RedisServer("--appendfsync", policy) as redis:
        async with open_node(redis, agent) as runtime:
            session = await runtime.create_session()
            async with session.stream("wait", turn_id="cut") as reader:
                await anext(reader)
                position = get_aof_position(redis)
                await agent.texts.send("lost")
                await anext(reader)
                crash_and_truncate(redis, position)
                with pytest.raises(Gone):
                    await anext(reader)
            frames = await collect_frames(session.stream("next", if_busy="queue"))
            assert get_payloads(frames) == ["kept"] and get_event_ids(frames)[0] > 3
            for cursor in (0, 1, 2, 3):
                await expect_gone(session.attach(cursor))
            turn = await session.turn(after=2)
            assert (turn.id, turn.ending.payload["code"]) == ("cut", "server_lost")
            assert turn.messages[-1].content == "kept"


async def test_a_failover_skips_ids_even_with_appendfsync_always():
    with (
        RedisServer("--repl-diskless-sync-delay", 0) as primary,
        RedisServer() as replica,
    ):
        async with open_node(primary) as runtime:
            session = await runtime.create_session()
            await collect_frames(session.stream("one"))
            replica.client.replicaof("127.0.0.1", primary.port)
            await wait_until(lambda: replica.client.info().get("master_link_status") == "up")
            replica.client.replicaof("NO", "ONE")
            assert get_event_ids(await collect_frames(session.stream("lost"))) == [3, 4]
        async with open_node(replica) as runtime:
            session = runtime.session(session.id)
            assert get_event_ids(await collect_frames(session.stream("two")))[0] > 4
            await expect_gone(session.attach(3))


async def test_frames_with_ids_after_a_gap_expire(everysec_redis):
    async with open_node(everysec_redis) as runtime:
        session = await runtime.create_session()
    everysec_redis.stop()
    everysec_redis.start()
    store = RedisStore(everysec_redis.url, allow_forgetful=True)
    async with trioflux.open_runtime(Agent(), store=store) as runtime:
        session = runtime.session(session.id)
        frames = await collect_frames(session.stream("one"))
        assert await collect_frames(session.attach(0)) == frames
        await store.delete_expired_frames(1e12, set())
        assert not everysec_redis.client.exists(f"trioflux:log:{session.id}")


AGENT_SOURCE = """
import os, trio

async def agent(turn):
    await turn.emit("kept")
    if turn.content == "wait":
        while not os.path.exists("continue"):
            await trio.sleep(0.01)
        await turn.emit("lost")
        await trio.sleep_forever()
"""


async def test_the_client_recovers_from_history(everysec_redis, tmp_path):
    (tmp_path / "mine.py").write_text(AGENT_SOURCE)
    options = ["mine:agent", "--store", everysec_redis.url, "--allow-forgetful-redis"]
    with ServerProcess(*options, cwd=tmp_path) as server:
        async with open_client(server.url) as client:
            session = await client.create_session()
            async with session.stream("wait") as stream:
                frames = [await anext(stream)]
                position = get_aof_position(everysec_redis)
                (tmp_path / "continue").touch()
                frames.append(await anext(stream))
                crash_and_truncate(everysec_redis, position)
                frames += [frame async for frame in stream]
            assert get_payloads(frames) == ["kept", "lost", "kept"] and frames[2].replaces
            assert get_terminal_reason(frames) == "server_lost"
            frames = await collect_frames(session.stream("next"))
            assert get_payloads(frames) == ["kept"] and get_terminal_reason(frames) == "complete"
        assert "Traceback" not in server.log
