"""The model client and agent of the asyncio peers. They use aiohttp, for its low overhead."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import aiohttp
import msgspec

from bench.peers import event_log

_URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"


def open_client() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def stream_completion(client: aiohttp.ClientSession, prompt: str) -> AsyncGenerator[str]:
    request = {"model": "mock", "messages": [{"role": "user", "content": prompt}], "stream": True}
    async with client.post(_URL, json=request, raise_for_status=True) as response:
        partial_line = b""
        async for data in response.content.iter_any():
            *lines, partial_line = (partial_line + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    choices = msgspec.json.decode(line[6:])["choices"]
                    if choices and (text := choices[0]["delta"].get("content")):
                        yield text


async def run_agent(
    client: aiohttp.ClientSession, prompt: str, emit: Callable[[str], Awaitable[object]]
) -> None:
    async def relay_completion() -> None:
        async with aclosing(stream_completion(client, prompt)) as texts:
            async for text in texts:
                await emit(text)

    async def run_tool(depth: int, calls_model: bool) -> None:
        with event_log.record_span("tool", prompt):
            if not depth:
                return await (relay_completion() if calls_model else asyncio.Future[None]())
            async with asyncio.TaskGroup() as group:
                group.create_task(run_tool(depth - 1, False))
                group.create_task(run_tool(depth - 1, calls_model))

    with event_log.record_span("agent", prompt):
        await (
            run_tool(event_log.TOOL_DEPTH, True)
            if event_log.TOOL_PROMPT in prompt
            else relay_completion()
        )
