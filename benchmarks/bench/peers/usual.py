"""A typical relay: FastAPI, sse-starlette and the openai SDK."""

import asyncio
import json
from collections.abc import AsyncIterator

from fastapi import FastAPI
from openai import AsyncOpenAI
from pydantic import BaseModel
from sse_starlette import EventSourceResponse

from bench.peers import event_log

event_log.install_report_handler(lambda: len(asyncio.all_tasks()))
app = FastAPI()
client = AsyncOpenAI(api_key="none")


class ChatRequest(BaseModel):
    message: str


async def relay_tokens(message: str) -> AsyncIterator[dict[str, str]]:
    with event_log.record_span("agent", message):
        stream = await client.chat.completions.create(
            model="mock", messages=[{"role": "user", "content": message}], stream=True
        )
        async with stream:
            async for chunk in stream:
                if chunk.choices and (text := chunk.choices[0].delta.content):
                    yield {"data": json.dumps({"text": text})}
    yield {"data": "[DONE]"}


@app.post("/chat")
async def handle_chat(body: ChatRequest) -> EventSourceResponse:
    return EventSourceResponse(relay_tokens(body.message))
