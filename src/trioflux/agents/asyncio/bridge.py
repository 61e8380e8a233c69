"""`trioflux.asyncio_agent`: an agent written for asyncio, inside a turn that runs on Trio."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

import attrs
import trio

from trioflux.agents.asyncio.loop import (
    SHUTDOWN_TIMEOUT_SECONDS,
    AsyncioLoop,
    Job,
    open_asyncio_loop,
)
from trioflux.core.errors import ConfigError
from trioflux.core.frames import FRAME_OVERHEAD, Payload
from trioflux.session.agent import get_agent_attributes
from trioflux.session.turn import Agent, Turn, TurnPort
from trioflux.tasks.resources import Opener, Resources, get_resource_key, require_capacity

T = TypeVar("T")

# emit() blocks once this much output, about 256 tokens, is waiting for Trio.
_MAX_BUFFERED_BYTES = 256 * FRAME_OVERHEAD
# After a stop, the time limit for moving buffered output into the channel.
_FLUSH_TIMEOUT_SECONDS = 0.1

logger = logging.getLogger("trioflux")


def asyncio_agent(agent: Agent) -> Agent:
    """Wrap an agent that uses asyncio. It receives the same `Turn` interface.

    All turns of a runtime share one asyncio loop in a thread. A stop cancels the agent's task,
    and the tasks that it started end with the turn.

    Args:
        agent: An async function of a turn, or an object with an async `__call__`. Its `prepare`
            runs on the asyncio loop; its `check_arguments` and `sampling_fields` are preserved.

    Returns:
        An agent that runs on Trio.

    Raises:
        ConfigError: If `agent` is not callable.
    """
    if not callable(agent):
        raise ConfigError(f"asyncio_agent expects an async function of a turn, not {agent!r}")
    return _AsyncioAgent(agent)


async def run_in_asyncio(turn: Turn, function: Callable[[Turn], Awaitable[T]]) -> T:
    """Return the result of `function`, which runs on the shared asyncio loop with `turn`."""
    results: list[T] = []

    async def store_result(bridged: Turn) -> None:
        results.append(await function(bridged))

    await _AsyncioAgent(store_result)(turn)
    return results[0]


class _AsyncioAgent:
    def __init__(self, agent: Agent) -> None:
        self.__wrapped__ = agent

    async def prepare(self, resources: Resources) -> None:
        asyncio_resources = await resources.get(_open_asyncio_resources)
        if prepare := get_agent_attributes(self.__wrapped__).prepare:
            await asyncio_resources.loop.run(partial(prepare, cast(Resources, asyncio_resources)))

    async def __call__(self, turn: Turn) -> None:
        asyncio_resources = await turn.resources.get(_open_asyncio_resources)
        port = _AsyncioPort(asyncio_resources.loop, lambda: self.__wrapped__(bridged))
        bridged = turn.bridge(port.connect, cast(Resources, asyncio_resources))
        await port.run()


class _AsyncioPort:
    """Queues the awaited `Turn` calls of an asyncio agent, and runs them on Trio."""

    _trio_port: TurnPort

    def __init__(self, loop: AsyncioLoop, function: Callable[[], Awaitable[None]]) -> None:
        self._loop = loop
        self._job = Job(function, self._wake_relay)
        self._queue: deque[Callable[[], Awaitable[None]] | _PendingCall] = deque()
        self._buffered_bytes = 0
        self._relay_is_parked = False
        self._relay = trio.lowlevel.ParkingLot()

    def connect(self, trio_port: TurnPort) -> TurnPort:
        self._trio_port = trio_port
        return self

    # The following methods run on asyncio.

    async def send(self, payloads: Sequence[Payload], scope: str) -> None:
        for payload in payloads:
            if self._buffered_bytes > _MAX_BUFFERED_BYTES:
                await self.call(trio.lowlevel.checkpoint_if_cancelled)
            self._buffered_bytes += len(payload[1]) + FRAME_OVERHEAD
            self._enqueue(partial(self._trio_port.send, (payload,), scope))

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        reply = asyncio.get_running_loop().create_future()
        self._enqueue(_PendingCall(function, reply))
        result, error = await reply
        if error:
            raise error
        self._buffered_bytes = 0
        return cast(T, result)

    def post(self, function: Callable[[], None]) -> None:
        async def run_function() -> None:
            function()

        self._enqueue(run_function)

    def _enqueue(self, item: "Callable[[], Awaitable[None]] | _PendingCall") -> None:
        if self._job.is_ending:
            raise asyncio.CancelledError("the turn has ended")
        self._queue.append(item)
        if self._relay_is_parked:
            self._relay_is_parked = False
            self._loop.schedule_in_trio(self._wake_relay)

    # The following methods run on Trio.

    async def run(self) -> None:
        try:
            async with self._loop.open_job(self._job):
                while self._queue or not self._job.finished.is_set():
                    self._relay_is_parked = True  # before the check, so that no emit is missed
                    if not self._queue:
                        await self._relay.park()
                    self._relay_is_parked = False
                    await self._flush()
        except trio.Cancelled:
            flush_scope = trio.move_on_after(_FLUSH_TIMEOUT_SECONDS, shield=True)
            with flush_scope, suppress(trio.ClosedResourceError):
                await self._flush()
            raise
        self._job.raise_error()

    def _wake_relay(self) -> None:
        self._relay.unpark()

    async def _flush(self) -> None:
        while self._queue:
            if isinstance(item := self._queue[0], _PendingCall):
                self._queue.popleft()  # unlike a send, it may take effect although cancelled
                await self._run_call(item)
            else:
                await item()  # a cancelled send is repeated by the last flush
                self._queue.popleft()

    async def _run_call(self, call: "_PendingCall") -> None:
        outcome: tuple[Any, Exception | None]
        try:
            outcome = await self._trio_port.call(call.function), None
        except Exception as error:
            outcome = None, error
        self._loop.schedule_in_asyncio(call.resolve, outcome)


@attrs.frozen
class _PendingCall:
    function: Callable[[], Awaitable[Any]]
    reply: asyncio.Future[Any]

    def resolve(self, outcome: tuple[Any, Exception | None]) -> None:
        if not self.reply.done():
            self.reply.set_result(outcome)


class _AsyncioResources:
    """`turn.resources` for asyncio: opened on the loop, outside any turn's tasks."""

    def __init__(self, loop: AsyncioLoop) -> None:
        self.loop = loop
        self._entries: dict[Hashable, tuple[asyncio.Future[Any], asyncio.Task[None]]] = {}
        self._keys: dict[Opener[Any], Hashable] = {}
        self._closing = asyncio.Event()

    async def get(self, opener: Opener[T]) -> T:
        key = self._keys.get(opener) or get_resource_key(opener)
        if key not in self._entries:
            require_capacity(len(self._entries), opener)
            self._keys[opener] = key
            opened = asyncio.get_running_loop().create_future()
            owner_task = asyncio.Task(
                self._keep_open(opener, opened), context=contextvars.Context()
            )
            self._entries[key] = opened, owner_task
        return cast(T, await asyncio.shield(self._entries[key][0]))

    async def close(self) -> None:
        self._closing.set()
        if owner_tasks := [
            owner_task for opened, owner_task in self._entries.values() if opened.done()
        ]:
            await asyncio.wait(owner_tasks)

    async def _keep_open(self, opener: Opener[Any], opened: asyncio.Future[Any]) -> None:
        try:
            async with opener() as value:
                opened.set_result(value)
                await self._closing.wait()
        except Exception as error:
            if opened.done():
                logger.exception("a shared resource failed: %r", opener)
            else:
                opened.set_exception(error)
        finally:
            del self._entries[self._keys.pop(opener)]


@asynccontextmanager
async def _open_asyncio_resources() -> AsyncIterator[_AsyncioResources]:
    async with open_asyncio_loop() as loop:
        asyncio_resources = _AsyncioResources(loop)
        try:
            yield asyncio_resources
        finally:
            with trio.move_on_after(SHUTDOWN_TIMEOUT_SECONDS, shield=True):
                await loop.run(asyncio_resources.close)
