"""Opening and closing a runtime. It owns the store, the session nurseries and every other task."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import trio

from trioflux.core.errors import ConfigError
from trioflux.core.frames import HANDED_OVER, SERVER_LOST, SERVER_SHUTDOWN
from trioflux.core.limits import Limits
from trioflux.core.requests import generate_id
from trioflux.runtime.admission import Admission
from trioflux.runtime.cluster.notifications import NotificationHandler
from trioflux.runtime.files import Files
from trioflux.runtime.node import Node
from trioflux.runtime.registry import SessionRegistry
from trioflux.runtime.reports import Reporter
from trioflux.runtime.repository import SessionRepository
from trioflux.runtime.retention import RetentionSweeper
from trioflux.runtime.runtime import Runtime
from trioflux.runtime.scheduling.scheduler import run_recovery
from trioflux.session.agent import get_agent_attributes
from trioflux.session.turn import Agent
from trioflux.stores import Store, StoreSpec, choose_store
from trioflux.stores.base import StoreConfig
from trioflux.tasks.exceptions import raise_lone_exception
from trioflux.tasks.read_throttle import open_read_throttle
from trioflux.tasks.resources import Resources, open_resources
from trioflux.tasks.timers import TimerQueue, Wakeup

logger = logging.getLogger("trioflux")


@asynccontextmanager
async def open_runtime(
    agent: Agent, *, store: StoreSpec = "memory", **limits: Any
) -> AsyncIterator[Runtime]:
    """Yield a `Runtime` that runs the sessions of `agent`.

    On exit, even by cancellation, running turns are handed over or end as `server_shutdown`,
    and no task is left. A single exception from the block is raised as itself, not in a group.

    Args:
        agent: An async function that takes a `Turn`.
        store: `memory`, the path of a SQLite file, a `redis://` or `postgresql://` URL, or a
            store object.
        **limits: The fields of `Limits`.

    Raises:
        ConfigError: The agent, the store or a limit is unusable.
    """
    if not callable(agent):
        raise ConfigError(f"an agent is an async function of a turn, not {agent!r}")
    arguments = (agent, choose_store(store), Limits(**limits), closing := trio.Event())
    with raise_lone_exception():
        async with trio.open_nursery() as nursery:
            runtime = await nursery.start(_run_runtime, *arguments, name="trioflux runtime")
            try:
                yield runtime
            finally:
                closing.set()


async def _run_runtime(
    agent: Agent,
    store: Store,
    limits: Limits,
    closing: trio.Event,
    task_status: trio.TaskStatus[Runtime],
) -> None:
    closed = trio.Event()
    # The store closes before the runtime nursery, which may hold an unresponsive agent.
    with trio.CancelScope() as scope:
        async with trio.open_nursery() as runtime_nursery, AsyncExitStack() as stack:
            stack.callback(runtime_nursery.cancel_scope.cancel)
            stack.callback(closed.set)
            stack.enter_context(_log_failure(runtime_nursery))
            resources = await stack.enter_async_context(open_resources())
            node = _create_node(agent, store, limits, runtime_nursery, resources)
            config = StoreConfig(node.id, limits, NotificationHandler(node).handle)
            await stack.enter_async_context(store.open(config))
            background_nursery = await stack.enter_async_context(trio.open_nursery())
            background_nursery.start_soon(node.timers.run)
            runtime = Runtime(node, await resources.get(open_read_throttle), closed)
            if prepare := node.agent_attributes.prepare:
                await prepare(resources)
            scope.shield = True  # from here, closing is orderly
            task_status.started(runtime)
            background_nursery.start_soon(run_recovery, node)
            background_nursery.start_soon(node.retention.run)
            await _serve_until_closing(node, runtime, closing)
            background_nursery.cancel_scope.cancel()


@contextmanager
def _log_failure(runtime_nursery: trio.Nursery) -> Iterator[None]:
    """Log the exception if turns are still running, since one may keep it from being raised."""
    try:
        yield
    except Exception:
        if runtime_nursery.child_tasks:
            logger.exception("the runtime failed")
        raise


def _create_node(
    agent: Agent, store: Store, limits: Limits, nursery: trio.Nursery, resources: Resources
) -> Node:
    repository, registry = SessionRepository(store), SessionRegistry()
    retention = RetentionSweeper(repository, registry, limits)
    return Node(
        id=generate_id(),
        agent=agent,
        agent_attributes=get_agent_attributes(agent),
        limits=limits,
        nursery=nursery,
        repository=repository,
        registry=registry,
        admission=Admission(limits),
        reporter=Reporter(),
        retention=retention,
        files=Files(store, limits.max_file_bytes, retention),
        recovery_wakeup=Wakeup(),
        resources=resources,
        timers=TimerQueue(),
    )


async def _serve_until_closing(node: Node, runtime: Runtime, closing: trio.Event) -> None:
    ending = SERVER_LOST  # if one of the runtime's own tasks fails
    try:
        await closing.wait()
        await runtime.drain(0)
        ending = HANDED_OVER if node.store.is_persistent else SERVER_SHUTDOWN
    finally:
        node.admission.is_draining = True
        for reader in node.registry.list_readers():
            reader.broadcaster.fail(ending)
