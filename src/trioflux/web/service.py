"""An agent's runtime and settings, open for as long as the app serves."""

from functools import partial

import attrs
import trio

from trioflux.core.errors import Unavailable
from trioflux.core.limits import Limits
from trioflux.runtime.lifecycle import open_runtime
from trioflux.runtime.runtime import Runtime
from trioflux.server.worker import current_worker, wait_first
from trioflux.session.turn import Agent
from trioflux.stores import choose_store
from trioflux.web.auth import Authenticate, choose_authenticator
from trioflux.web.http.body_budget import BodyBudget
from trioflux.web.metrics import Metrics
from trioflux.web.protocols.openai.retry_guard import sweep_retry_records
from trioflux.web.settings import Settings

# How long a closed runtime's remaining tasks get before the process exits without them.
_EXIT_TIMEOUT_SECONDS = 1


class Service:
    """The state behind one blueprint: `app.extensions[name]`, by default `trioflux`."""

    def __init__(
        self, agent: Agent, settings: Settings, limits: Limits, authenticate: Authenticate | None
    ) -> None:
        self.agent = agent
        self.settings = settings
        self.authenticate = choose_authenticator(settings, authenticate)
        self.body_budget = BodyBudget(settings.max_inflight_body_bytes, settings.max_body_bytes)
        self.limits = limits
        self._store = choose_store(
            settings.store,
            allow_forgetful_redis=settings.allow_forgetful_redis,
            sqlite_sync=not settings.no_sqlite_sync,
        )
        self._running: tuple[Runtime, Metrics] | None = None
        self._cancel_scope = trio.CancelScope()
        self._closed = trio.Event()

    @property
    def runtime(self) -> Runtime:
        """The open runtime. Raises `Unavailable` unless the app is serving."""
        return self._require_running()[0]

    @property
    def metrics(self) -> Metrics:
        """The runtime's metrics. Raises `Unavailable` unless the app is serving."""
        return self._require_running()[1]

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Open the runtime, notify `task_status`, and keep it open until `close` or a failure."""
        worker = current_worker.get()
        if worker and not self._store.coordinator.is_shared:
            worker.require_single_worker()
        self._cancel_scope, self._closed = trio.CancelScope(), trio.Event()
        limits = attrs.asdict(self.limits)
        is_started = False
        try:
            async with open_runtime(self.agent, store=self._store, **limits) as runtime:
                if worker:
                    worker.register_runtime(runtime)
                self._running = runtime, Metrics(runtime)
                task_status.started()
                is_started = True
                try:
                    with self._cancel_scope:
                        sweep = partial(sweep_retry_records, runtime)
                        await wait_first(self.metrics.sample_loop_lag, sweep, runtime.wait_closed)
                finally:
                    # Reported here, because an unresponsive agent would delay the exception.
                    if worker and not self._cancel_scope.cancel_called:
                        worker.report_failure(runtime)
        except (Exception, BaseExceptionGroup) as error:
            if not (worker and is_started):
                raise
            worker.errors.append(error)  # Hypercorn would only log it, and keep serving
        finally:
            self._running = None
            self._closed.set()

    async def close(self) -> None:
        """Close the runtime. Under a server command, do not wait for unresponsive agents."""
        self._cancel_scope.cancel()
        worker = current_worker.get()
        with trio.CancelScope(shield=True):
            if self._running and worker and worker.owns_process:
                runtime = self.runtime
                await runtime.wait_closed()
                if runtime.statistics().unresponsive_agents or runtime in worker.failed_runtimes:
                    with trio.move_on_after(_EXIT_TIMEOUT_SECONDS):
                        await self._closed.wait()
                    worker.must_force_exit |= not self._closed.is_set()
                    return
            await self._closed.wait()

    def _require_running(self) -> tuple[Runtime, Metrics]:
        if self._running is None:
            raise Unavailable("the runtime is not running: serve the app with `hypercorn -k trio`")
        return self._running
