"""What a runtime does with the turns that a crashed one left in the store."""

import copy

import pytest
import trio

from support.agents import ControllableAgent
from support.observation import collect_frames, get_payloads, get_terminal_reason
from trioflux import TooLarge, open_runtime
from trioflux.stores import MemoryStore


@pytest.fixture
async def crashed_store(autojump_clock):
    """A store as it was with one turn running and three queued, of which `c` was stopped."""
    async with open_runtime(ControllableAgent(), store=(store := MemoryStore())) as runtime:
        session = await runtime.create_session(id="s")
        for content in ("hang", "b", "c", "d"):
            async with session.stream(content, turn_id=content, if_busy="queue"):
                await trio.sleep(1)
        await session.stop("c")
        return copy.deepcopy(store)


async def test_queued_turns_run_in_order_with_no_request(crashed_store, autojump_clock):
    async with open_runtime(agent := ControllableAgent(), store=crashed_store) as runtime:
        await trio.sleep(1)
        assert agent.started == ["b", "d"]
        turns = [await runtime.session("s").turn(id) for id in ("hang", "b", "c", "d")]
        reasons = [get_terminal_reason([turn.ending]) for turn in turns]
        assert reasons == ["server_lost", "complete", "stopped", "complete"]
        assert await crashed_store.list_orphaned_sessions() == []


async def test_a_repeated_send_attaches_to_its_recovered_turn(crashed_store, autojump_clock):
    async with open_runtime(agent := ControllableAgent(), store=crashed_store) as runtime:
        frames = await collect_frames(runtime.session("s").stream("d", turn_id="d"))
        assert (get_payloads(frames), agent.started) == (["d"], ["b", "d"])


async def test_a_stop_ends_recovered_turns_before_they_run(crashed_store, autojump_clock):
    async with open_runtime(agent := ControllableAgent(), store=crashed_store) as runtime:
        assert await runtime.session("s").stop()
        await trio.sleep(1)
        assert (agent.started, (await runtime.session("s").info()).turn_id) == ([], "d")


async def test_a_replace_that_is_over_the_quota_stops_nothing(autojump_clock):
    async with open_runtime(agent := ControllableAgent(), max_session_bytes=10_000) as runtime:
        session = await runtime.create_session()
        async with session.stream("hang"):
            with pytest.raises(TooLarge):
                await collect_frames(session.stream("x" * 20_000, if_busy="replace"))
            await trio.sleep(1)
            assert agent.running == 1
