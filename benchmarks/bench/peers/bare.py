"""A minimal relay: a Starlette StreamingResponse fed by aiohttp."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import aiohttp
import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.routing import Route

from bench.peers import asyncio_agent, event_log


async def relay_tokens(client: aiohttp.ClientSession, message: str) -> AsyncIterator[bytes]:
    with event_log.record_span("agent", message):
        async with aclosing(asyncio_agent.stream_completion(client, message)) as texts:
            async for text in texts:
                yield b"data: %b\n\n" % msgspec.json.encode({"text": text})
    yield b"data: [DONE]\n\n"


async def handle_chat(request: Request) -> StreamingResponse:
    message = (await request.json())["message"]
    return StreamingResponse(
        relay_tokens(request.state.client, message), media_type="text/event-stream"
    )


@asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[dict[str, object]]:
    async with asyncio_agent.open_client() as client:
        yield {"client": client}


event_log.install_report_handler(lambda: len(asyncio.all_tasks()))
app = Starlette(routes=[Route("/chat", handle_chat, methods=["POST"])], lifespan=lifespan)
