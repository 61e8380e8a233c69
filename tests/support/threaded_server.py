"""A real server and a scripted model in threads, for tests that cannot run under Trio.

with open_threaded_server(["Hello", gate, " world"], heartbeat_seconds=1) as server:
    ...  # server.url, server.model, server.refunds, server.agent_exited
"""

import contextlib

import anyio.from_thread
import attrs

import trioflux
from support.server import open_test_server
from support.upstream import ThreadSafeEvent, Upstream, open_model_server


@attrs.define
class ThreadedTestServer:
    url: str = ""
    model: Upstream | None = None
    refunds: list = attrs.Factory(list)
    """The arguments of each run of the `refund` tool, which needs approval."""
    agent_exited: ThreadSafeEvent = attrs.Factory(ThreadSafeEvent)


class _ObservedAgent:
    """The built-in agent, with a `look_up` and a `refund` tool."""

    def __init__(self, test_server):
        @trioflux.tool
        async def look_up(order: str) -> dict:
            return {"order": order, "status": "delivered", "paid": 30}

        @trioflux.tool(needs_approval=True)
        async def refund(order: str, amount: float) -> str:
            test_server.refunds.append((order, amount))
            return f"Refunded ${amount:.2f}"

        model = trioflux.OpenAIModel("m", base_url=test_server.model.url)
        self.__wrapped__ = trioflux.ModelAgent(model, tools=[look_up, refund])
        self._test_server = test_server

    async def __call__(self, turn):
        try:
            await self.__wrapped__(turn)
        finally:
            self._test_server.agent_exited.set()


@contextlib.contextmanager
def enter_in_thread(context_manager):
    """Hold an async context manager open in a Trio run of its own."""
    with (
        anyio.from_thread.start_blocking_portal("trio") as portal,
        portal.wrap_async_context_manager(context_manager) as value,
    ):
        yield value


@contextlib.asynccontextmanager
async def open_agent_server(*replies, **options):
    async with open_model_server(*replies) as model:
        test_server = ThreadedTestServer(model=model)
        async with open_test_server(_ObservedAgent(test_server), **options) as server:
            test_server.url = server.url
            yield test_server


def open_threaded_server(*replies, **options):
    return enter_in_thread(open_agent_server(*replies, **options))
