"""Bad values, misbehaving agents and heavy users affect only themselves."""

import time
import uuid
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

import pytest
import trio

from support.agents import ControllableAgent, echo_agent
from support.observation import collect_frames, get_payloads, get_terminal_reason
from trioflux import (
    InvalidRequest,
    NotFound,
    RateLimited,
    TooLarge,
    ToolCall,
    open_runtime,
)
from trioflux.stores import MemoryStore


@pytest.mark.parametrize("user", [uuid.UUID(int=1), 5, "", "\ud800", b"ann"])
async def test_a_user_that_is_not_text_is_refused(user):
    async with open_runtime(echo_agent) as runtime:
        for call in (runtime.create_session, runtime.list_sessions):
            with pytest.raises(InvalidRequest, match="user"):
                await call(user=user)
        with pytest.raises(InvalidRequest, match="user"):
            await collect_frames(runtime.one_shot("a", user=user))


async def test_an_id_that_cannot_be_stored_is_not_found(tmp_path):
    async with open_runtime(echo_agent, store=tmp_path / "store.db") as runtime:
        with pytest.raises(NotFound):
            await runtime.get_session("\ud800")
        await runtime.check_health()


@pytest.mark.parametrize("count", [1.25, -1, "5", float("nan"), 10**30])
async def test_a_bad_token_count_fails_only_its_turn(count, caplog):
    async def agent(turn):
        await turn.emit("kept")
        turn.meter().input_tokens = count

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        assert get_terminal_reason(await collect_frames(session.stream("go"))) == "agent_error"
        assert "token count" in caplog.text
        assert (await session.messages())[-1].content == "kept"


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, GeneratorExit])
async def test_whatever_an_agent_raises_ends_only_its_turn(error):
    async def agent(turn):
        raise error

    async with open_runtime(agent) as runtime:
        assert get_terminal_reason(await collect_frames(runtime.one_shot("go"))) == "agent_error"
        await runtime.check_health()


@pytest.mark.parametrize("cause", ["stopped", "wall_clock", "deleted"])
async def test_a_turn_ends_without_an_agent_that_ignores_cancellation(
    cause, caplog, autojump_clock
):
    async def hang_in_cleanup(turn):
        await turn.emit("a")
        with trio.CancelScope(shield=True):
            await trio.sleep(100)
            await turn.emit("late")

    async with open_runtime(hang_in_cleanup, max_wall_seconds=10) as runtime:
        session = await runtime.create_session()
        async with session.stream("go") as reader:
            await anext(reader)
            if cause != "wall_clock":
                await (session.stop() if cause == "stopped" else session.delete())
            frames = [frame async for frame in reader]
        assert get_terminal_reason(frames) == cause.replace("deleted", "stopped")
        assert trio.current_time() == (15 if cause == "wall_clock" else 5)
        await trio.sleep(1)
        statistics = runtime.statistics()
        assert (statistics.live_turns, statistics.unresponsive_agents) == (0, 1)
        assert "hang_in_cleanup" in caplog.text
        await trio.sleep(100)
        statistics = runtime.statistics()
        assert (statistics.unresponsive_agents, statistics.unresponsive_agents_total) == (0, 1)
        if cause != "deleted":
            assert get_payloads(await collect_frames(session.attach())) == ["a"]


async def test_the_store_closes_before_an_unresponsive_agent_exits(autojump_clock, nursery):
    async def agent(turn):
        with trio.CancelScope(shield=True):
            await trio.sleep(100)

    async def record_close():
        await runtime.wait_closed()
        closed_at.append(trio.current_time())

    closed_at = []
    async with open_runtime(agent) as runtime:
        nursery.start_soon(record_close)
        async with (await runtime.create_session()).stream("go"):
            await trio.sleep(1)
    assert (closed_at, trio.current_time()) == ([6], 100)


async def test_readers_are_told_when_the_runtime_fails(autojump_clock, nursery):
    class FailingStore(MemoryStore):
        async def delete_expired_frames(self, now, keep):
            await trio.sleep(1)
            raise MemoryError

    async def read():
        streams.append(await collect_frames(session.stream("hang")))

    streams = []
    with pytest.raises(MemoryError):
        async with open_runtime(ControllableAgent(), store=FailingStore()) as runtime:
            session = await runtime.create_session()
            nursery.start_soon(read)
            await trio.sleep_forever()
    await trio.sleep(1)
    assert get_terminal_reason(streams[0]) == "server_lost"


@pytest.mark.parametrize("form", ["partial", "lambda"])
async def test_a_resource_is_opened_once_outside_any_turns_context(form):
    current_user, opened = ContextVar("user", default=None), []

    @asynccontextmanager
    async def open_pool(name, options):
        opened.append((name, current_user.get()))
        yield

    async def agent(turn):
        current_user.set(turn.user)
        name = turn.content
        await turn.resources.get(
            partial(open_pool, name, options={"size": 1})
            if form == "partial"
            else lambda: open_pool(name, {"size": 1})
        )

    async with open_runtime(agent) as runtime:
        for user, name in [("ann", "a"), ("bob", "a"), ("bob", "b")]:
            assert (
                get_terminal_reason(await collect_frames(runtime.one_shot(name, user=user)))
                == "complete"
            )
    assert opened == [("a", None), ("b", None)]


async def test_stored_times_follow_a_step_of_the_system_clock(monkeypatch):
    async with open_runtime(echo_agent) as runtime:
        for now in (2e9, 1e9):
            monkeypatch.setattr(time, "time", lambda now=now: now)
            assert (await runtime.create_session()).created.created_at == pytest.approx(now, abs=1)


async def test_one_user_cannot_take_every_live_turn(autojump_clock):
    async with open_runtime(ControllableAgent(), max_user_live_turns=1) as runtime:
        async with runtime.one_shot("hang", user="ann"):
            with pytest.raises(RateLimited, match="max_user_live_turns"):
                await collect_frames(runtime.one_shot("a", user="ann"))
            assert (
                get_terminal_reason(await collect_frames(runtime.one_shot("a", user="bob")))
                == "complete"
            )
        assert (
            get_terminal_reason(await collect_frames(runtime.one_shot("a", user="ann")))
            == "complete"
        )


async def test_new_sessions_have_a_rate_per_user(autojump_clock):
    async with open_runtime(echo_agent, max_sessions_per_minute=2) as runtime:
        for user in ["ann", "ann", "bob", None, None, None]:
            await runtime.create_session(user=user)
        with pytest.raises(RateLimited, match="max_sessions_per_minute"):
            await runtime.create_session(user="ann")


async def test_a_full_session_refuses_a_send_and_stays_readable():
    async with open_runtime(echo_agent, max_session_bytes=50_000) as runtime:
        session = await runtime.create_session()
        await collect_frames(session.stream("x" * 30_000))
        with pytest.raises(TooLarge, match="max_session_bytes"):
            await collect_frames(session.stream("more"))
        assert len(await session.messages()) == 2


async def test_a_step_with_too_many_calls_ends_the_turn():
    async def agent(turn):
        await turn.end_step([ToolCall(str(n), "f") for n in range(3)])

    async with open_runtime(agent, max_calls_per_step=2) as runtime:
        (frame,) = await collect_frames(runtime.one_shot("go"))
        assert frame.payload["code"] == "turn_too_large"
        assert "max_calls_per_step" in frame.payload["message"]
