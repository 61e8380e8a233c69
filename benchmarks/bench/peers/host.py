"""Runs turns in this process on behalf of the load generator, which sends JSON line commands.

Tokens and their arrival times are buffered until the turn ends. Stop latency is measured from
when the stop command was read.
"""

import os
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

import anyio
import msgspec
from anyio.abc import SocketStream


class TurnReader:
    """The consumer side of one turn."""

    stop: Callable[[], Coroutine[Any, Any, Any]]

    def __init__(self, on_first_text: Callable[[], object]) -> None:
        self.texts: list[str] = []
        self.times: list[float] = []
        self.stopped_at: float | None = None
        self.reading_enabled = anyio.Event()
        self._on_first_text = on_first_text

    def append_text(self, text: str) -> None:
        self.texts.append(text)
        self.times.append(monotonic())
        if len(self.texts) == 1:
            self._on_first_text()


async def serve(run_turn: Callable[[str, TurnReader], Awaitable[None]]) -> None:
    async def handle_connection(connection: SocketStream) -> None:
        readers: dict[int, TurnReader] = {}
        send_lock = anyio.Lock()

        async def send_event(*fields: object) -> None:
            async with send_lock:
                await connection.send(msgspec.json.encode(fields) + b"\n")

        async def run_and_report(index: int, prompt: str) -> None:
            reader = readers[index]
            await run_turn(prompt, reader)
            del readers[index]
            await send_event(index, reader.texts, reader.times, reader.stopped_at)

        def start_turn(index: int, prompt: str, paused: bool) -> None:
            readers[index] = TurnReader(lambda: tasks.start_soon(send_event, index))
            if not paused:
                readers[index].reading_enabled.set()
            tasks.start_soon(run_and_report, index, prompt)

        partial_line = b""
        async with connection, anyio.create_task_group() as tasks:
            async for data in connection:
                now = monotonic()
                *lines, partial_line = (partial_line + data).split(b"\n")
                for command, index, *arguments in map(msgspec.json.decode, lines):
                    if command == "start":
                        start_turn(index, *arguments)
                    elif (reader := readers.get(index)) and command == "resume_reading":
                        reader.reading_enabled.set()
                    elif reader:
                        reader.stopped_at = now
                        tasks.start_soon(reader.stop)

    port = int(os.environ["BENCH_PORT"])
    async with await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port) as listener:
        await listener.serve(handle_connection)
