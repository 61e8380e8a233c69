"""A deterministic agent that is killed at any commit ends like one that is not."""

import asyncio
import random
from collections import Counter, defaultdict

import attrs
import pytest
import trio

import trioflux
from trioflux import ModelAgent, ToolCall, Turn
from trioflux.testing import (
    Answer,
    Approve,
    Call,
    Crash,
    Pause,
    ScriptedModel,
    Send,
    Think,
    run_agent,
)


@attrs.define
class Effects:
    """The side effects of one run: each tool's idempotency keys, and each step's run count."""

    keys: dict = attrs.Factory(lambda: defaultdict(list))
    step_counts: Counter = attrs.Factory(Counter)


def create_model(*scripts):
    """Return a model whose reply depends only on the number of steps in the prompt."""
    return ScriptedModel(lambda prompt: scripts[sum(bool(m.tool_calls) for m in prompt.messages)])


def create_tools(effects, rng):
    def create_tool(name, **options):
        seconds = rng.random()

        async def run_tool(call: ToolCall, turn: Turn) -> str:
            effects.keys[name].append(call.idempotency_key)
            await turn.emit_custom({"started": name})
            await trio.sleep(seconds)
            if options.get("idempotent"):
                turn.state[name] = True
            return f"{name} finished"

        return trioflux.tool(run_tool, name=name, **options)

    child_model = create_model(
        ["child ", Pause(0.1), "starts", Call("child_fetch")],
        [Call("child_pay")],
        ["child ", Pause(0.1), "ends"],
    )
    child_tools = [
        create_tool("child_fetch", idempotent=True),
        create_tool("child_pay", needs_approval=True),
    ]
    child = ModelAgent(child_model, tools=child_tools)
    return [
        create_tool("fetch", idempotent=True),
        create_tool("send"),
        create_tool("pay", needs_approval=True),
        trioflux.subagent(child, name="delegate", description=""),
        trioflux.ask_user,
    ]


def create_built_in_agent(effects, rng):
    model = create_model(
        [Think("hm"), "one ", Pause(1), "two ", Call("fetch"), Call("send")],
        ["three ", Call("pay"), Call("delegate", {"task": "go"})],
        [Call("ask_user", {"question": "Why?"})],
        ["four ", Pause(1), "five"],
    )
    agent = ModelAgent(model, tools=create_tools(effects, rng))
    return agent, [Send("hi"), Approve(), Approve(), Answer("because")]


def create_step(effects, turn, sleep):
    async def run_step(name, seconds):
        effects.step_counts[name] += 1
        await turn.emit_custom(name)
        await sleep(seconds)
        turn.state[name] = turn.state.get(name, 0) + 1
        return name.upper()

    return run_step


def create_custom_agent(effects, rng):
    toolbox = trioflux.Toolbox(create_tools(effects, rng))
    delays = {name: rng.random() for name in "abc"}
    calls = [ToolCall(name, name) for name in ("fetch", "send", "pay")]
    calls.append(ToolCall("delegate", "delegate", {"task": "go"}))

    @trioflux.resumable
    async def agent(turn):
        step = create_step(effects, turn, trio.sleep)
        if not turn.decision:
            await turn.emit(await turn.run_step("outline", step, "outline", 1))
            async with trio.open_nursery() as nursery:
                for name, seconds in delays.items():
                    nursery.start_soon(turn.run_step, name, step, name, seconds)
            await turn.emit(f" {sorted(turn.state)}")
            await turn.end_step(calls, defer=True)
        await toolbox.run(turn)
        await turn.emit(await turn.run_step("summary", step, "summary", 1))

    return agent, [Send("hi"), Approve(), Approve()]


def create_asyncio_agent(effects, rng):
    async def run_open_calls(turn):
        for call in turn.open_calls:
            if call.name == "pay" and not turn.decision:
                await turn.interrupt(call)
            await turn.start_call(call, idempotent=call.name == "fetch")
            effects.keys[call.name].append(call.idempotency_key)
            await turn.add_result(call, f"{call.name} finished")

    @trioflux.resumable
    @trioflux.asyncio_agent
    async def agent(turn):
        step = create_step(effects, turn, asyncio.sleep)
        if not turn.decision:
            await turn.emit(await turn.run_step("outline", step, "outline", 0))
            results = await asyncio.gather(*(turn.run_step(name, step, name, 0) for name in "abc"))
            await turn.emit(f" {results}")
            calls = [ToolCall(name, name) for name in ("fetch", "send", "pay")]
            await turn.end_step(calls, defer=True)
        await run_open_calls(turn)
        await turn.emit(await turn.run_step("summary", step, "summary", 0))

    return agent, [Send("hi"), Approve()]


def run_scenario(create_agent, seed, turn_index=0, commit_indexes=()):
    effects = Effects()
    agent, inputs = create_agent(effects, random.Random(seed))
    crashes = [Crash(at_commit=index) for index in commit_indexes]
    inputs[turn_index] = attrs.evolve(inputs[turn_index], crashes=crashes)
    return run_agent(agent, *inputs), effects


def list_payloads(results, frame_type):
    """Return the payloads of all frames of `frame_type`, including those of sub-agents."""
    payloads = []
    for frame in (frame for result in results for frame in result.frames):
        type, payload = frame.type, frame.payload
        while type == "subagent":
            type, payload = payload["type"], payload["payload"]
        payloads += [payload] * (type == frame_type)
    return payloads


