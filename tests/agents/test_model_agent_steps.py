"""The built-in agent from one step or attempt to the next."""

import pytest
import trio

from trioflux import ModelAgent, ToolCall, Turn, tool
from trioflux.testing import Approve, Call, Crash, Pause, ScriptedModel, Send, run_agent


@tool
async def count(turn: Turn) -> None:
    turn.state["count"] = turn.state.get("count", 0) + 1


def format_count(turn):
    return f"count={turn.state.get('count')}"


async def format_count_async(turn):
    await trio.sleep(1)
    return format_count(turn)


@pytest.mark.parametrize("system", [format_count, format_count_async])
def test_system_function_is_called_for_each_step(system):
    model = ScriptedModel(Call("count"), Call("count"), "ok")
    run_agent(ModelAgent(model, system=system, tools=[count]), "hi")
    assert [prompt.system for prompt in model.prompts] == ["count=None", "count=1", "count=2"]


def test_max_steps_holds_across_attempts():
    agent = ModelAgent(ScriptedModel(lambda prompt: Call("count")), tools=[count], max_steps=4)
    [result] = run_agent(agent, Send("hi", crashes=[Crash(after_frames=6)]))
    assert (result.reason, result.ending.payload["attempts"]) == ("length", 2)
    assert (len(result.payloads("turn.tool_call")), result.state) == (4, {"count": 4})


@pytest.mark.parametrize(
    ("resumable", "expected"), [(True, ("complete", "ab")), (False, ("server_lost", "a"))]
)
def test_turn_continues_after_a_crash_only_if_resumable(resumable, expected):
    agent = ModelAgent(ScriptedModel(["a", Pause(1), "b"]), resumable=resumable)
    [result] = run_agent(agent, Send("hi", crashes=[Crash(after_frames=1)]))
    assert (result.reason, result.text) == expected


@pytest.mark.parametrize(("idempotent", "run_count", "status"), [(1, 2, "ok"), (0, 1, "unknown")])
def test_cut_call_runs_again_with_the_same_key_only_if_idempotent(idempotent, run_count, status):
    calls = []

    @tool(idempotent=bool(idempotent), needs_approval=True)
    async def charge(amount: int, call: ToolCall, turn: Turn) -> None:
        calls.append((call.idempotency_key, call.arguments))
        await turn.emit_custom("charging")
        await trio.sleep(1)

    agent = ModelAgent(ScriptedModel(Call("charge", {"amount": 9}), "ok"), tools=[charge])
    _, result = run_agent(agent, "hi", Approve({"amount": 5}, crashes=[Crash(after_frames=1)]))
    assert list(charge.parameters["properties"]) == ["amount"]
    assert calls[0][0] and calls == [(calls[0][0], {"amount": 5})] * run_count
    assert (result.messages[2].status, result.payloads("custom")) == (status, ["charging"])


def test_discovered_tool_with_a_taken_name_gets_a_suffix():
    name = "n" * 64

    class Source:
        def __init__(self, result):
            self.tool = tool(lambda: result, name=name)

        async def tools(self, resources):
            return [self.tool]

    model = ScriptedModel([Call(name), Call(name[:62] + "_2"), Call(name[:62] + "_3")], "ok")
    tools = [Source("first"), Source("second"), tool(lambda: "own", name=name)]
    run_agent(ModelAgent(model, tools=tools), "hi")
    assert [m.content for m in model.prompts[1].messages[2:]] == ["own", "first", "second"]
