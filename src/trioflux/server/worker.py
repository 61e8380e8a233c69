"""The worker's lifecycle. It drains before it stops listening, so stops and reconnects work."""

import logging
import os
import random
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import attrs
import hypercorn.trio
import hypercorn.trio.run
import trio
from hypercorn.config import Config, Sockets
from hypercorn.trio.worker_context import WorkerContext

from trioflux.core.errors import ConfigError
from trioflux.runtime.runtime import Runtime
from trioflux.server.connection import ServerState
from trioflux.server.listeners import run_server, start_listening

# These replace Hypercorn's defaults, which are too low for many long streams.
STREAMING_DEFAULTS = {
    "keep_alive_max_requests": 2**30,  # at the limit, HTTP/2 freezes the open streams (D)
    "h2_max_concurrent_streams": 900,  # so that a stop request does not queue behind streams
    "backlog": 4096,
}

logger = logging.getLogger("trioflux")


@attrs.define
class Worker:
    """One running server, and the runtimes of the app that it serves."""

    server: ServerState
    sockets: Sockets | None
    runtimes: list[Runtime] = attrs.Factory(list)
    cancel_scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    startup_error: ConfigError | None = None
    failed_runtimes: list[Runtime] = attrs.Factory(list)
    failed: trio.Event = attrs.Factory(trio.Event)
    errors: list[BaseException] = attrs.Factory(list)
    must_force_exit: bool = False

    @property
    def owns_process(self) -> bool:
        """Whether this is `hypercorn` or `trioflux serve`. Only those commands pass `sockets`."""
        return self.sockets is not None

    async def abort_startup(self, error: ConfigError) -> None:
        """Make a server command exit with the message of `error`, without Quart's tracebacks."""
        if self.owns_process:
            self.startup_error = error
            self.cancel_scope.cancel()
            await trio.lowlevel.checkpoint()

    def require_single_worker(self) -> None:
        """Raise `ConfigError` if Hypercorn runs several worker processes."""
        if self.owns_process and (worker_count := self.server.config.workers) > 1:
            raise ConfigError(
                f"{worker_count} workers cannot share this store, so a stop or a reconnect could"
                " reach the wrong worker: use one worker, or set TRIOFLUX_STORE=postgresql://…"
                " or redis://…"
            )

    def register_runtime(self, runtime: Runtime) -> None:
        """Drain `runtime` at shutdown, and configure the server for streaming."""
        self.runtimes.append(runtime)
        self.server.write_timeout_seconds = runtime.limits.stall_seconds
        self.server.use_fast_paths = True
        config = self.server.config
        for name, value in STREAMING_DEFAULTS.items():
            if getattr(config, name) == getattr(Config, name):
                setattr(config, name, value)
        if self.sockets:
            start_listening(self.sockets, config)

    def report_failure(self, runtime: Runtime) -> None:
        """Start the server's shutdown, because `runtime` has stopped unexpectedly."""
        self.runtimes.remove(runtime)
        self.failed_runtimes.append(runtime)
        self.failed.set()

    def force_exit_if_blocked(self) -> None:
        """End the process if tasks that ignore cancellation would keep it alive."""
        if self.must_force_exit:
            has_failed = self.failed.is_set()
            cause = "the runtime failed: " if has_failed else ""
            logger.error("%sexiting without waiting for tasks that ignore cancellation", cause)
            logging.shutdown()
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            os._exit(1 if has_failed or self.errors else 0)

    async def drain(self, seconds: float | None = None) -> None:
        """Give running turns `seconds` (default `drain_seconds`), then close idle connections."""
        async with trio.open_nursery() as nursery:
            for runtime in self.runtimes:
                nursery.start_soon(wait_first, partial(runtime.drain, seconds), runtime.wait_closed)
        for connection in list(self.server.connections):
            connection.close_if_idle()


current_worker: ContextVar[Worker | None] = ContextVar("worker", default=None)


async def serve_and_drain(
    app: Any,
    config: Config,
    *,
    sockets: Sockets | None = None,
    shutdown_trigger: Callable[..., Awaitable[None]] | None = None,
    task_status: trio.TaskStatus[list[str]] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `app` until shutdown. This replaces Hypercorn's `worker_serve`, and has its signature.

    Args:
        app: An app in Hypercorn's wrapper.
        config: Hypercorn's configuration.
        sockets: The bound sockets of a server command. If given, signals start the shutdown.
        shutdown_trigger: Starts the shutdown by returning.
        task_status: Receives the server's URLs once it accepts connections.

    Raises:
        SystemExit: The app's configuration is invalid, and `sockets` was given.
        BaseException: The error of a runtime that failed.
    """
    max_requests = config.max_requests
    if max_requests is not None:
        max_requests += random.randint(0, config.max_requests_jitter)
    server = ServerState(app, config, WorkerContext(max_requests))
    worker = Worker(server, sockets)
    with ExitStack() as stack:
        stack.callback(current_worker.reset, current_worker.set(worker))
        # Hypercorn's parent process handles SIGINT. It also sends SIGTERM to every worker once
        # one has exited, so under a parent a second signal must not skip the drain.
        has_parent = worker.owns_process and shutdown_trigger is not None
        signals = None
        if worker.owns_process:
            numbers = [signal.SIGTERM] if has_parent else [signal.SIGTERM, signal.SIGINT]
            signals = stack.enter_context(trio.open_signal_receiver(*numbers))

        async def wait_for_signal() -> None:
            await (anext(signals) if signals else trio.sleep_forever())

        async def drain_on_request() -> None:
            trigger = shutdown_trigger or trio.sleep_forever
            await wait_first(wait_for_signal, trigger, worker.failed.wait)
            await wait_first(worker.drain, trio.sleep_forever if has_parent else wait_for_signal)
            await worker.drain(0)

        wait_for_shutdown = partial(wait_first, drain_on_request, server.context.terminate.wait)
        with worker.cancel_scope:
            await run_server(server, sockets, wait_for_shutdown, task_status)
    if len(worker.errors) > 1:
        raise BaseExceptionGroup("several runtimes failed", worker.errors)
    if worker.errors:
        raise worker.errors[0]
    if worker.startup_error:
        raise SystemExit(f"Error: {worker.startup_error}")


def install_worker() -> None:
    """Make the `hypercorn` command and `hypercorn.trio.serve` use `serve_and_drain`."""
    hypercorn.trio.run.worker_serve = serve_and_drain
    hypercorn.trio.worker_serve = serve_and_drain  # type: ignore[attr-defined]


async def wait_first(*functions: Callable[[], Awaitable[object]]) -> None:
    """Run `functions` concurrently until one returns, and cancel the others."""

    async def run_and_cancel(function: Callable[[], Awaitable[object]]) -> None:
        await function()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for function in functions:
            nursery.start_soon(run_and_cancel, function)
