"""Several runtimes on one shared store, in the test's own Trio run."""

from contextlib import AsyncExitStack, asynccontextmanager

import attrs

import trioflux
from trioflux.stores import choose_store


class NotificationFault:
    """Keeps a runtime's outgoing notifications from being sent until `release`."""

    def __init__(self, runtime):
        self._coordinator, self._delayed = runtime.store.coordinator, []
        self._coordinator.notify = lambda *arguments: self._delayed.append(arguments)

    def release(self, *, send_delayed=True):
        del self._coordinator.notify
        for arguments in self._delayed if send_delayed else ():
            self._coordinator.notify(*arguments)


@attrs.frozen
class Cluster:
    runtimes: list
    sessions: list
    """One session, as each node sees it."""


@asynccontextmanager
async def open_cluster(server, agent, count=2, store=choose_store, lossy=False, **limits):
    """With `lossy`, every notification is lost."""
    async with AsyncExitStack() as stack:
        runtimes = [
            await stack.enter_async_context(
                trioflux.open_runtime(agent, store=store(server.url), **limits)
            )
            for _ in range(count)
        ]
        for runtime in runtimes if lossy else ():
            NotificationFault(runtime)
        session = await runtimes[0].create_session()
        yield Cluster(runtimes, [runtime.session(session.id) for runtime in runtimes])
