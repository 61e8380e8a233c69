"""`create_asgi_app`: the routes of `create_app`, for FastAPI or Starlette to mount."""

import inspect
import logging
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import trio
from quart import Request
from quart_trio import QuartTrio

from trioflux.core.encoding import encode_json
from trioflux.core.errors import Forbidden, Unauthorized, Unavailable
from trioflux.server.worker import current_worker
from trioflux.session.turn import Agent
from trioflux.tasks.exceptions import raise_lone_exception
from trioflux.web.app import create_app
from trioflux.web.asgi.trio_thread import (
    BridgedRequest,
    TrioThread,
    current_request,
    open_trio_thread,
)
from trioflux.web.auth import Authenticate
from trioflux.web.service import Service

_MISSING_LIFESPAN_MESSAGE = (
    "the lifespan of chat = create_asgi_app(…) has not started: write"
    " FastAPI(lifespan=chat.lifespan), or add `async with chat.lifespan(app):` to your own lifespan"
)
_ERRORS_BY_STATUS = {401: Unauthorized, 403: Forbidden}

logger = logging.getLogger("trioflux")


def create_asgi_app(
    agent: Agent, *, authenticate: Authenticate | None = None, **options: Any
) -> "AsgiApp":
    """Return an ASGI app to mount in FastAPI or Starlette, under an asyncio or a Trio server.

    The host app must run the result's `lifespan`.

    Args:
        agent: The async callable that runs each turn, on Trio.
        authenticate: Takes the request, and returns a `User`, a user name, or None for a 401.
            It runs on the host's event loop.
        **options: The options of `create_app`.

    Raises:
        ConfigError: An option is unknown or invalid.
    """
    if authenticate:
        authenticate = partial(_authenticate_on_host, authenticate)
    return AsgiApp(create_app(agent, authenticate=authenticate, **options))


class AsgiApp:
    """The result of `create_asgi_app`. Under asyncio, it runs `app` in a Trio thread."""

    def __init__(self, app: QuartTrio) -> None:
        self._app = app
        self._service: Service = app.extensions["trioflux"]
        self._thread: TrioThread | None = None
        self._has_started = False

    @asynccontextmanager
    async def lifespan(self, _host_app: object = None) -> AsyncIterator[None]:
        """Keep the runtime open for the block, then drain it. Pass it as `lifespan=`.

        Raises:
            ConfigError: The store or the agent cannot be opened.
        """
        if trio.lowlevel.in_trio_task():
            async with self._open_service():
                yield
        else:
            async with open_trio_thread(self._open_service()) as self._thread:
                with _chain_signal_handlers(partial(self._request_drain, self._thread)):
                    yield

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await self._serve_lifespan(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})  # type: ignore[no-any-return]
        if not self._has_started:
            logger.error(_MISSING_LIFESPAN_MESSAGE)
            return await _send_unavailable(send, _MISSING_LIFESPAN_MESSAGE)
        if not scope["path"].startswith(scope.get("root_path", "")):
            # Some servers omit a proxy's prefix from the path, where Quart expects it.
            scope = scope | {"path": scope.get("app_root_path", "") + scope["path"]}
        if trio.lowlevel.in_trio_task():
            await self._app(scope, receive, send)
        elif self._thread and self._thread.is_running:
            request = BridgedRequest(self._thread, self._service.limits.stall_seconds)
            await request.serve(self._app, scope, receive, send)
        else:
            await _send_unavailable(send, "the runtime has stopped; see the server's log")

    async def _serve_lifespan(self, receive: Any, send: Any) -> None:
        """Run the lifespan when a server serves this app directly, with no host app."""
        phase = (await receive())["type"]
        try:
            async with self.lifespan():
                await send({"type": f"{phase}.complete"})
                phase = (await receive())["type"]
        except Exception as error:
            await send({"type": f"{phase}.failed", "message": str(error)})
            raise
        await send({"type": f"{phase}.complete"})

    @asynccontextmanager
    async def _open_service(self) -> AsyncIterator[None]:
        with raise_lone_exception():
            async with trio.open_nursery() as self._app.nursery:
                await self._app.startup()
                self._has_started = True
                yield
                if not (worker := current_worker.get()):  # a worker has drained already
                    await self._drain(None)
                await self._app.shutdown()
                if worker:
                    worker.force_exit_if_blocked()

    def _request_drain(self, thread: TrioThread, seconds: float | None) -> None:
        with suppress(trio.RunFinishedError):
            thread.token.run_sync_soon(thread.start_task, partial(self._drain, seconds))

    async def _drain(self, seconds: float | None) -> None:
        with suppress(Unavailable):  # the runtime has failed
            await self._service.runtime.drain(seconds)


@contextmanager
def _chain_signal_handlers(request_drain: Callable[[float | None], None]) -> Iterator[None]:
    """Drain when the server gets a signal: it ends the lifespan only after all streams end."""
    drain_seconds: float | None = None

    def handle_signal(previous_handler: Callable[..., object], *arguments: Any) -> None:
        nonlocal drain_seconds
        request_drain(drain_seconds)
        drain_seconds = 0
        previous_handler(*arguments)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(previous_handler := signal.getsignal(number)):
                    signal.signal(number, partial(handle_signal, previous_handler))
                    stack.callback(signal.signal, number, previous_handler)
        yield


async def _authenticate_on_host(authenticate: Authenticate, request: Request) -> Any:
    async def call() -> Any:
        user = authenticate(request)
        return await user if inspect.isawaitable(user) else user

    try:
        bridged_request = current_request.get()
        return await (bridged_request.run_in_asyncio(call) if bridged_request else call())
    except Exception as error:
        # Starlette's HTTPException, recognized without importing Starlette.
        error_class = _ERRORS_BY_STATUS.get(getattr(error, "status_code", 0))
        if error_class and hasattr(error, "detail"):
            raise error_class(str(error.detail)) from None
        raise


async def _send_unavailable(send: Any, message: str) -> None:
    body = encode_json({"error": {"code": Unavailable.code, "message": message}})
    headers = [(b"content-type", b"application/json"), (b"retry-after", b"5")]
    await send({"type": "http.response.start", "status": Unavailable.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
