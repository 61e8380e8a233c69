"""A steering message is delivered exactly once."""

import pytest
import trio

from support.crashes import PersistentMemoryStore
from support.nodes import open_cluster
from support.observation import collect_frames, get_payloads, get_terminal_reason
from support.redis_server import RedisServer
from trioflux import ToolCall, open_runtime, resumable

STEER = {"if_busy": "steer", "turn_id": "steer"}


@resumable
async def agent(turn):
    """Runs a call for a second, then takes a second to list the user's messages."""
    if turn.content in ("go", "ask"):
        await turn.end_step([ToolCall("c", "f")], defer=True)
    for call in turn.open_calls:
        await trio.sleep(0.2)
        if turn.content == "ask":
            await turn.interrupt(call)
        await turn.add_result(call, "ok")
    await turn.emit(",".join(m.content for m in turn.messages if m.role == "user"))
    await trio.sleep(0.2)


async def get_history(session):
    return [message.content for message in await session.messages()]


async def test_it_joins_at_the_next_step_and_a_repeat_follows_that_turn(autojump_clock):
    async with open_runtime(agent) as runtime:
        async with (session := await runtime.create_session()).stream("go"):
            frames = await collect_frames(session.stream("also", **STEER))
        assert get_payloads(frames, "message") == [
            {"id": "steer-0", "role": "user", "content": "also"}
        ]
        assert await collect_frames(session.stream("also", **STEER)) == frames
        await trio.sleep(1)
        assert await get_history(session) == ["go", "", "ok", "also", "go,also"]
        assert runtime.statistics().live_turns == 0


async def test_it_starts_the_next_turn_if_the_running_one_completes_first(autojump_clock):
    async with open_runtime(agent) as runtime:
        async with (session := await runtime.create_session()).stream("go"):
            await trio.sleep(0.3)
            frames = await collect_frames(session.stream("late", **STEER))
        following = await collect_frames(session.attach(frames[-1].event_id))
        assert (get_payloads(frames), get_payloads(following)) == (["go"], ["go,late"])


@pytest.mark.parametrize("turn_id", [None, "t"])
async def test_it_is_stored_unanswered_after_a_stop(turn_id, autojump_clock):
    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        async with session.stream("plain", turn_id="t"), session.stream("also", **STEER):
            await session.stop(turn_id)
        await trio.sleep(1)
        assert await get_history(session) == ["plain", "plain", "also"]


async def test_it_waits_for_a_decision_at_no_cost(autojump_clock):
    async with open_runtime(agent) as runtime:
        async with (session := await runtime.create_session()).stream("ask"):
            interrupt = (await collect_frames(session.stream("also", **STEER)))[-1].payload
        await trio.sleep(10_000)
        assert runtime.statistics().live_turns == 0
        frames = await collect_frames(session.resume(interrupt["interrupt_id"], "approve"))
        assert get_payloads(frames) == ["ask,also"]


@pytest.mark.parametrize("seconds", [0.1, 0.3])
async def test_it_survives_a_crash_before_and_after_it_joins(seconds, autojump_clock):
    async with open_runtime(agent, store=(store := PersistentMemoryStore())) as runtime:
        session = runtime.session("s")
        async with session.stream("go", create=True), session.stream("also", **STEER):
            await trio.sleep(seconds)
            store = store.take_snapshot()
    async with open_runtime(agent, store=store) as runtime:
        await trio.sleep(5)
        assert (await runtime.session("s").info()).status == "done"
        assert await get_history(runtime.session("s")) == ["go", "", "ok", "also", "go,also"]


async def test_it_joins_a_turn_on_another_node_that_is_then_handed_over():
    with RedisServer() as redis:
        async with open_cluster(redis, agent, lease_seconds=3000) as cluster:
            a, b = cluster.sessions
            async with a.stream("go"), b.stream("also", **STEER) as reader:
                frames = [await anext(reader) for _ in range(4)]
                await cluster.runtimes[0].drain(0)
                with trio.fail_after(20):
                    frames += [frame async for frame in reader]
            assert (get_payloads(frames), get_terminal_reason(frames)) == (["go,also"], "complete")
            assert frames[-1].payload["attempts"] == 2
