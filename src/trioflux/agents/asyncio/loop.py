"""An asyncio event loop in a thread, which runs jobs for Trio tasks and cleans up after them."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

import trio

# The time that a cancelled task has for cleanup before it is cancelled again.
CLEANUP_GRACE_SECONDS = 1.0
# The time that Trio waits for code that cannot be cancelled, such as a blocking call.
SHUTDOWN_TIMEOUT_SECONDS = 5.0

logger = logging.getLogger("trioflux")
_current_job: contextvars.ContextVar["Job | None"] = contextvars.ContextVar("job", default=None)


class AsyncioLoop:
    """The event loop and its jobs. Created by `open_asyncio_loop`."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(self._create_task)
        self._jobs: dict[asyncio.Task[Any] | None, Job] = {}
        self._token = trio.lowlevel.current_trio_token()
        self._trio_callbacks: deque[Callable[[], object]] = deque()
        self._trio_wakeup_pending = False
        self._is_closing = False

    def schedule_in_asyncio(self, function: Callable[..., object], *args: Any) -> None:
        """Schedule `function(*args)` on the asyncio loop. Called from Trio."""
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(function, *args)

    def schedule_in_trio(self, function: Callable[[], object]) -> None:
        """Schedule `function` on Trio. Called from asyncio; pending calls share one wake-up."""
        self._trio_callbacks.append(function)
        if not self._trio_wakeup_pending:
            self._trio_wakeup_pending = True
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._run_trio_callbacks)

    @contextlib.asynccontextmanager
    async def open_job(self, job: "Job") -> AsyncIterator[None]:
        """Start `job`. Exiting the block cancels its remaining tasks and waits for them."""
        self.schedule_in_asyncio(job.start, lambda: self.schedule_in_trio(job.mark_finished))
        try:
            yield
        finally:
            if not job.finished.is_set():
                self.schedule_in_asyncio(job.cancel)
                await _wait_shielded(job.finished, "a cancelled asyncio agent")

    async def run(self, function: Callable[[], Awaitable[None]]) -> None:
        """Run `function` as a job, wait for it, and raise its exception, if any."""
        async with self.open_job(job := Job(function)):
            await job.finished.wait()
        job.raise_error()

    def _run_trio_callbacks(self) -> None:
        self._trio_wakeup_pending = False
        for _ in range(len(self._trio_callbacks)):
            self._trio_callbacks.popleft()()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            while not self._is_closing:
                self._loop.call_soon(self._install_generator_hook)
                # A task's sys.exit() propagates to here, and must not end the other turns.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_forever()

    def _close(self) -> None:
        def stop() -> None:
            self._is_closing = True
            self._loop.stop()

        self.schedule_in_asyncio(stop)

    def _get_current_job(self) -> "Job | None":
        # A shared connection's callbacks keep the context of the turn that opened it.
        job = _current_job.get() or self._jobs.get(asyncio.current_task(self._loop))
        return job if job and not job.is_cleaned_up else None

    def _create_task(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> Any:
        task = asyncio.Task(coro, loop=loop, **options)
        if job := self._get_current_job():
            self._jobs[task] = job
            job.tasks[task] = inspect.iscoroutine(coro)
            task.add_done_callback(lambda task: self._jobs.pop(task).tasks.pop(task))
            if job.is_ending and _has_swallowed_cancellation(asyncio.current_task(loop)):
                task.cancel()
        return task

    def _install_generator_hook(self) -> None:
        default_hook = sys.get_asyncgen_hooks().firstiter
        assert default_hook

        def register_generator(generator: AsyncGenerator[Any, Any]) -> None:
            default_hook(generator)
            # A context manager is closed by the code that entered it, possibly in a later turn.
            if sys._getframe(1).f_globals is not vars(contextlib) and (
                job := self._get_current_job()
            ):
                job.generators[generator] = None

        sys.set_asyncgen_hooks(firstiter=register_generator)


def _has_swallowed_cancellation(task: asyncio.Task[Any] | None) -> bool:
    """Return whether the running `task` was cancelled but is not handling an exception.

    On Python 3.11, `wait_for` swallows a cancellation that arrives as its inner task finishes.
    A stream that calls it per chunk, as LangChain's does, could otherwise never be stopped.
    """
    return bool(task and task.cancelling()) and sys.exception() is None


class Job:
    """A function's task, with the tasks and async generators that it started."""

    def __init__(
        self, function: Callable[[], Awaitable[None]], on_finished: Callable[[], None] | None = None
    ) -> None:
        self.finished = trio.Event()
        self.is_ending = False
        """True once the function has returned or is being cancelled."""
        self.is_cleaned_up = False
        self.tasks: dict[asyncio.Task[Any], bool] = {}
        """Maps a task to whether it is cancelled immediately; one closing a generator is not."""
        self.generators: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._function = function
        self._on_finished = on_finished

    def mark_finished(self) -> None:
        self.finished.set()
        if self._on_finished:
            self._on_finished()

    def raise_error(self) -> None:
        try:
            self._main_task.result()
        except asyncio.CancelledError as error:
            raise RuntimeError("the agent was cancelled by its own asyncio code") from error

    def start(self, on_cleaned_up: Callable[[], None]) -> None:
        async def call() -> None:
            await self._function()

        _current_job.set(self)
        self._main_task = asyncio.create_task(call())
        self._cancel_requested = asyncio.get_running_loop().create_future()
        # Bypass the task factory, so that the supervisor does not belong to the job.
        self._supervisor_task = asyncio.Task(self._supervise())
        self._supervisor_task.add_done_callback(lambda _: on_cleaned_up())

    def cancel(self) -> None:
        self._cancel_requested.set_result(None)

    async def _supervise(self) -> None:
        await asyncio.wait(
            [self._main_task, self._cancel_requested], return_when=asyncio.FIRST_COMPLETED
        )
        self.is_ending = True
        if self._main_task.cancel():  # first, so that it can cancel its child tasks in order
            await asyncio.wait([self._main_task], timeout=CLEANUP_GRACE_SECONDS)
        while True:
            await asyncio.sleep(0)  # let asyncio schedule aclose() for unreferenced generators
            if not self.tasks and not self._close_next_generator():
                break
            for task, cancel_immediately in self.tasks.items():
                if cancel_immediately:
                    task.cancel()
                self.tasks[task] = True
            await asyncio.wait(self.tasks, timeout=CLEANUP_GRACE_SECONDS)
        self.is_cleaned_up = True

    def _close_next_generator(self) -> bool:
        """Start closing one suspended generator, and return whether there was one.

        A partly consumed stream would otherwise keep its socket open until garbage collection.
        """
        for generator in list(self.generators):
            del self.generators[generator]
            if generator.ag_frame and not generator.ag_running:
                asyncio.ensure_future(generator.aclose())  # noqa: RUF006 (it is in self.tasks)
                return True
        return False


@contextlib.asynccontextmanager
async def open_asyncio_loop() -> AsyncIterator[AsyncioLoop]:
    """Run an asyncio loop in a new thread for the duration of the block."""
    loop, closed = AsyncioLoop(), trio.Event()

    async def run_thread() -> None:
        with thread_scope:
            limiter = trio.CapacityLimiter(1)
            await trio.to_thread.run_sync(
                loop._run_loop,
                thread_name="trioflux asyncio",
                limiter=limiter,
                abandon_on_cancel=True,
            )
        closed.set()

    thread_scope = trio.CancelScope(shield=True)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_thread)
        try:
            yield loop
        finally:
            loop._close()
            await _wait_shielded(closed, "a task or thread of the closed asyncio loop")
            thread_scope.cancel()


async def _wait_shielded(finished: trio.Event, description: str) -> None:
    with trio.move_on_after(SHUTDOWN_TIMEOUT_SECONDS, shield=True):
        await finished.wait()
    if not finished.is_set():
        logger.error("%s is still running: it blocks the loop or ignores cancellation", description)
