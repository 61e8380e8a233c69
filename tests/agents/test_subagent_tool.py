"""`trioflux.subagent` in the built-in agent."""

import pytest
import trio

import trioflux
from trioflux import ModelAgent, ask_user, subagent, tool
from trioflux.testing import (
    Answer,
    Approve,
    Call,
    Crash,
    Pause,
    Reject,
    ScriptedModel,
    Send,
    run_agent,
)


def create_parent(child, *tasks, **options):
    """Return an agent that delegates `tasks` in one step, and replies with their results."""

    def reply(prompt):
        if prompt.messages[-1].role == "user":
            return [Call("delegate", {"task": task}) for task in tasks]
        return "|".join(message.content for message in prompt.messages if message.role == "tool")

    delegate = subagent(child, name="delegate", description="", **options)
    return ModelAgent(ScriptedModel(reply), tools=[delegate])


def create_caller(called_tool, argument_name):
    """Return an agent that passes its task to `called_tool`, and replies with the result."""

    def reply(prompt):
        message = prompt.messages[-1]
        if message.role == "user":
            return Call(called_tool.name, {argument_name: message.content})
        return message.content.splitlines()[-1]

    return ModelAgent(ScriptedModel(reply), tools=[called_tool])


async def echo_slowly(turn):
    await turn.emit(turn.content)
    await trio.sleep(300)


def test_children_run_in_parallel_with_no_tool_timeout():
    [result] = run_agent(create_parent(echo_slowly, "a", "b"), "hi")
    assert (result.text, round(result.seconds)) == ("a|b", 300)


def test_timeout_and_wall_clock_end_a_child():
    [timed_out] = run_agent(create_parent(echo_slowly, "a", timeout_seconds=5), "hi")
    assert (timed_out.messages[2].status, round(timed_out.seconds)) == ("unknown", 5)
    [expired] = run_agent(create_parent(echo_slowly, "a"), "hi", max_wall_seconds=7)
    assert (expired.reason, round(expired.seconds)) == ("wall_clock", 7)


def test_stop_ends_nested_children():
    agent = create_parent(create_parent(echo_slowly, "a", "b"), "x", "y")
    [result] = run_agent(agent, Send("hi", stop_after=1))
    assert (result.reason, round(result.seconds)) == ("stopped", 1)


def test_failure_of_a_child_is_an_error_result_without_its_text():
    async def fail(turn):
        raise ValueError("secret")

    [result] = run_agent(create_parent(fail, "a"), "hi")
    assert (result.reason, result.messages[2].status) == ("complete", "error")
    assert "sub-agent failed" in result.text and "secret" not in str(result.frames)


def test_parallel_nested_children_are_approved_one_at_a_time():
    payees = []

    @tool(needs_approval=True)
    async def pay(payee: str) -> str:
        payees.append(payee)
        return f"paid {payee}"

    agent = create_parent(create_parent(create_caller(pay, "payee"), "a", "b", "c"), "x")
    *asked, final = run_agent(agent, "hi", Approve(), Reject("no"), Approve({"payee": "z"}))
    assert [each.ending.payload["tool_call"]["arguments"]["payee"] for each in asked] == list("abc")
    assert payees == ["a", "z"]
    first, second, third = final.text.split("|")
    assert (first, second[-2:], third) == ("paid a", "no", "paid z")


def test_own_approval_is_requested_once_when_the_child_asks_a_question():
    agent = create_parent(create_caller(ask_user, "question"), "a", "b", needs_approval=True)
    *asked, final = run_agent(agent, "hi", Approve(), Answer("1"), Approve(), Answer("2"))
    assert [each.ending.payload["kind"] for each in asked] == ["approval", "client_tool"] * 2
    assert final.text == "1|2"


def test_child_is_prepared_at_start_up():
    prepared = []

    async def child(turn): ...

    async def prepare(resources):
        prepared.append(resources)

    child.prepare = prepare
    run_agent(create_parent(create_parent(child)))
    assert len(prepared) == 1


@pytest.mark.parametrize(("resumable", "status"), [(True, "ok"), (False, "unknown")])
def test_child_continues_after_a_crash_only_if_it_is_resumable(resumable, status):
    model = ScriptedModel(lambda prompt: ["a", Pause(1), "b", Pause(1), "c"])
    agent = create_parent(ModelAgent(model, resumable=resumable), "task")
    [result] = run_agent(agent, Send("hi", crashes=[Crash(after_frames=3)]))
    assert (result.reason, result.messages[2].status) == ("complete", status)
    assert (result.text == "abc") == resumable


def test_asyncio_agent_can_be_a_child():
    @trioflux.asyncio_agent
    async def child(turn):
        await turn.emit(f"{turn.content} for {turn.claims['tenant']}")

    [result] = run_agent(create_parent(child, "a"), "hi", claims={"tenant": "t"})
    assert result.text == "a for t"
