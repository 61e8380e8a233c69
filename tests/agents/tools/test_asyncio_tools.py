"""`@trioflux.tool(runs_on="asyncio")`."""

import asyncio
import threading

import pytest
import trio

from trioflux import ModelAgent, ToolError, Turn, open_runtime, tool
from trioflux.testing import Call, ScriptedModel, run_agent


def create_agent(called_tool, call_count=1):
    model = ScriptedModel([Call(called_tool.name)] * call_count, "ok")
    return ModelAgent(model, tools=[called_tool])


def test_calls_run_concurrently_on_one_loop_and_can_emit():
    barrier = asyncio.Barrier(2)

    @tool(runs_on="asyncio")
    async def query(turn: Turn) -> int:
        await barrier.wait()
        await turn.emit_custom("queried")
        return id(asyncio.get_running_loop())

    [result] = run_agent(create_agent(query, 2), "hi")
    first, second = result.payloads("turn.tool_result")
    assert first["result"] == second["result"] and not first["is_error"]
    assert result.payloads("custom") == ["queried"] * 2


def test_tool_error_reaches_the_model():
    @tool(runs_on="asyncio")
    async def query():
        raise ToolError("no such row")

    [result] = run_agent(create_agent(query), "hi")
    assert (result.messages[2].status, result.messages[2].content) == ("error", "no such row")


@pytest.mark.parametrize("cause", ["stop", "timeout"])
async def test_stop_and_timeout_cancel_the_task(cause, mock_clock):
    started, cancelled = threading.Event(), threading.Event()

    @tool(runs_on="asyncio", timeout_seconds=5)
    async def query():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with open_runtime(create_agent(query)) as runtime:
        session = await runtime.create_session()
        async with session.stream("hi") as reader:
            assert await trio.to_thread.run_sync(started.wait, 10)
            if cause == "stop":
                await session.stop()
            else:
                mock_clock.jump(6)
            frames = [frame async for frame in reader]
        assert cancelled.is_set()
        assert frames[-1].payload["reason"] == {"stop": "stopped", "timeout": "complete"}[cause]
        assert (await session.messages())[2].status == "unknown"


def test_log_suggests_runs_on_only_for_asyncio_errors(caplog):
    async def divide():
        return 1 / 0

    async def query():
        await asyncio.sleep(0.01)

    run_agent(create_agent(tool(divide)), "hi")
    assert "runs_on" not in caplog.text
    run_agent(create_agent(tool(query)), "hi")
    assert '@trioflux.tool(runs_on="asyncio")' in caplog.text
