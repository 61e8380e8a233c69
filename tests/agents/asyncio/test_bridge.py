"""`asyncio_agent` through the embedded API."""

import asyncio
import contextvars
import itertools
import logging
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import httpx2
import pytest
import trio

import trioflux
from support import agents
from support.observation import (
    collect_frames,
    get_all_tasks,
    get_payloads,
    get_terminal_reason,
    wait_until_stable,
)
from support.turns import run_single_turn, send_message
from support.upstream import ThreadSafeEvent, open_model_server
from trioflux import asyncio_agent
from trioflux.agents.asyncio import loop


@asynccontextmanager
async def open_asyncio_session(function, **limits):
    async with trioflux.open_runtime(asyncio_agent(function), **limits) as runtime:
        yield await runtime.create_session(user="ann")


async def stop_after_first_frame(session):
    async with session.stream("hi") as reader:
        first = await anext(reader)
        assert await session.stop()
        return [first, *[frame async for frame in reader]]


async def test_turn_has_the_same_interface():
    async def agent(turn):
        assert isinstance(turn, trioflux.Turn)
        await turn.emit_reasoning("hm")
        await turn.emit_pieces([(True, "so"), (False, "well")])
        payload = {"user": turn.user, "before": len(turn.history), "files": turn.attachment_ids}
        await turn.emit_custom(payload)
        payload.clear()
        await asyncio.sleep(0)
        await turn.emit(turn.messages[-1].content)
        turn.meter().output_tokens = 3
        turn.done_fields = {"reason": "length"}

    async with open_asyncio_session(agent) as session:
        await send_message(session, "one")
        result = await send_message(session, "two", "f1")
    assert [(frame.type, frame.payload) for frame in result.frames[:-1]] == [
        ("reasoning", "hm"),
        ("reasoning", "so"),
        ("content", "well"),
        ("custom", {"user": "ann", "before": 2, "files": ["f1"]}),
        ("content", "two"),
    ]
    assert result.reason == "length"
    assert result.ending.payload["usage"]["output_tokens"] == 3


async def test_tool_call_methods_of_the_turn_work_on_asyncio():
    async def agent(turn):
        await turn.end_step([call := trioflux.ToolCall("c", "pay")])
        await turn.defer_call(call)
        await turn.start_call(call)
        await turn.add_result(call, "no response", status="unknown")

    result = await run_single_turn(asyncio_agent(agent))
    assert (result.reason, result.messages[-1].status) == ("complete", "unknown")


async def test_approval_resumes_an_asyncio_agent():
    async with open_asyncio_session(agents.approval_agent) as session:
        interrupt = (await send_message(session)).ending.payload
        frames = await collect_frames(
            session.resume(interrupt["interrupt_id"], "approve", {"amount": 2})
        )
    assert get_payloads(frames, "turn.tool_result")[0]["result"] == {"refunded": 2}
    assert (get_payloads(frames), get_terminal_reason(frames)) == (["Done."], "complete")


async def test_turn_api_errors_are_raised_in_the_agent():
    async def agent(turn):
        with pytest.raises(TypeError):
            await turn.emit(None)
        with pytest.raises(TypeError):
            await turn.emit_custom(object())
        with pytest.raises(ValueError, match="not open"):
            await turn.add_result(trioflux.ToolCall("c", "t"), 1)
        await turn.emit("survived")

    assert (await run_single_turn(asyncio_agent(agent))).text == "survived"


async def test_concurrent_turns_preserve_all_frames_in_order():
    async def agent(turn):
        for number in range(3000):
            await turn.emit(f"{turn.content}{number}")
            if number % 97 == 0:
                await asyncio.sleep(0.0001)

    async def check_turn(runtime, name):
        frames = await collect_frames(runtime.one_shot(name))
        assert get_payloads(frames) == [f"{name}{number}" for number in range(3000)]

    async with trioflux.open_runtime(asyncio_agent(agent)) as runtime, trio.open_nursery() as turns:
        for name in "abcdefgh":
            turns.start_soon(check_turn, runtime, name)


async def test_frames_are_passed_to_trio_in_batches(monkeypatch):
    wakeups = []
    schedule_in_trio = loop.AsyncioLoop.schedule_in_trio
    monkeypatch.setattr(
        loop.AsyncioLoop,
        "schedule_in_trio",
        lambda *args: (wakeups.append(1), schedule_in_trio(*args)),
    )
    result = await run_single_turn(asyncio_agent(agents.counting_agent), "20000")
    assert len(result.frames) == 20001
    assert len(wakeups) < 5000


