"""The embedded API's peer: a turn as an asyncio TaskGroup and a bounded queue, on uvloop."""

import asyncio
from functools import partial

import aiohttp
import uvloop

from bench.peers import asyncio_agent, event_log, host


async def run_turn(client: aiohttp.ClientSession, prompt: str, reader: host.TurnReader) -> None:
    queue = asyncio.Queue[str | None](1024)

    async def produce_tokens() -> None:
        async with asyncio.TaskGroup() as group:
            agent = group.create_task(asyncio_agent.run_agent(client, prompt, queue.put))

            async def stop() -> None:
                agent.cancel()

            reader.stop = stop
        event_log.record_event("turn closed", prompt)
        await queue.put(None)

    async with asyncio.TaskGroup() as group:
        group.create_task(produce_tokens())
        await reader.reading_enabled.wait()
        while (text := await queue.get()) is not None:
            reader.append_text(text)
        reader.append_text("done")


async def main() -> None:
    event_log.install_report_handler(lambda: len(asyncio.all_tasks()))
    async with asyncio_agent.open_client() as client:
        await host.serve(partial(run_turn, client))


if __name__ == "__main__":
    uvloop.run(main())
