"""JSON responses that are sent in parts: a long history, or the result of a slow turn."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import trio
from quart import Response

from trioflux.core.frames import Frame
from trioflux.session.reader import Reader
from trioflux.web.http.forwarding import is_proxied
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import get_current_request
from trioflux.web.http.responses import UNBUFFERED_HEADERS
from trioflux.web.http.streamed_bodies import stream_parts


def stream_json(parts: AsyncGenerator[bytes, None]) -> Response:
    """Return a 200 response whose body is `parts`. A `TriofluxError` in them aborts it."""
    get_request_context().exit_stack.append(aclosing(parts))
    return stream_parts(parts, "application/json", UNBUFFERED_HEADERS)


async def respond_at_turn_end(
    reader: Reader,
    add_frames: Callable[[list[Frame]], Awaitable[None]],
    build_response: Callable[[Frame], Awaitable[Response]],
) -> Response:
    """Pass the frames of `reader` to `add_frames`, and reply with `build_response(terminal_frame)`.

    A proxy would time out on a silent response. So behind one, a turn that outlasts
    `heartbeat_seconds` gets the status 200 at once, and whitespace until its JSON is ready.
    """
    heartbeat_seconds = get_request_context().runtime.limits.heartbeat_seconds
    interval_seconds = heartbeat_seconds if is_proxied(get_current_request()) else float("inf")

    async def read_for_interval() -> Response | None:
        deadline = trio.current_time() + interval_seconds
        while trio.current_time() < deadline:
            chunk = None
            with trio.move_on_at(deadline):
                chunk = await reader.read()
            if chunk:
                await add_frames(frames := chunk.decode_frames())
                if reader.finished:
                    return await build_response(frames[-1])
        return None

    async def generate_parts() -> AsyncGenerator[bytes, None]:
        response = None
        while response is None:
            yield b"\n"
            response = await read_for_interval()
        yield await response.get_data(as_text=False)

    response = await read_for_interval()
    return stream_json(generate_parts()) if response is None else response