@pytest.mark.parametrize("ending", ["stopped", "wall_clock"])
async def test_slow_reader_blocks_the_agent_until_the_turn_ends(ending):
    emitted, cancelled = [], ThreadSafeEvent()

    async def agent(turn):
        try:
            for number in itertools.count():
                await turn.emit(str(number))
                emitted.append(str(number))
        except asyncio.CancelledError:
            cancelled.set()
            raise

    wall_seconds = 1.5 if ending == "wall_clock" else 60
    async with (
        open_asyncio_session(agent, max_wall_seconds=wall_seconds) as session,
        session.stream("hi") as reader,
    ):
        assert await wait_until_stable(lambda: len(emitted)) < 3000
        if ending == "stopped":
            await session.stop()
        await cancelled.wait()
        frames = [frame async for frame in reader]
    assert get_terminal_reason(frames) == ending
    assert get_payloads(frames) == emitted


async def test_stop_gives_a_started_call_the_status_unknown():
    async def agent(turn):
        await turn.end_step([call := trioflux.ToolCall("c", "pay")])
        turn.begin_call(call)
        started.set()
        await asyncio.Future()

    started = ThreadSafeEvent()
    async with open_asyncio_session(agent) as session, session.stream("hi"):
        await started.wait()
        await session.stop()
        assert (await session.messages())[-1].status == "unknown"


async def test_max_turn_bytes_ends_the_turn():
    result = await run_single_turn(
        asyncio_agent(agents.counting_agent), "100000", max_turn_bytes=10_000
    )
    assert result.reason == "turn_too_large"


@pytest.mark.parametrize("ending", ["complete", "agent_error", "stopped"])
async def test_no_task_outlives_its_turn(ending):
    tasks, cleaned = [], []

    async def wait_forever(depth):
        try:
            if depth:
                spawn_task(depth - 1)
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(depth)

    def spawn_task(depth):
        tasks.append(asyncio.create_task(wait_forever(depth), context=contextvars.Context()))

    async def agent(turn):
        spawn_task(2)
        while len(tasks) < 3:
            await asyncio.sleep(0)
        await asyncio.sleep(0)  # start the last task
        await turn.emit("spawned")
        if ending == "agent_error":
            raise ValueError
        if ending == "stopped":
            await asyncio.Future()

    async with open_asyncio_session(agent) as session:
        stopping = ending == "stopped"
        frames = await (
            stop_after_first_frame(session) if stopping else collect_frames(session.stream("x"))
        )
        assert get_terminal_reason(frames) == ending
        assert sorted(cleaned) == [0, 1, 2]
        assert all(task.cancelled() for task in tasks)


async def test_stop_does_not_cancel_tasks_of_other_turns():
    release = ThreadSafeEvent()

    async def agent(turn):
        async def wait_for_release():
            while not release.is_set():
                await asyncio.sleep(0.005)

        task = asyncio.create_task(wait_for_release())
        await turn.emit("waiting")
        await task

    async with (
        trioflux.open_runtime(asyncio_agent(agent)) as runtime,
        runtime.one_shot("spared") as other_reader,
    ):
        await anext(other_reader)
        await stop_after_first_frame(await runtime.create_session())
        release.set()
        assert get_terminal_reason([frame async for frame in other_reader]) == "complete"


async def test_emit_fails_after_a_swallowed_cancellation():
    async def agent(turn):
        while True:
            await turn.emit("x")
            with suppress(asyncio.CancelledError):
                await asyncio.Future()

    async with open_asyncio_session(agent) as session:
        assert get_payloads(await stop_after_first_frame(session)) == ["x"]


async def test_stop_cancels_a_wait_for_loop_but_not_its_cleanup(caplog, monkeypatch):
    cleaned = []

    async def return_immediately():
        pass

    async def record_event(event):
        cleaned.append(event)

    async def agent(turn):
        await turn.emit("x")
        try:
            while True:
                await asyncio.wait_for(asyncio.create_task(return_immediately()), 60)
        finally:
            await asyncio.wait_for(record_event("cleaned"), 60)

    monkeypatch.setattr(loop, "CLEANUP_GRACE_SECONDS", 6)  # rule out a second cancellation
    async with open_asyncio_session(agent) as session:
        for _ in range(20):
            assert get_terminal_reason(await stop_after_first_frame(session)) == "stopped"
            assert "ignores cancellation" not in caplog.text
    assert len(cleaned) == 20


