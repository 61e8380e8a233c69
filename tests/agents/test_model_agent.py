"""`ModelAgent`: the loop of model calls and tool calls."""

import contextlib
import threading

import pytest
import trio

import trioflux
from support.observation import wait_until
from support.turns import send_message
from trioflux import ConfigError, ModelAgent, Tool, Toolbox, ToolError, Turn, tool
from trioflux.agents.tools.threads import MAX_THREADS
from trioflux.testing import Approve, Call, Fail, Pause, ScriptedModel, Send, run_agent


@tool(timeout_seconds=10)
async def wait(seconds: float) -> float:
    await trio.sleep(seconds)
    return seconds


def get_results(turn):
    return [(payload["result"], payload["status"]) for payload in turn.payloads("turn.tool_result")]


def assert_every_call_has_its_result(prompt):
    open_ids = []
    for message in prompt.messages:
        if message.role == "tool":
            assert message.tool_call_id == open_ids.pop(0)
        else:
            assert not open_ids
            open_ids = [call.id for call in message.tool_calls]
    assert not open_ids


def test_calls_of_a_step_run_concurrently_with_two_frames_per_call():
    model = ScriptedModel(["Hm.", *(Call("wait", {"seconds": s}) for s in (3, 2))], "Done.")
    [turn] = run_agent(ModelAgent(model, tools=[wait]), "hi")
    slow_id, fast_id = (call["id"] for call in turn.payloads("turn.tool_call"))
    assert [(frame.type, frame.payload) for frame in turn.frames[:-1]] == [
        ("content", "Hm."),
        ("turn.tool_call", {"id": slow_id, "name": "wait", "arguments": {"seconds": 3}}),
        ("turn.tool_call", {"id": fast_id, "name": "wait", "arguments": {"seconds": 2}}),
        (
            "turn.tool_result",
            {"id": fast_id, "name": "wait", "result": 2, "is_error": False, "status": "ok"},
        ),
        (
            "turn.tool_result",
            {"id": slow_id, "name": "wait", "result": 3, "is_error": False, "status": "ok"},
        ),
        ("content", "Done."),
    ]
    assert (turn.seconds, turn.reason) == (pytest.approx(3), "complete")
    assert_every_call_has_its_result(model.prompts[1])


def test_max_steps_ends_the_turn():
    model = ScriptedModel(lambda prompt: Call("wait", {"seconds": 0}))
    [turn] = run_agent(ModelAgent(model, tools=[wait], max_steps=3), "hi")
    assert (len(model.prompts), len(get_results(turn))) == (3, 3)
    assert (turn.reason, turn.ending.payload["max_steps"]) == ("length", 3)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (Call("nope"), "unknown tool 'nope'. The tools are: count"),
        (Call("count", {"n": "many"}), "n: Input should be a valid integer"),
        (Call("count", {"m": 1}), "m: Extra inputs are not permitted"),
        (Call("count", '{"n": 1'), 'cut off, or are not a JSON object: {"n": 1'),
    ],
)
def test_invalid_call_is_not_run_and_the_model_can_retry(call, expected):
    executed = []

    @tool
    async def count(n: int = 0):
        executed.append(n)

    model = ScriptedModel(call, Call("count", {"n": 7}), "ok")
    [turn] = run_agent(ModelAgent(model, tools=[count]), "hi")
    assert ([status for _, status in get_results(turn)], executed) == (["not_run", "ok"], [7])
    assert expected in model.prompts[1].messages[-1].content


@pytest.mark.parametrize("is_synchronous", [False, True], ids=["async", "thread"])
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ToolError("no such order"), "no such order"),
        (ExceptionGroup("nursery", [ToolError("inner")]), "inner"),
        (ToolError("too far \ud800"), "too far \ufffd"),
        (OSError("postgres://admin:secret@db"), "The tool failed with OSError."),
        (SystemExit(2), "The tool failed with SystemExit."),
    ],
)
def test_exception_gives_an_error_result_and_other_calls_continue(
    caplog, is_synchronous, error, expected
):
    def fail():
        raise error

    async def fail_async():
        fail()

    model = ScriptedModel([Call("f"), Call("wait", {"seconds": 1})], "ok")
    agent = ModelAgent(model, tools=[tool(fail if is_synchronous else fail_async, name="f"), wait])
    [turn] = run_agent(agent, "hi")
    assert (get_results(turn), turn.text) == ([(expected, "error"), (1, "ok")], "ok")
    assert bool(caplog.records) == ("Error" in expected or "Exit" in expected)


def test_timeout_gives_the_status_unknown():
    model = ScriptedModel(Call("wait", {"seconds": 99}), "ok")
    [turn] = run_agent(ModelAgent(model, tools=[wait]), "hi")
    assert get_results(turn) == [
        ("The tool timed out after 10 seconds: outcome unknown.", "unknown")
    ]
    assert (turn.seconds, turn.text) == (pytest.approx(10), "ok")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("好" * 100, ("好好好\n(Cut off: these are the first 10 of 300 bytes.)", "ok")),
        (list(range(9)), ("[0,1,2,3,4\n(Cut off: these are the first 10 of 19 bytes.)", "ok")),
        (object(), ("The tool ran, but its result is not JSON.", "error")),
    ],
    ids=["text", "JSON", "neither"],
)
def test_results_are_truncated_and_must_be_json(value, expected):
    tools = [tool(lambda: value, name="f")]
    agent = ModelAgent(ScriptedModel(Call("f"), "ok"), tools=tools, max_result_bytes=10)
    assert get_results(run_agent(agent, "hi")[0]) == [expected]


