"""A Trio run in a thread, which serves the ASGI requests of an asyncio server."""

import asyncio
import contextvars
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import trio

from trioflux.tasks.exceptions import unwrap_exception_group
from trioflux.web.http.request_context import ASGIApp

T = TypeVar("T")
Callback = Callable[[], object]

# After this many response bytes, the Trio side waits until the server has accepted them.
_MAX_BUFFERED_BYTES = 64 * 1024
# The time limit for sending what an aborted response has buffered.
_ABORT_FLUSH_SECONDS = 0.1

logger = logging.getLogger("trioflux")
current_request: contextvars.ContextVar["BridgedRequest | None"] = contextvars.ContextVar(
    "bridged_request", default=None
)


class _CallbackQueue:
    """Runs callbacks in order on another event loop. Pending callbacks share one wake-up."""

    def __init__(self, call_soon: Callable[[Callback], object]) -> None:
        self._call_soon = call_soon
        self._callbacks: deque[Callback] = deque()
        self._is_wakeup_pending = False

    def schedule(self, callback: Callback) -> None:
        self._callbacks.append(callback)
        if not self._is_wakeup_pending:
            self._is_wakeup_pending = True
            with suppress(RuntimeError):  # the other event loop has finished
                self._call_soon(self._run_callbacks)

    def _run_callbacks(self) -> None:
        self._is_wakeup_pending = False
        for _ in range(len(self._callbacks)):
            self._callbacks.popleft()()


class TrioThread:
    """The Trio run and its requests. Created by `open_trio_thread`."""

    token: trio.lowlevel.TrioToken
    to_trio: _CallbackQueue
    _nursery: trio.Nursery
    _stop_requested: trio.Event

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.to_asyncio = _CallbackQueue(self.loop.call_soon_threadsafe)
        self.is_running = False
        self.requests: set[BridgedRequest] = set()
        self._started, self._finished = asyncio.Event(), asyncio.Event()
        self._error: BaseException | None = None

    def start_task(self, function: Callable[[], Awaitable[object]]) -> None:
        """Start `function` as a task, unless the run is ending. Called from Trio."""
        if not self._nursery.cancel_scope.cancel_called:
            self._nursery.start_soon(function)

    def _run_thread(self, context_manager: AbstractAsyncContextManager[None]) -> None:
        try:
            trio.run(self._run_trio, context_manager)
        except BaseException as error:
            self._error = unwrap_exception_group(error)
            if self._started.is_set():
                logger.error("the runtime failed", exc_info=self._error)
        self.to_asyncio.schedule(self._mark_finished)

    async def _run_trio(self, context_manager: AbstractAsyncContextManager[None]) -> None:
        self.token, self._stop_requested = trio.lowlevel.current_trio_token(), trio.Event()
        self.to_trio = _CallbackQueue(self.token.run_sync_soon)
        async with context_manager, trio.open_nursery() as self._nursery:
            try:
                self.to_asyncio.schedule(self._mark_started)
                await self._stop_requested.wait()
            finally:
                self._nursery.cancel_scope.cancel()

    def _mark_started(self) -> None:
        self.is_running = True
        self._started.set()

    def _mark_finished(self) -> None:
        self.is_running = False
        for request in self.requests:
            request.finish()
        self._started.set()
        self._finished.set()


@asynccontextmanager
async def open_trio_thread(
    context_manager: AbstractAsyncContextManager[None],
) -> AsyncIterator[TrioThread]:
    """Keep the Trio `context_manager` open in a new thread, and raise its exception, if any."""
    thread = TrioThread()
    threading.Thread(
        target=thread._run_thread, args=[context_manager], name="trioflux", daemon=True
    ).start()
    await thread._started.wait()
    if thread.is_running:
        try:
            yield thread
        finally:
            thread.is_running = False
            thread.to_trio.schedule(thread._stop_requested.set)
            await thread._finished.wait()
    if thread._error:
        raise thread._error


class BridgedRequest:
    """One HTTP request, whose app runs on Trio while its `receive` and `send` run on asyncio.

    Args:
        thread: Where the app runs.
        stall_seconds: The response is aborted if the server accepts no data for this long.
    """

    def __init__(self, thread: TrioThread, stall_seconds: float) -> None:
        self._thread = thread
        self._stall_seconds = stall_seconds
        self._host_context = contextvars.copy_context()
        self._cancel_scope = trio.CancelScope()
        self._timeout = asyncio.timeout(None)
        # An event is set once the messages before it are sent. None ends the response.
        self._outbox: asyncio.Queue[dict[str, Any] | trio.Event | None] = asyncio.Queue()
        self._buffered_bytes = 0
        self._is_complete = self._is_finished = False

    # The following methods run on asyncio.

    async def serve(self, app: ASGIApp, scope: Any, receive: Any, send: Any) -> None:
        """Run `app` for the request. An aborted response is left incomplete, so it is closed."""
        thread = self._thread
        run_app = partial(self._run_app, app, scope, partial(self.run_in_asyncio, receive))
        thread.requests.add(self)
        thread.to_trio.schedule(partial(self._host_context.copy().run, thread.start_task, run_app))
        try:
            async with self._timeout:
                while (item := await self._outbox.get()) is not None:
                    if isinstance(item, trio.Event):
                        thread.to_trio.schedule(item.set)
                    else:
                        await send(item)
        except TimeoutError:
            if not self._timeout.expired():
                raise
        finally:
            thread.requests.remove(self)
            if not self._is_finished:
                self._is_finished = True
                thread.to_trio.schedule(self._cancel_scope.cancel)

    def finish(self) -> None:
        """End `serve` once it has sent the buffered messages, or has timed out."""
        if not self._is_finished:
            self._is_finished = True
            self._outbox.put_nowait(None)
            seconds = self._stall_seconds if self._is_complete else _ABORT_FLUSH_SECONDS
            self._timeout.reschedule(self._thread.loop.time() + seconds)

    # The following methods run on Trio.

    async def run_in_asyncio(self, function: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `function`, run as an asyncio task in the host's context."""
        thread, done = self._thread, trio.Event()
        tasks: list[asyncio.Task[T]] = []

        async def call() -> T:
            return await function()

        def start_task() -> None:
            tasks.append(thread.loop.create_task(call(), context=self._host_context.copy()))
            tasks[0].add_done_callback(lambda _: thread.to_trio.schedule(done.set))

        thread.to_asyncio.schedule(start_task)
        try:
            await done.wait()
        except trio.Cancelled:
            thread.to_asyncio.schedule(lambda: tasks[0].cancel())
            raise
        if tasks[0].cancelled():
            raise RuntimeError("the host app cancelled a task of the request")
        return tasks[0].result()

    async def _run_app(self, app: ASGIApp, scope: Any, receive: Any) -> None:
        current_request.set(self)
        try:
            with self._cancel_scope:
                await app(scope, receive, self._send)
        except Exception:
            logger.exception("a request failed: %r", scope["path"])
        finally:
            self._thread.to_asyncio.schedule(self.finish)

    async def _send(self, message: dict[str, Any]) -> None:
        schedule = self._thread.to_asyncio.schedule
        schedule(partial(self._outbox.put_nowait, message))
        self._buffered_bytes += len(message.get("body", b""))
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._is_complete = True
        elif self._buffered_bytes > _MAX_BUFFERED_BYTES:
            schedule(partial(self._outbox.put_nowait, flushed := trio.Event()))
            self._cancel_scope.relative_deadline = self._stall_seconds
            await flushed.wait()
            self._cancel_scope.deadline, self._buffered_bytes = float("inf"), 0
