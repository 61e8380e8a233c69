"""Crashing a runtime in the test's own process."""

import pickle
from contextlib import asynccontextmanager

import trio

from trioflux import open_runtime
from trioflux.stores import MemoryStore


class PersistentMemoryStore(MemoryStore):
    is_persistent = True

    def take_snapshot(self):
        """Return the store as a crash at this moment would leave it."""
        return pickle.loads(pickle.dumps(self))


@asynccontextmanager
async def crash_and_restart(agent, *delays, content="go", **limits):
    """Send a message, crash after each of `delays`, and yield the session in the last runtime."""
    store = PersistentMemoryStore()
    for index, seconds in enumerate(delays):
        async with open_runtime(agent, store=store, **limits) as runtime:
            if not index:
                async with runtime.session("s").stream(content, turn_id="t", create=True):
                    pass
            await trio.sleep(seconds)
            store = store.take_snapshot()
    async with open_runtime(agent, store=store, **limits) as runtime:
        yield runtime.session("s")
