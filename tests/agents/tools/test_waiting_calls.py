"""Bounds on a step's calls, and the results of calls that never started."""

import itertools
import shutil
import threading
from collections import Counter

import pytest
import trio

import trioflux
from support.observation import wait_until
from support.turns import open_test_session, send_message
from support.upstream import Call as UpstreamCall
from trioflux import AnthropicModel, ModelAgent, OpenAIModel, tool
from trioflux.agents.tools.threads import MAX_THREADS
from trioflux.agents.tools.toolbox import MAX_CONCURRENT_CALLS
from trioflux.testing import Call, ScriptedModel, run_agent


def count_statuses(messages):
    return Counter(message.status for message in messages if message.role == "tool")


def test_concurrency_is_limited_and_queue_time_is_excluded_from_the_timeout():
    @tool(timeout_seconds=1.5)
    async def work():
        await trio.sleep(1)
        return int(trio.current_time())

    model = ScriptedModel([Call("work")] * (2 * MAX_CONCURRENT_CALLS + 1), "ok")
    [result] = run_agent(ModelAgent(model, tools=[work]), "hi")
    end_times = sorted(payload["result"] for payload in result.payloads("turn.tool_result"))
    assert end_times == [1] * MAX_CONCURRENT_CALLS + [2] * MAX_CONCURRENT_CALLS + [3]


@pytest.mark.parametrize("api", [OpenAIModel, AnthropicModel])
async def test_max_calls_per_step_closes_an_infinite_stream_of_calls(api):
    replies = [UpstreamCall("f")] * 3, "ok", itertools.repeat(UpstreamCall("f"))
    async with open_test_session(*replies, api=api, limits={"max_calls_per_step": 3}) as chat:
        assert (await chat.send_message()).reason == "complete"
        result = await chat.send_message()
    assert (result.reason, len(result.frames)) == ("turn_too_large", 1)


async def test_a_call_that_times_out_waiting_for_a_thread_is_not_run():
    release, started = threading.Event(), []

    @tool(timeout_seconds=0.3)
    def block():
        started.append(1)
        release.wait()

    calls = [Call("block")] * (MAX_THREADS + 2)
    agent = ModelAgent(ScriptedModel(calls, "ok", calls, "ok"), tools=[block])
    async with trioflux.open_runtime(agent) as runtime:
        try:
            blocked = await send_message(await runtime.create_session())
        finally:
            release.set()
        assert len(started) == MAX_THREADS
        next_turn = await send_message(await runtime.create_session())
    assert count_statuses(blocked.messages) == {"unknown": MAX_THREADS, "not_run": 2}
    assert count_statuses(next_turn.messages) == {"ok": MAX_THREADS + 2}


async def test_waiting_calls_are_not_run_after_a_crash(tmp_path):
    release = threading.Event()

    @tool
    def block():
        release.wait()

    @tool(needs_approval=True)
    async def pay(): ...

    @tool(needs_approval=lambda: trio.sleep_forever())
    async def review(): ...

    calls = [Call("block")] * (MAX_THREADS + 1) + [Call("pay"), Call("review")]
    agent = ModelAgent(ScriptedModel(calls), tools=[block, pay, review], resumable=False)
    (live_directory := tmp_path / "live").mkdir()
    try:
        async with trioflux.open_runtime(agent, store=live_directory / "t.db") as runtime:
            session = await runtime.create_session()
            async with session.stream("hi"):
                await wait_until(lambda: trio.testing.active_thread_count() >= MAX_THREADS)
                await trio.testing.wait_all_tasks_blocked(cushion=0.3)
                shutil.copytree(
                    live_directory, tmp_path / "crashed"
                )  # the files that a kill would leave
                await session.stop()
    finally:
        release.set()
    async with trioflux.open_runtime(agent, store=tmp_path / "crashed" / "t.db") as runtime:
        messages = await (await runtime.get_session(session.id)).messages()
    assert count_statuses(messages) == {"unknown": MAX_THREADS, "not_run": 3}
