"""Small agents for tests. A server process can name them, as in `support.agents:counting_agent`."""

import itertools

import trio

from trioflux import ToolCall


async def echo_agent(turn):
    """Emits each `|`-separated part of the message."""
    for part in turn.content.split("|"):
        await turn.emit(part)


async def counting_agent(turn):
    """`N` emits 1 to N; `N SECONDS` pauses before each."""
    total, _, pause = turn.content.partition(" ")
    for number in range(1, int(total) + 1):
        if pause:
            await trio.sleep(float(pause))
        await turn.emit(str(number))


async def approval_agent(turn):
    """Interrupts for one call, and runs it once it is approved."""
    if turn.decision is None:
        await turn.emit("Checking.")
        await turn.end_step([ToolCall("c1", "refund", {"amount": 5})])
        await turn.interrupt(turn.open_calls[0])
    for call in turn.open_calls:
        turn.begin_call(call)
        await turn.add_result(call, {"refunded": turn.decision.arguments["amount"]})
    await turn.emit("Done.")


class ControllableAgent:
    """Follows the command in its message, and records its progress.

    `hang` emits once and waits; `flood SIZE` emits forever; anything else is echoed.
    """

    def __init__(self):
        self.started, self.running, self.emitted = [], 0, 0
        self.exited = trio.Event()

    async def __call__(self, turn):
        self.started.append(turn.content)
        self.running += 1
        command, _, size = turn.content.partition(" ")
        try:
            if command == "hang":
                await turn.emit("so far")
                await trio.sleep_forever()
            elif command == "flood":
                for number in itertools.count(1):
                    await turn.emit(str(number).ljust(int(size or 0)))
                    self.emitted = number
            else:
                await echo_agent(turn)
        finally:
            self.running -= 1
            self.exited.set()