def summarize_history(messages, unknown_names):
    """Return each assistant or user message with its results, which finish in any order."""
    steps = []
    for message in messages:
        if message.role != "tool":
            calls = [(call.name, call.arguments) for call in message.tool_calls]
            steps.append((message.role, message.content, message.reasoning, calls, {}))
        else:
            result = None if message.name in unknown_names else (message.status, message.content)
            steps[-1][-1][message.name] = result, message.decision
    return steps


def assert_equivalent(actual_run, expected_run, crash_count):
    (actual, effects), (expected, expected_effects) = actual_run, expected_run
    assert [result.reason for result in actual] == [result.reason for result in expected]
    assert [result.text for result in actual] == [result.text for result in expected]
    assert [result.state for result in actual] == [result.state for result in expected]
    event_ids = [int(frame.event_id) for result in actual for frame in result.frames]
    assert event_ids == list(range(1, len(event_ids) + 1))
    for frame_type in ("content", "reasoning"):
        assert list_payloads(actual, frame_type) == list_payloads(expected, frame_type)

    tool_results = list_payloads(actual, "turn.tool_result")
    assert len(tool_results) == len(list_payloads(expected, "turn.tool_result"))
    assert len(list_payloads(actual, "turn.tool_call")) == len(tool_results)
    unknown_names = {each["name"] for each in tool_results if each["is_error"]}
    assert unknown_names <= {"send", "pay", "child_pay"}
    assert all("unknown" in each["result"] for each in tool_results if each["is_error"])
    assert summarize_history(actual[-1].messages, unknown_names) == summarize_history(
        expected[-1].messages, unknown_names
    )
    custom_counts = Counter(map(str, list_payloads(actual, "custom")))
    expected_counts = Counter(map(str, list_payloads(expected, "custom")))
    assert custom_counts <= expected_counts
    assert set(expected_counts - custom_counts) <= {str({"started": n}) for n in unknown_names}

    for name in expected_effects.keys:
        keys = effects.keys[name]
        if name.endswith("fetch"):
            assert len(set(keys)) == 1 and len(keys) <= 1 + crash_count
        else:
            assert len(keys) == 1 or (not keys and name in unknown_names)
    assert effects.step_counts.keys() == expected_effects.step_counts.keys()
    assert max(effects.step_counts.values(), default=1) <= 1 + crash_count


AGENT_FACTORIES = [create_built_in_agent, create_custom_agent, create_asyncio_agent]


def check_crashes(create_agent, seed, expected_run, turn_index, commit_indexes):
    """Return the results with these crashes, or None if the turn ended before one of them."""
    try:
        actual_run = run_scenario(create_agent, seed, turn_index, commit_indexes)
        assert_equivalent(actual_run, expected_run, len(commit_indexes))
    except AssertionError as error:
        if str(error).startswith("the turn ended before Crash"):
            return None  # group commit makes the number of commits vary with task order
        error.add_note(f"{seed=} {turn_index=} {commit_indexes=}")
        raise
    return actual_run[0]


@pytest.fixture(autouse=True)
def seed_trio_scheduler(monkeypatch):
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    monkeypatch.setattr(trio._core._run, "_r", random.Random(0))


@pytest.mark.parametrize("create_agent", AGENT_FACTORIES)
def test_crash_at_every_commit_equals_unbroken_run(create_agent):
    seed = 1
    expected_run = run_scenario(create_agent, seed)
    assert expected_run[0][-1].reason == "complete"
    assert all(len(keys) == 1 for keys in expected_run[1].keys.values())
    attempt_counts = set()
    for turn_index in range(len(expected_run[0])):
        index = 0
        while results := check_crashes(create_agent, seed, expected_run, turn_index, [index]):
            attempt_counts.add(results[-1].ending.payload.get("attempts", 1))
            index += 1
        assert index >= 2
    assert attempt_counts == {1, 2}


@pytest.mark.parametrize("create_agent", AGENT_FACTORIES)
def test_two_crashes_in_a_turn_equal_unbroken_run(create_agent):
    rng, expected_run = random.Random(0), run_scenario(create_agent, 0)
    checked_count = 0
    for _ in range(10):
        turn_index = rng.randrange(len(expected_run[0]))
        indexes = sorted(rng.choices(range(expected_run[0][turn_index].commit_count), k=2))
        checked_count += bool(check_crashes(create_agent, 0, expected_run, turn_index, indexes))
    assert checked_count >= 5


@pytest.mark.parametrize("needs_approval", [False, True])
def test_state_outlives_a_subagent_that_is_not_run_again(needs_approval):
    async def child(turn):
        turn.state.update(child=True, writer="child")
        await turn.end_step([ToolCall("work", "work")])
        await trio.sleep(10)

    async def write_state(turn: Turn) -> str:
        return "written"

    async def set_writer(turn):
        if any(message.role == "tool" for message in turn.messages):
            turn.state["writer"] = "parent"
        return "system"

    model = create_model([Call("delegate", {"task": "go"})], [Call("write_state")], ["done"])
    tools = [
        trioflux.subagent(child, name="delegate", description=""),
        trioflux.tool(write_state, needs_approval=needs_approval),
    ]
    agent = ModelAgent(model, tools=tools, system=set_writer)
    (result,) = run_agent(agent, Send("hi", crashes=[Crash(after_frames=2)]))
    assert result.reason == ("interrupt" if needs_approval else "complete")
    assert result.state == {"child": True, "writer": "parent"}
