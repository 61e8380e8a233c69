import pytest
import trio

from support.agents import counting_agent
from support.observation import (
    collect_frames,
    get_all_tasks,
    get_event_ids,
    get_payloads,
    get_terminal_reason,
)
from trioflux import StoreError, ToolCall, open_runtime
from trioflux.stores import MemoryStore


class FlakyStore(MemoryStore):
    """After `fails_after` more writes, each fails: before it is applied, or just after."""

    def __init__(self, applies):
        super().__init__()
        self.applies, self.fails_after = applies, float("inf")

    async def write(self, change):
        return await self._attempt(super().write, change)

    async def append(self, session, chunk):
        return await self._attempt(super().append, session, chunk)

    async def _attempt(self, write, *arguments):
        self.fails_after -= 1
        if self.fails_after >= 0:
            return await write(*arguments)
        if self.applies:
            await write(*arguments)
        raise StoreError("the disk is full")


@pytest.mark.parametrize("applies", [False, True])
@pytest.mark.parametrize("good_writes", range(1, 7))
async def test_a_turn_ends_as_store_error_and_is_saved_when_the_store_returns(
    applies, good_writes, autojump_clock
):
    store, ran = FlakyStore(applies), []

    async def agent(turn):
        await turn.emit("a")
        await trio.sleep(1)
        await turn.end_step([call := ToolCall("c", "f")])
        ran.append(call)
        await turn.add_result(call, "ok")
        await counting_agent(turn)

    async with open_runtime(agent, store=store) as runtime:
        idle = get_all_tasks()
        session = await runtime.create_session()
        store.fails_after = good_writes
        *seen, last = await collect_frames(session.stream("2 1"))
        assert (last.event_id, last.payload["code"]) == (None, "store_error")
        assert bool(ran) == (good_writes > 2)
        with pytest.raises(StoreError):
            await collect_frames(session.stream("1"))
        assert not await session.stop()

        store.fails_after = float("inf")
        await trio.sleep(1)
        assert get_all_tasks() == idle
        saved = await collect_frames(session.attach(0))
        assert saved[: len(seen)] == seen and get_event_ids(saved) == list(range(1, len(saved) + 1))
        assert get_terminal_reason(saved) == (
            "complete" if applies and good_writes == 6 else "store_error"
        )
        history = await session.messages()
        assistant_text = "".join(m.content for m in history if m.role == "assistant")
        assert assistant_text == "".join(get_payloads(saved))
        assert sum(len(m.tool_calls) for m in history) == sum(m.role == "tool" for m in history)
        assert get_event_ids(await collect_frames(session.stream("1")))[0] == len(saved) + 1


async def test_a_start_that_failed_but_was_applied_does_not_block_the_session(autojump_clock):
    store = FlakyStore(applies=True)
    async with open_runtime(counting_agent, store=store) as runtime:
        session = await runtime.create_session()
        store.fails_after = 0
        with pytest.raises(StoreError):
            await collect_frames(session.stream("1"))
        store.fails_after = float("inf")
        assert get_terminal_reason(await collect_frames(session.stream("1"))) == "complete"


async def test_closing_does_not_wait_for_a_failed_store(autojump_clock):
    store = FlakyStore(applies=False)
    async with open_runtime(counting_agent, store=store) as runtime:
        session = await runtime.create_session()
        store.fails_after = 2
        await collect_frames(session.stream("5 1"))
    store.fails_after = float("inf")
    async with open_runtime(counting_agent, store=store) as runtime:
        session = await runtime.get_session(session.id)
        assert get_terminal_reason(await collect_frames(session.attach())) == "server_lost"
        assert (await session.messages())[-1].content == "1"


async def test_a_writer_stops_retrying_at_the_wall_clock(autojump_clock):
    store = FlakyStore(applies=False)
    async with open_runtime(counting_agent, store=store, max_wall_seconds=10) as runtime:
        idle = get_all_tasks()
        session = await runtime.create_session()
        store.fails_after = 2
        await collect_frames(session.stream("5 1"))
        await trio.sleep(8.5)
        assert get_all_tasks() == idle


async def test_a_store_that_takes_no_writes_can_be_read_and_deleted_from(autojump_clock):
    store = FlakyStore(applies=False)
    async with open_runtime(counting_agent, store=store) as runtime:
        session = await runtime.create_session()
        store.fails_after = 2
        await collect_frames(session.stream("5 1"))
    async with open_runtime(counting_agent, store=store) as runtime:
        assert [each.id for each in (await runtime.list_sessions()).sessions] == [session.id]
        await (await runtime.get_session(session.id)).delete()
        assert (await runtime.list_sessions()).sessions == []


async def test_a_lost_turn_is_reported_with_its_usage_and_its_calls_states(autojump_clock):
    store, reports = FlakyStore(applies=False), []

    async def agent(turn):
        turn.meter().input_tokens = 7
        await turn.end_step(calls := [ToolCall(id, "f") for id in ("deferred", "started")])
        for call in calls:
            await turn.defer_call(call)
        await turn.start_call(calls[1])
        store.fails_after = 0

    async with open_runtime(agent, store=store) as runtime:
        session = await runtime.create_session()
        await collect_frames(session.stream("go"))
    store.fails_after = float("inf")
    async with open_runtime(agent, store=store) as runtime:
        runtime.add_listener(reports.append)
        deferred, started = await runtime.session(session.id).messages(last=2)
    assert "not run" in deferred.content and "outcome unknown" in started.content
    assert [(each.reason, each.usage.input_tokens) for each in reports] == [("server_lost", 7)]
