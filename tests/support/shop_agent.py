"""An agent with tools, for tests that kill its server. Each tool run appends a line to a log."""

from pathlib import Path

import trio

from trioflux import ToolCall

TOOL_LOG_FILENAME = "tool-runs.log"
DELAY_SECONDS = 0.004


async def agent(turn):
    """Emit text, call `look` and then `refund`, which needs approval, and emit more text.

    The message `ping` instead reports how many calls in the history have no result.
    """
    if turn.content == "ping":
        call_count = sum(len(message.tool_calls) for message in turn.history)
        return await turn.emit(
            f"{call_count - sum(message.role == 'tool' for message in turn.history)} unanswered"
        )
    if turn.decision is None:
        await emit_words(turn)
        await turn.end_step([ToolCall(f"{name}-{turn.id}", name) for name in ("look", "refund")])
    for call in turn.open_calls:
        if call.name == "refund" and turn.decision is None:
            await turn.interrupt(call)
        turn.begin_call(call)
        with Path(TOOL_LOG_FILENAME).open("a") as log:
            print(call.id, file=log)
        await trio.sleep(3 * DELAY_SECONDS)
        await turn.add_result(call, "ok")
    await emit_words(turn)


async def emit_words(turn):
    for word in ("一 ", "two ", "three "):
        await trio.sleep(DELAY_SECONDS)
        await turn.emit(word)
