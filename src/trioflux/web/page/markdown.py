"""`POST /markdown`, which renders for the chat page."""

from functools import partial

import msgspec
import trio
from quart import Response

from trioflux.core.errors import Unavailable
from trioflux.web.http.requests import read_json
from trioflux.web.http.responses import build_json_response
from trioflux.web.page.markdown_blocks import render

# With two, one slow render does not block the rest. More would starve the event loop of the GIL.
_THREAD_COUNT = 2
_WAIT_SECONDS = 2

_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("markdown threads", None)


class _RenderRequest(msgspec.Struct):
    text: str
    final: bool = True


async def render_markdown() -> Response:
    """Respond with the body's `text` as HTML, or with 503 if no thread becomes available."""
    body = await read_json(_RenderRequest)
    if (limiter := _limiter.get()) is None:
        _limiter.set(limiter := trio.CapacityLimiter(_THREAD_COUNT))
    # The timeout covers only the wait for a thread. A running render has its own CPU limit.
    with trio.move_on_after(_WAIT_SECONDS):
        job = partial(render, body.text, final=body.final)
        return build_json_response(await trio.to_thread.run_sync(job, limiter=limiter))
    raise Unavailable("too much Markdown is waiting to be rendered", retry_after=_WAIT_SECONDS)
