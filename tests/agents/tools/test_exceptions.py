"""An exception in a tool fails only its call, and only a `ToolError`'s message is exposed."""

import asyncio
from typing import Annotated

import attrs
import pydantic
import pytest
import trio

import trioflux
from trioflux import InvalidRequest, ModelAgent, Toolbox, ToolError, tool
from trioflux.testing import Call, ScriptedModel, Send, run_agent

SECRET = "hunter2"


def capture_cancelled():
    async def capture():
        with trio.CancelScope() as scope:
            scope.cancel()
            try:
                await trio.lowlevel.checkpoint()
            except trio.Cancelled as error:
                return error

    return trio.run(capture)


ERROR_TYPES = [
    *(ValueError, KeyError, KeyboardInterrupt, MemoryError, SystemExit, GeneratorExit),
    *(BaseException, asyncio.CancelledError, trioflux.ConfigError, trioflux.UpstreamError),
]
ERRORS = [
    *(error_type(SECRET) for error_type in ERROR_TYPES),
    BaseExceptionGroup(SECRET, [KeyboardInterrupt(SECRET), ToolError("shown")]),
    BaseExceptionGroup(SECRET, [capture_cancelled(), OSError(SECRET)]),
]


def run_tool(tool_under_test, arguments=None, message="hi"):
    model = ScriptedModel(Call(tool_under_test.name, arguments or {}), "ok")
    [result] = run_agent(ModelAgent(model, tools=[tool_under_test]), message)
    assert SECRET not in f"{result} {model.prompts}"
    return result


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize("source", ["task", "thread", "check", "predicate", "async predicate"])
def test_exception_is_logged_and_not_exposed(caplog, source, error):
    def raise_error(**arguments):
        raise error

    async def raise_in_task():
        raise error

    working_tool = tool(lambda: "ran", name="f")
    tool_under_test = {
        "task": tool(raise_in_task),
        "thread": tool(lambda: raise_error(), name="f"),
        "check": attrs.evolve(working_tool, check=lambda arguments: raise_error()),
        "predicate": tool(working_tool.function, name="f", needs_approval=raise_error),
        "async predicate": tool(working_tool.function, name="f", needs_approval=raise_in_task),
    }[source]
    result = run_tool(tool_under_test)
    statuses = [payload["status"] for payload in result.payloads("turn.tool_result")]
    status = "not_run" if source == "check" else "error"
    expected = ("interrupt", []) if "predicate" in source else ("complete", [status])
    assert (result.reason, statuses) == expected
    assert SECRET in caplog.text
    if source == "check":
        with pytest.raises(InvalidRequest, match=r"^The tool failed with \w+\.$"):
            Toolbox([tool_under_test]).check_arguments("f", {})


def test_exception_during_stop_is_logged_and_the_turn_stops(caplog):
    @tool
    async def fail_on_stop():
        try:
            await trio.sleep_forever()
        except trio.Cancelled as cancelled:
            raise BaseExceptionGroup("", [cancelled, KeyboardInterrupt(SECRET)]) from None

    assert run_tool(fail_on_stop, message=Send("hi", stop_after=1)).reason == "stopped"
    assert SECRET in caplog.text


def require_even(value):
    raise ValueError("must be even")


def require_known(value):
    raise ToolError("no such order")


def connect_database():
    raise ValueError(f"bad password {SECRET}")


@pytest.mark.parametrize(
    ("validator", "expected"),
    [
        (require_even, "count: Value error, must be even"),
        (require_known, "no such order"),
        (lambda value: connect_database(), "count: Input is not valid"),
        (lambda value: int(SECRET), "count: Input is not valid"),
        (lambda value: {}[SECRET], "failed with KeyError"),
    ],
)
def test_only_a_message_raised_by_the_validator_is_exposed(validator, expected):
    @tool
    async def order(count: Annotated[int, pydantic.AfterValidator(validator)]): ...

    [payload] = run_tool(order, {"count": 1}).payloads("turn.tool_result")
    assert expected in payload["result"]