@pytest.mark.parametrize("is_referenced", [True, False])
async def test_partly_consumed_generator_is_closed(is_referenced):
    closed, generators = [], []

    async def generate_tokens():
        try:
            while True:
                yield "x"
        finally:
            await asyncio.sleep(0.01)
            closed.append(True)

    async def agent(turn):
        generators.append(generate_tokens())
        async for token in generators[0] if is_referenced else generators.pop():
            await turn.emit(token)

    async with open_asyncio_session(agent) as session:
        await stop_after_first_frame(session)
        assert closed


async def test_blocking_agent_does_not_block_trio_or_stop(monkeypatch, caplog):
    monkeypatch.setattr(loop, "SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    release = ThreadSafeEvent()

    async def agent(turn):
        await turn.emit("before")
        release.wait_sync()

    async with open_asyncio_session(agent) as session:
        frames = await stop_after_first_frame(session)
        release.set()
    assert (get_payloads(frames), get_terminal_reason(frames)) == (["before"], "stopped")
    assert "blocks the loop" in caplog.text


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (trioflux.TurnError("no such order"), "no such order"),
        (KeyError("secret"), "the agent failed"),
        (SystemExit(1), "the agent failed"),
        (asyncio.CancelledError(), "the agent failed"),
    ],
)
async def test_exception_preserves_the_text_and_the_event_loop(error, message):
    async def agent(turn):
        await turn.emit("so far")
        if turn.content == "fail":
            raise error

    async with open_asyncio_session(agent) as session:
        failed = await send_message(session, "fail")
        assert (failed.text, failed.reason) == ("so far", "agent_error")
        assert failed.ending.payload["message"].startswith(message)
        assert (await send_message(session)).reason == "complete"


async def test_shared_client_reuses_its_connection_across_turns():
    client, stack = httpx2.AsyncClient(trust_env=False), AsyncExitStack()

    @asynccontextmanager
    async def open_client():
        async with client:
            yield

    async def agent(turn):
        if not turn.history:
            await stack.enter_async_context(open_client())
        await turn.emit(str((await client.post(upstream.url, json={})).status_code))
        if turn.content == "last":
            await stack.aclose()

    async with open_model_server() as upstream, open_asyncio_session(agent) as session:
        assert [(await send_message(session, text)).text for text in ("a", "b", "last")] == [
            "200"
        ] * 3
    assert [request.connection for request in upstream.requests] == [0, 0, 0]


async def test_resources_and_prepare_run_on_asyncio_and_outlive_turns():
    events = []

    @asynccontextmanager
    async def open_pool():
        events.append("opened")
        yield (task := asyncio.create_task(asyncio.Event().wait()))
        events.append("running" if task.cancel() else "dead")

    class Agent:
        async def prepare(self, resources):
            await resources.get(open_pool)
            events.append("prepared")

        async def __call__(self, turn):
            await turn.emit(str((await turn.resources.get(open_pool)).done()))

    async with open_asyncio_session(Agent()) as session:
        assert [(await send_message(session)).text for _ in range(2)] == ["False", "False"]
    assert events == ["opened", "prepared", "running"]


async def test_resource_that_fails_to_open_is_retried():
    attempts = itertools.count()

    @asynccontextmanager
    async def open_pool():
        if not next(attempts):
            raise trioflux.TurnError("not yet")
        yield "open"

    async def agent(turn):
        await turn.emit(await turn.resources.get(open_pool))

    async with open_asyncio_session(agent) as session:
        assert (await send_message(session)).ending.payload["message"] == "not yet"
        assert (await send_message(session)).text == "open"


async def test_closing_the_runtime_leaves_no_loop_and_no_task(caplog):
    loops, before = [], get_all_tasks()

    async def agent(turn):
        loops.append(asyncio.get_running_loop())
        await turn.emit("x")
        await asyncio.Future()

    async with open_asyncio_session(agent) as session, session.stream("hi") as reader:
        await anext(reader)
    assert loops[0].is_closed()
    assert get_all_tasks() == before
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_importing_trioflux_loads_no_bridge_or_sdk():
    slow_modules = "{'asyncio', 'mcp', 'quart', 'pydantic'}"
    code = f"import sys, trioflux; assert not {slow_modules} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
