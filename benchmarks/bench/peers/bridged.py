"""The asyncio peers' agent, inside trioflux."""

import trioflux
from bench.peers import asyncio_agent


@trioflux.asyncio_agent
async def agent(turn: trioflux.Turn) -> None:
    await asyncio_agent.run_agent(
        await turn.resources.get(asyncio_agent.open_client), turn.content, turn.emit
    )
