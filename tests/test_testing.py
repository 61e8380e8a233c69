"""`trioflux.testing`: scripts, inputs and the mock clock."""

import time

import pytest
import trio

from trioflux import InvalidRequest, Message, ModelAgent, resumable, tool
from trioflux.testing import (
    Approve,
    Call,
    Crash,
    Fail,
    Pause,
    ScriptedModel,
    Send,
    Steer,
    Think,
    Upload,
    run_agent,
)


def test_script_steps_emit_text_pause_and_fail():
    model = ScriptedModel([Think("hm"), "a", Pause(500), "b", Fail("boom")], [Pause(9999)])
    failed, slow, unscripted = run_agent(ModelAgent(model), "one", "two", "three")
    assert (failed.text, failed.payloads("reasoning")) == ("ab", ["hm"])
    assert (failed.reason, failed.ending.payload["message"]) == ("upstream_error", "boom")
    assert (failed.seconds, slow.seconds) == pytest.approx((500, 600))
    assert (slow.reason, "no script for call 3" in str(unscripted.ending)) == ("wall_clock", True)


def test_history_attachments_and_stop_reach_the_agent():
    async def agent(turn):
        await turn.emit(f"{turn.history[0].content} {turn.attachment_ids}")
        await trio.sleep_forever()

    [turn] = run_agent(agent, Send("hi", ["a"], stop_after=7), history=[Message("user", "old")])
    assert (turn.text, turn.reason, turn.seconds) == ("old ('a',)", "stopped", pytest.approx(7))


def test_clock_does_not_advance_while_a_thread_runs():
    sleep_tool = tool(lambda: time.sleep(0.05), name="sleep", timeout_seconds=1)
    [turn] = run_agent(ModelAgent(ScriptedModel(Call("sleep"), "ok"), tools=[sleep_tool]), "hi")
    assert (turn.payloads("turn.tool_result")[0]["is_error"], turn.seconds) == (False, 0)


def test_invalid_inputs_raise_ungrouped_exceptions():
    approval_tool = tool(lambda: None, name="pay", needs_approval=True)
    agent = ModelAgent(ScriptedModel("ok", Call("pay")), tools=[approval_tool])
    with pytest.raises(AssertionError, match="nothing to decide"):
        run_agent(agent, "hi", Approve())
    with pytest.raises(InvalidRequest, match="x: Extra"):
        run_agent(agent, "hi", Approve({"x": 1}))


def test_files_context_and_identity_reach_the_agent_and_state_is_returned():
    async def agent(turn):
        file = await turn.read_file(turn.attachment_ids[0])
        seen = [file.name, file.decode(), turn.context, dict(turn.claims), turn.access_token]
        turn.state.update(seen=seen, _private=1)

    send = Send("hi", files=[Upload("a.txt", b"text")], context={"page": 1})
    [turn] = run_agent(agent, send, user="u", claims={"tenant": "t"}, access_token="token")
    assert turn.state == {"seen": ["a.txt", "text", {"page": 1}, {"tenant": "t"}, "token"]}


@resumable
async def count_to_three(turn):
    for number in "123":
        await turn.emit_data("attempt", turn.attempt, id=number)
        await turn.emit(number)
        await trio.sleep(10)


def test_crashes_continue_the_turn_until_max_attempts():
    crashes = [Crash(after_frames=2), Crash(after_frames=5)]
    [turn] = run_agent(count_to_three, Send("hi", crashes=crashes))
    assert (turn.text, turn.ending.payload["attempts"]) == ("123", 3)
    [turn] = run_agent(count_to_three, Send("hi", crashes=crashes), max_attempts=2)
    assert (turn.text, turn.reason) == ("12", "server_lost")


def test_stop_after_spans_attempts():
    [turn] = run_agent(count_to_three, Send("hi", crashes=[Crash(after_frames=2)], stop_after=15))
    assert (turn.reason, turn.seconds) == ("stopped", pytest.approx(15))


def test_crash_or_steering_that_does_not_happen_fails_the_test():
    [turn] = run_agent(count_to_three, Send("hi", crashes=[Crash(at_commit=0)]))
    with pytest.raises(AssertionError, match="ended before Crash"):
        run_agent(count_to_three, Send("hi", crashes=[Crash(at_commit=turn.commit_count + 10)]))
    with pytest.raises(AssertionError, match="completed before Steer"):
        run_agent(count_to_three, Send("hi", steering=[Steer("late", after=99)]))
    with pytest.raises(ValueError, match="exactly one"):
        Crash()
