"""The requests that follow a tool which emits text or interrupts, in both providers' formats."""

import json

import pytest

from support.turns import open_test_session, read_turn, run_single_turn
from support.upstream import Call
from trioflux import AnthropicModel, Message, OpenAIModel, ToolCall, Turn, tool

pytestmark = pytest.mark.parametrize("api", [OpenAIModel, AnthropicModel])


@tool
async def report(turn: Turn) -> str:
    await turn.emit("Working.")
    return "reported"


@tool(needs_approval=True)
async def pay(turn: Turn) -> str:
    await turn.emit("Paying.")
    return "paid"


def assert_valid_request(messages):
    """Results directly follow their calls, roles alternate, and the model has the next turn."""
    open_ids, previous_role = [], "assistant"
    for message in messages:
        role, content = message["role"], message["content"]
        blocks = content if isinstance(content, list) else []
        if role == "tool":
            assert message["tool_call_id"] == open_ids.pop(0)
        else:
            assert [block.get("tool_use_id") for block in blocks[: len(open_ids)]] == open_ids
            assert role != previous_role
            open_ids = [call["id"] for call in message.get("tool_calls", ())]
            open_ids += [block["id"] for block in blocks if block["type"] == "tool_use"]
        previous_role = role
    assert (open_ids, previous_role != "assistant") == ([], True)


async def send_decision(chat, result, decision):
    if decision == "message":
        return await chat.send_message("never mind")
    interrupt_id = result.ending.payload["interrupt_id"]
    return await read_turn(chat.session, chat.session.resume(interrupt_id, decision))


@pytest.mark.parametrize("decision", ["approve", "reject", "message"])
async def test_text_emitted_in_a_step_with_approvals(api, decision):
    calls = [Call("pay"), Call("report"), Call("pay")]
    async with open_test_session(calls, "ok", api=api, tools=[report, pay]) as chat:
        result = await send_decision(chat, await chat.send_message(), "approve")
        result = await send_decision(chat, result, decision)
        assert (result.reason, (await chat.send_message()).reason) == ("complete", "complete")
    for request in chat.upstream.requests:
        assert_valid_request(request.json["messages"])
    assert "Working." in json.dumps(chat.last_prompt_messages)


async def test_text_stored_by_0_1_0_between_calls_and_results(api):
    history = [
        Message("user", "hi"),
        Message("assistant", "", tool_calls=(ToolCall("a", "report"), ToolCall("b", "pay"))),
        Message("tool", "reported", tool_call_id="a", name="report"),
        Message("assistant", "Working.", reason="interrupt"),
        Message("tool", "paid", tool_call_id="b", name="pay"),
    ]

    async def stream_history(turn):
        await model.stream(turn, history)

    async with open_test_session(api=api) as chat:
        model = api("m", base_url=chat.upstream.url)
        await run_single_turn(stream_history)
    assert_valid_request(chat.last_prompt_messages)


@pytest.mark.parametrize("decision", ["approve", "reject", "message"])
async def test_tool_that_calls_interrupt(api, decision):
    @tool
    async def confirm(turn: Turn) -> str:
        if turn.decision is None:
            await turn.emit("May I?")
            await turn.interrupt(turn.open_calls[0])
        return "confirmed"

    async with open_test_session(Call("confirm"), "ok", api=api, tools=[confirm]) as chat:
        result = await send_decision(chat, await chat.send_message(), decision)
        assert (result.text, (await chat.send_message()).text) == ("ok", "ok")
    for request in chat.upstream.requests:
        assert_valid_request(request.json["messages"])
    [content] = [message.content for message in result.messages if message.role == "tool"]
    assert ("confirmed" if decision == "approve" else "not run") in content
