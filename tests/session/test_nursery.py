import asyncio
import itertools
from unittest.mock import ANY

import pytest
import trio

from support.agents import ControllableAgent, counting_agent
from support.observation import (
    collect_frames,
    get_all_tasks,
    get_event_ids,
    get_payloads,
    get_terminal_reason,
)
from trioflux import ConfigError, NotFound, ToolCall, TurnError, Unavailable, open_runtime
from trioflux.stores import MemoryStore


async def test_stop_keeps_the_text_and_frees_the_session(autojump_clock):
    agent, reports = ControllableAgent(), []
    async with open_runtime(agent) as runtime:
        runtime.add_listener(reports.append)
        session = await runtime.create_session()
        assert not await session.stop()
        async with session.stream("hang") as reader:
            await anext(reader)
            assert await session.stop() and not agent.running
            assert get_terminal_reason([frame async for frame in reader]) == "stopped"
        assert not await session.stop()
        last = (await session.messages())[-1]
        assert (last.content, last.reason) == ("so far", "stopped")
        assert get_terminal_reason(await collect_frames(session.stream("next"))) == "complete"
    assert [(r.reason, r.frames, r.seconds_to_stop) for r in reports] == [
        ("stopped", 2, 0),
        ("complete", 2, None),
    ]


@pytest.mark.parametrize("content", ["hang", "flood"])
async def test_the_wall_clock_ends_a_turn_even_on_a_full_channel(content, autojump_clock):
    agent = ControllableAgent()
    async with open_runtime(agent, max_wall_seconds=20) as runtime:
        session = await runtime.create_session()
        async with session.stream(content) as reader:
            await trio.sleep(20.001)
            assert (await session.info()).status == "error" and not agent.running
            assert get_terminal_reason([frame async for frame in reader]) == "wall_clock"


async def test_the_first_cause_wins_over_a_later_stop_and_a_failing_cleanup(autojump_clock):
    async def agent(turn):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(4)
                await turn.emit("cleaned up")
            raise ValueError

    async with open_runtime(agent, max_wall_seconds=10) as runtime:
        session = await runtime.create_session()
        async with session.stream("go") as reader:
            await trio.sleep(12)
            assert not await session.stop()
            frames = [frame async for frame in reader]
        assert (get_payloads(frames), get_terminal_reason(frames)) == (["cleaned up"], "wall_clock")


@pytest.mark.parametrize(("requested", "timeout_seconds"), [(None, 120), (7, 7)])
async def test_a_turn_with_no_reader_is_abandoned(requested, timeout_seconds, autojump_clock):
    async with open_runtime(ControllableAgent()) as runtime:
        session = await runtime.create_session()
        async with session.stream("hang", detach_seconds=requested):
            pass
        await trio.sleep(timeout_seconds - 1)
        async with session.attach():
            await trio.sleep(5)
        await trio.sleep(timeout_seconds - 1)
        assert (await session.info()).status == "running"
        await trio.sleep(2)
        assert get_terminal_reason(await collect_frames(session.attach())) == "abandoned"


@pytest.mark.parametrize(
    "error",
    [
        ValueError("secret"),
        SystemExit("secret"),
        asyncio.CancelledError("secret"),
        ExceptionGroup("secret", [TurnError("shown"), KeyError("secret")]),
    ],
)
async def test_a_failing_agent_gives_an_error_frame_without_its_exception_text(
    error, caplog, autojump_clock
):
    async def agent(turn):
        await turn.emit("kept")
        if turn.content == "fail":
            raise error

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        frames = await collect_frames(session.stream("fail"))
        assert get_terminal_reason(frames) == "agent_error" and "secret" not in str(frames)
        assert "secret" in caplog.text
        assert (await session.messages())[-1].content == "kept"
        assert get_terminal_reason(await collect_frames(session.stream("fine"))) == "complete"


async def test_a_turn_error_shows_its_message_even_from_a_nursery(autojump_clock):
    async def agent(turn):
        async with trio.open_nursery():
            raise TurnError("no such order", details={"order": 7, "code": "ignored"})

    async with open_runtime(agent) as runtime:
        (frame,) = await collect_frames(runtime.one_shot("go"))
        assert frame.payload == {
            "code": "agent_error",
            "message": "no such order",
            "order": 7,
            "usage": ANY,
        }


@pytest.mark.parametrize(
    "bad_agent",
    [
        lambda turn: turn.emit(5),
        lambda turn: turn.emit_custom(object()),
        lambda turn: turn.end_step(provider_state={"x": object()}),
        lambda turn: turn.done_fields.update(x=object()) or trio.sleep(0),
    ],
)
async def test_what_cannot_be_stored_is_the_agents_error(bad_agent, autojump_clock):
    async with open_runtime(bad_agent) as runtime:
        assert get_terminal_reason(await collect_frames(runtime.one_shot("go"))) == "agent_error"