def test_tool_receives_the_turn():
    @tool
    async def report_from_task(turn: Turn):
        await turn.emit_custom({"done": 0.5})
        return turn.user

    @tool
    def report_from_thread(current: Turn):
        trio.from_thread.run(current.emit_custom, {"done": 1})
        return threading.current_thread() is not threading.main_thread()

    model = ScriptedModel(Call("report_from_task"), Call("report_from_thread"), "ok")
    [turn] = run_agent(
        ModelAgent(model, tools=[report_from_task, report_from_thread]), "hi", user="user-1"
    )
    assert turn.payloads("custom") == [{"done": 0.5}, {"done": 1}]
    assert get_results(turn) == [("user-1", "ok"), (True, "ok")]


async def test_tool_threads_do_not_block_the_store_or_stop(tmp_path):
    release, started = threading.Event(), []

    @tool
    def block():
        started.append(1)
        release.wait()

    agent = ModelAgent(ScriptedModel([Call("block")] * (MAX_THREADS + 5), "ok"), tools=[block])
    try:
        async with trioflux.open_runtime(agent, store=tmp_path / "t.db") as runtime:
            session = await runtime.create_session()
            async with session.stream("hi"):
                await wait_until(lambda: len(started) >= MAX_THREADS)
                await trio.to_thread.run_sync(int)
                assert await session.stop()
            next_turn = await send_message(session)
    finally:
        release.set()
    statuses = [message.status for message in next_turn.messages if message.role == "tool"]
    assert (statuses.count("unknown"), statuses.count("not_run")) == (MAX_THREADS, 5)
    assert len(started) == MAX_THREADS


@pytest.mark.parametrize("ending", ["stopped", "wall_clock", "upstream_error"])
@pytest.mark.parametrize("end_time", [0.5, 1.5, 2.5, 3.5, 4.5])
def test_next_request_is_valid_after_any_ending(ending, end_time):
    running = []

    @tool
    async def work(seconds: int):
        running.append(1)
        try:
            await trio.sleep(seconds)
        finally:
            running.pop()

    def script(prompt):
        assert_every_call_has_its_result(prompt)
        if prompt.messages[-1].content == "next":
            return "fine" * (not running)
        if ending == "upstream_error" and trio.current_time() > end_time:
            return [Call("work", {"seconds": 1}), Fail()]
        return ["a", Pause(1), Call("work", {"seconds": 1}), Call("work", {"seconds": 2})]

    first, next_turn = run_agent(
        ModelAgent(ScriptedModel(script), tools=[work]),
        Send("hi", stop_after=end_time if ending == "stopped" else 99),
        "next",
        max_wall_seconds=end_time if ending == "wall_clock" else 99,
    )
    assert (first.reason, next_turn.text) == (ending, "fine")
    assert len(first.payloads("turn.tool_call")) == len(first.payloads("turn.tool_result"))


def test_tool_source_discovers_tools_through_resources():
    log = []

    async def echo(turn, arguments):
        return arguments

    @contextlib.asynccontextmanager
    async def connect():
        log.append("open")
        yield [Tool("echo", "Echo.", {"type": "object"}, run=echo, needs_approval=True)]
        log.append("close")

    class RemoteToolSource:
        async def tools(self, resources):
            return await resources.get(connect)

    model = ScriptedModel(Call("echo", {"a": 1}), "ok")
    _, turn = run_agent(
        ModelAgent(model, tools=[wait, RemoteToolSource()]), "hi", Approve({"a": 2})
    )
    assert [spec.name for spec in model.prompts[0].tools] == ["wait", "echo"]
    assert (get_results(turn), log) == ([({"a": 2}, "ok")], ["open", "close"])


def test_custom_agent_can_call_a_model_agent():
    model_agent = ModelAgent(ScriptedModel(Call("wait", {"seconds": 1}), "b"), tools=[wait])

    async def agent(turn):
        await turn.emit("a")
        await model_agent(turn)
        await turn.emit("c")

    assert run_agent(agent, "hi")[0].text == "abc"


@pytest.mark.parametrize(
    ("construct", "expected"),
    [
        (lambda: Toolbox([wait, wait]), "two tools are named 'wait'"),
        (lambda: Toolbox([len]), "@trioflux.tool"),
        (lambda: ModelAgent("a-name"), "must be a Model"),
        (lambda: ModelAgent(ScriptedModel(), max_steps=0), "max_steps"),
    ],
)
def test_invalid_configuration_raises_config_error(construct, expected):
    with pytest.raises(ConfigError, match=expected):
        construct()
