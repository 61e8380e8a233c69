"""A typical resumable relay: FastAPI, a background task, Redis Streams and a stop route."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Header
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from redis.asyncio import Redis

from bench.peers import asyncio_agent, event_log

redis: Any = Redis.from_url(os.environ["BENCH_STORE"], max_connections=10_000, socket_timeout=None)
running_tasks: dict[str, asyncio.Task[None]] = {}


class ChatRequest(BaseModel):
    message: str


def cancel_local_task(chat_id: str) -> bool:
    return chat_id in running_tasks and running_tasks.pop(chat_id).cancel()


async def listen_for_stops() -> None:
    async with redis.pubsub(ignore_subscribe_messages=True) as channel:
        await channel.subscribe("stop")
        async for message in channel.listen():
            cancel_local_task(message["data"].decode())


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with (
        asyncio_agent.open_client() as app.state.client,
        asyncio.TaskGroup() as app.state.tasks,
    ):
        listener = app.state.tasks.create_task(listen_for_stops())
        yield
        listener.cancel()


event_log.install_report_handler(lambda: len(asyncio.all_tasks()))
app = FastAPI(lifespan=lifespan)


async def generate_response(chat_id: str, message: str) -> None:
    async def append_event(payload: str, kind: str = "content") -> None:
        await redis.xadd(chat_id, {kind: json.dumps({"type": kind, "payload": payload})})

    reason = "error"
    try:
        await asyncio_agent.run_agent(app.state.client, message, append_event)
        reason = "complete"
    except asyncio.CancelledError:
        reason = "stopped"
        raise
    finally:
        running_tasks.pop(chat_id, None)
        await append_event(reason, "done")
        await redis.expire(chat_id, 300)
        event_log.record_event("turn closed", message)


async def read_events(chat_id: str, cursor: bytes) -> AsyncIterator[bytes]:
    while True:
        for _, entries in await redis.xread({chat_id: cursor}, count=1000, block=0):
            cursor, last = entries[-1]
            yield b"".join(b"id: %b\ndata: %b\n\n" % (id, *event.values()) for id, event in entries)
            if b"done" in last:
                return


@app.post("/chats/{chat_id}/stream")
async def send_message(chat_id: str, body: ChatRequest) -> StreamingResponse:
    running_tasks[chat_id] = asyncio.create_task(generate_response(chat_id, body.message))
    return await attach_stream(chat_id)


@app.get("/chats/{chat_id}/stream")
async def attach_stream(
    chat_id: str, last_event_id: Annotated[str, Header()] = "0"
) -> StreamingResponse:
    return StreamingResponse(
        read_events(chat_id, last_event_id.encode()), media_type="text/event-stream"
    )


@app.post("/chats/{chat_id}/stop")
async def stop_chat(chat_id: str) -> None:
    if not cancel_local_task(chat_id):
        await redis.publish("stop", chat_id)
