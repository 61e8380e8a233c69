"""The session nursery: one turn's agent, channel and writer, and the scopes that stop them.

session nursery
├─ agent     inside the stop scope and move_on_after(max_wall_seconds)
│    ↓ memory channel of 1024: when it is full, the agent waits
└─ writer    commits to the store, then publishes to the HTTP responses
"""

import trio

from trioflux.core.limits import CHANNEL_SIZE
from trioflux.core.transcript import Entry
from trioflux.session.agent_task import supervise_agent
from trioflux.session.channel import TurnChannel
from trioflux.session.execution import TurnExecution
from trioflux.session.steps.turn_input import TurnInput
from trioflux.session.turn import Agent, run_agent
from trioflux.session.writer import Writer


async def run_session_nursery(
    execution: TurnExecution, agent: Agent, turn_input: TurnInput, writer: Writer
) -> None:
    """Run one turn. Returns once its terminal frame is written and both tasks have exited."""
    send_channel, receive_channel = trio.open_memory_channel[Entry](CHANNEL_SIZE)
    channel = TurnChannel(send_channel, receive_channel, execution, turn_input.transcript)

    # Ctrl-C then goes to the main task, so a KeyboardInterrupt here was raised by the agent.
    @trio.lowlevel.enable_ki_protection
    async def run_agent_task() -> None:
        # Closing the channel tells the writer to write the terminal frame.
        with send_channel, supervise_agent(execution, channel, turn_input.timers):
            wall_clock = trio.move_on_after(turn_input.wall_seconds)
            with execution.stop_scope, wall_clock as execution.wall_clock:
                await run_agent(agent, turn_input, channel)

    async with trio.open_nursery() as session_nursery:
        session_nursery.start_soon(run_agent_task)
        session_nursery.start_soon(writer.run, channel)
