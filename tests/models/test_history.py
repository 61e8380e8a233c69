"""What a prompt omits from, and adds to, the stored history."""

from support.turns import read_turn, send_message
from trioflux import Message, ModelAgent, ToolCall, open_runtime, tool
from trioflux.models.history import filter_prompt_messages
from trioflux.testing import Call, ScriptedModel


def test_assistant_messages_without_text_or_calls_are_omitted():
    calls = (ToolCall("1", "f"),)
    messages = [
        Message("user", " "),
        Message("assistant", " \n"),
        Message("assistant", "", data=({"name": "n", "id": None, "value": 1},)),
        Message("assistant", "", sources=({"url": "https://example.com/", "title": None},)),
        Message("assistant", "\n\n", tool_calls=calls),
    ]
    expected = [messages[0], Message("assistant", "", tool_calls=calls)]
    assert filter_prompt_messages(messages) == expected


def test_a_clients_instructions_join_the_next_user_message():
    instructions = [Message("user", text, name="instructions") for text in ("Be brief.", "Rhyme.")]
    filtered = filter_prompt_messages([*instructions, Message("user", "hi", "id")])
    assert filtered == [Message("user", "Be brief.\n\nRhyme.\n\nhi", "id")]


async def test_the_model_is_told_of_an_approved_call_that_a_rewind_replaced():
    @tool(needs_approval=True)
    async def refund(order: str):
        return "paid 5"

    model = ScriptedModel("Hello.", Call("refund", {"order": "A1"}), lambda prompt: "ok")
    async with open_runtime(ModelAgent(model, tools=[refund])) as runtime:
        session = await runtime.create_session()
        await send_message(session, "hello")
        result = await send_message(session, "refund it")
        await read_turn(session, session.resume(result.ending.payload["interrupt_id"], "approve"))
        await read_turn(session, session.stream("edited", rewind_to=result.messages[2].id))
        stored = (await send_message(session, "later")).messages
    first, edited, later = (m.content for m in model.prompts[-1].messages if m.role == "user")
    assert (first, later, stored[2].content) == ("hello", "later", "edited")
    assert 'refund with {"order":"A1"}' in edited and "paid 5" in edited
    assert model.prompts[-2].messages[-1].content == edited