@pytest.mark.parametrize("expected", ["complete", "interrupt", "agent_error", "wall_clock"])
async def test_every_ending_and_its_last_message_carry_usage(expected, autojump_clock):
    async def agent(turn):
        turn.meter().input_tokens = 1000
        await turn.end_step([call := ToolCall("c", "f")])
        if expected == "interrupt":
            await turn.interrupt(call)
        await turn.add_result(call, "ok")
        await trio.sleep(1000 if expected == "wall_clock" else 0)
        assert expected != "agent_error"

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        frames = await collect_frames(session.stream("go"))
        assert (get_terminal_reason(frames), frames[-1].payload["usage"]["input_tokens"]) == (
            expected,
            1000,
        )
        assert (await session.turn()).ending == frames[-1]
        last = (await session.messages())[-1]
        assert (last.reason, last.usage.input_tokens) == (expected, 1000)


async def test_a_tool_can_interrupt_about_its_own_call(autojump_clock):
    async def agent(turn):
        if not turn.decision:
            await turn.end_step([ToolCall("c", "f")])
        turn.begin_call(call := turn.open_calls[0])
        await (turn.add_result(call, "ran") if turn.decision else turn.interrupt(call))

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        interrupt_id = (await collect_frames(session.stream("go")))[-1].payload["interrupt_id"]
        frames = await collect_frames(session.resume(interrupt_id, "approve"))
        assert [each["result"] for each in get_payloads(frames, "turn.tool_result")] == ["ran"]


async def test_output_is_bounded(autojump_clock):
    async with open_runtime(ControllableAgent(), max_turn_bytes=100_000) as runtime:
        frames = await collect_frames(runtime.one_shot("flood 1000"))
        assert get_terminal_reason(frames) == "turn_too_large" and 90 < len(frames) <= 100


async def test_an_agent_in_a_tight_loop_lets_others_run_and_can_be_stopped(autojump_clock):
    agent = ControllableAgent()
    async with open_runtime(agent, max_turn_bytes=2**40) as runtime:
        session = await runtime.create_session()
        async with session.stream("flood"):
            pass
        while agent.emitted < 5000:
            await trio.lowlevel.checkpoint()
        assert get_terminal_reason(await collect_frames(runtime.one_shot("other"))) == "complete"
        assert await session.stop()


async def test_leaving_a_one_shot_stops_it_and_keeps_nothing(autojump_clock):
    agent = ControllableAgent()
    async with open_runtime(agent) as runtime:
        async with runtime.one_shot("hang") as reader:
            await anext(reader)
        assert not agent.running and runtime.statistics().live_turns == 0
        assert (await runtime.list_sessions()).sessions == []


async def test_deleting_ends_the_turn_and_its_queue(autojump_clock):
    agent = ControllableAgent()
    async with open_runtime(agent) as runtime:
        idle = get_all_tasks()
        session = await runtime.create_session()
        async with session.stream("hang") as first, session.stream("b", if_busy="queue") as second:
            await session.delete()
            assert get_all_tasks() == idle
            for reader in (first, second):
                assert get_terminal_reason([frame async for frame in reader]) == "stopped"
        assert "b" not in agent.started
        with pytest.raises(NotFound):
            await session.info()


@pytest.mark.parametrize("exit_kind", ["normally", "by an exception", "by cancellation"])
async def test_closing_saves_running_turns_and_leaves_no_task(exit_kind, autojump_clock):
    store, before, caught = MemoryStore(), get_all_tasks(), None
    try:
        with trio.move_on_after(1):
            async with open_runtime(ControllableAgent(), store=store) as runtime:
                session = await runtime.create_session()
                async with session.stream("hang") as reader:
                    await anext(reader)
                if exit_kind == "by an exception":
                    raise KeyError("mine")
                if exit_kind == "by cancellation":
                    await trio.sleep_forever()
    except KeyError as error:
        caught = error
    assert (caught is not None) == (exit_kind == "by an exception")
    assert get_all_tasks() == before
    with pytest.raises(Unavailable):
        await collect_frames(session.stream("too late"))
    async with open_runtime(ControllableAgent(), store=store) as runtime:
        frames = await collect_frames((await runtime.get_session(session.id)).attach())
        assert (get_event_ids(frames), get_terminal_reason(frames)) == ([1, 2], "server_shutdown")


async def test_draining_gives_turns_drain_seconds_to_finish(autojump_clock):
    async with (
        open_runtime(counting_agent, drain_seconds=25) as runtime,
        trio.open_nursery() as nursery,
    ):
        short, long, stopped = [await runtime.create_session() for _ in range(3)]
        for session, content in ((short, "10 1"), (long, "99 1"), (stopped, "99 1")):
            async with session.stream(content):
                pass
        nursery.start_soon(runtime.drain)
        await trio.sleep(1)
        for refused in (runtime.check_health, lambda: collect_frames(runtime.one_shot("1"))):
            with pytest.raises(Unavailable, match="shutting down"):
                await refused()
        assert await stopped.stop()
        assert get_terminal_reason(await collect_frames(short.attach())) == "complete"
        frames = await collect_frames(long.attach())
        assert get_terminal_reason(frames) == "server_shutdown" and len(frames) in (25, 26)


@pytest.mark.parametrize(
    ("name", "value"),
    list(itertools.product(["max_wall_seconds", "stall_seconds"], [0, -1, "5", float("nan")])),
)
async def test_a_bad_limit_is_refused_by_name(name, value, autojump_clock):
    with pytest.raises(ConfigError, match=name):
        async with open_runtime(counting_agent, **{name: value}):
            pass
