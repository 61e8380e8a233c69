"""Sub-agents through `Turn.run_subagent`."""

from contextlib import suppress

import pytest
import trio

from support.agents import ControllableAgent, approval_agent
from support.crashes import crash_and_restart
from support.observation import collect_frames, get_payloads, get_terminal_reason
from trioflux import SubagentInterrupted, ToolCall, TurnError, open_runtime, resumable


def create_parent(**children):
    async def run_child(turn, call):
        await turn.start_call(call, idempotent=True)
        with suppress(SubagentInterrupted):
            try:
                result = await turn.run_subagent(call, children[call.id], "hang")
            except TurnError as error:
                result = error.message
            await turn.add_result(call, result)

    @resumable
    async def parent(turn):
        if not turn.decision:
            await turn.end_step([ToolCall(id, "child") for id in children], defer=True)
        async with trio.open_nursery() as nursery:
            for call in turn.open_calls:
                nursery.start_soon(run_child, turn, call)
        for call in turn.open_calls:
            await turn.interrupt(call)
        await turn.emit("|".join(sorted(m.content for m in turn.messages if m.role == "tool")))

    return parent


async def test_a_childs_frames_are_wrapped_and_its_usage_and_sources_are_shared():
    async def child(turn):
        turn.meter().input_tokens = 3
        await turn.emit_source("https://example.org", "Example")
        await turn.emit(turn.content)

    async with open_runtime(create_parent(a=child)) as runtime:
        session = await runtime.create_session()
        frames = await collect_frames(session.stream("go"))
        source = {"url": "https://example.org", "title": "Example"}
        assert get_payloads(frames, "subagent") == [
            {"call_id": "a", "type": "source", "payload": source},
            {"call_id": "a", "type": "content", "payload": "hang"},
            {"call_id": "a", "type": "done", "payload": {"reason": "complete"}},
        ]
        assert frames[-1].payload["usage"]["input_tokens"] == 3
        last = (await session.messages())[-1]
        assert (last.content, last.sources) == ("hang", (source,))


async def test_one_stop_ends_the_whole_tree(autojump_clock):
    leaf = ControllableAgent()
    async with open_runtime(create_parent(a=leaf, b=create_parent(c=leaf))) as runtime:
        session = await runtime.create_session()
        async with session.stream("go"):
            await trio.sleep(1)
            assert leaf.running == 2
            assert await session.stop() and leaf.running == 0


async def test_nested_and_sibling_approvals_resume_in_their_own_child():
    agent = create_parent(a=create_parent(c1=approval_agent), b=approval_agent)
    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        frames, paths = await collect_frames(session.stream("go")), []
        while frames[-1].type == "interrupt":
            interrupt = frames[-1].payload
            paths.append((interrupt["subagent_call_ids"], interrupt["tool_call"]["name"]))
            frames = await collect_frames(session.resume(interrupt["interrupt_id"], "approve"))
        assert paths == [(["a", "c1"], "refund"), (["b"], "refund")]
        assert get_payloads(frames) == ["Done.|Done."]


@pytest.mark.parametrize("seconds", [0.5, 1.5, 2.5, 3.5])
async def test_a_child_continues_after_a_crash(seconds, autojump_clock):
    runs = []

    @resumable
    async def child(turn):
        await turn.emit("a")
        await trio.sleep(1)
        await turn.run_step("step", runs.append, "step")
        await turn.end_step([ToolCall("c", "f")], defer=True)
        for call in turn.open_calls:
            await trio.sleep(1)
            await turn.start_call(call)
            runs.append("call")
            await turn.add_result(call, "ok")
        for text in "bc":
            await turn.emit(text)
            await trio.sleep(1)

    async with crash_and_restart(create_parent(a=create_parent(b=child)), seconds) as session:
        frames = await collect_frames(session.attach(0))
    nested = [
        each["payload"] for each in get_payloads(frames, "subagent") if each["type"] == "subagent"
    ]
    types = ["content", "turn.tool_call", "turn.tool_result", "content", "content", "done"]
    assert [each["type"] for each in nested] == types
    assert (get_payloads(frames), runs) == (["bc"], ["step", "call"])


async def test_depth_is_bounded():
    agent = create_parent(a=create_parent(b=ControllableAgent()))
    async with open_runtime(agent, max_subagent_depth=1) as runtime:
        frames = await collect_frames(runtime.one_shot("go"))
        assert get_terminal_reason(frames) == "complete"
        assert "max_subagent_depth" in get_payloads(frames)[0]
