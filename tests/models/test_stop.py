"""A stop closes the model's socket in every phase, before it returns."""

import contextlib
import gc
import socket

import httpx
import psutil
import pytest
import trio
import trio.testing

import trioflux
from support.observation import wait_until
from support.server import open_test_server
from support.turns import open_test_session, send_message
from support.upstream import (
    Headers,
    HttpResponse,
    Think,
    ThreadSafeEvent,
    encode_openai_chunk,
    open_model_server,
)
from trioflux.agents import ModelAgent
from trioflux.models import OpenAIModel


@pytest.fixture(autouse=True)
def disable_garbage_collection():
    gc.disable()
    yield
    gc.enable()
    gc.collect()  # anything abandoned warns here, and so fails this test


def list_sockets_to(url):
    port = httpx.URL(url).port
    return [c for c in psutil.Process().net_connections("tcp") if c.raddr and c.raddr.port == port]


async def stop_and_check(session, frames):
    assert await session.stop()
    assert [frame async for frame in frames][-1].payload["reason"] == "stopped"


@pytest.fixture(params=["our transport", "the caller's client"])
async def client(request):
    async with httpx.AsyncClient() as custom:
        yield None if request.param == "our transport" else custom


@pytest.mark.parametrize(
    "before",
    [[], [Headers()], [Think("hm")], ["a", "b"], [Headers(gzip=True), "a"]],
    ids=["waiting for headers", "before the first token", "reasoning", "mid-answer", "gzip"],
)
async def test_while_waiting_for_the_model(api, client, before):
    async with open_test_session(
        [*before, ThreadSafeEvent()], api=api, model={"client": client}
    ) as harness:
        async with harness.session.stream("hi") as frames:
            request = await harness.upstream.wait_for_request()
            await trio.testing.wait_all_tasks_blocked(0.01)
            assert list_sockets_to(harness.upstream.url)
            await stop_and_check(harness.session, frames)
        assert not list_sockets_to(harness.upstream.url)
        await request.closed.wait()


@pytest.mark.parametrize("before", [[], [Headers()], ["a"]], ids=len)
async def test_stop_route_and_chat_disconnect(before):
    async with (
        open_model_server([*before, ThreadSafeEvent()]) as upstream,
        open_test_server(ModelAgent(OpenAIModel("m", base_url=upstream.url))) as server,
        httpx.AsyncClient(base_url=server.url) as http,
    ):
        session = "/sessions/" + (await http.post("/sessions")).json()["id"]
        async with http.stream("POST", f"{session}/stream", json={"content": "hi"}) as response:
            await upstream.wait_for_request(0)
            assert (await http.post(f"{session}/stop")).json() == {"stopped": True}
            assert not list_sockets_to(upstream.url)
            assert b'"reason":"stopped"' in await response.aread()
        async with http.stream("POST", "/chat", json={"message": "hi"}):
            request = await upstream.wait_for_request(1)
        await request.closed.wait()


@pytest.mark.parametrize("gzip", [False, True])
async def test_during_backpressure(client, gzip):
    def generate_forever(request):
        yield Headers(gzip=gzip)
        while True:
            yield encode_openai_chunk(content="x" * 500) * 100

    async with open_test_session(generate_forever, model={"client": client}) as harness:
        async with harness.session.stream("hi") as frames:
            await wait_until(lambda: harness.session.statistics().agent_blocked)
            await stop_and_check(harness.session, frames)
        assert not list_sockets_to(harness.upstream.url)


async def test_during_keep_alive_flood():
    sent_chunks = []

    def flood(request):
        while True:
            sent_chunks.append(b": keep-alive\n\n" * 5000)
            yield sent_chunks[-1]

    async with open_test_session(flood) as harness, harness.session.stream("hi") as frames:
        request = await harness.upstream.wait_for_request()
        await wait_until(lambda: len(sent_chunks) > 5)
        await stop_and_check(harness.session, frames)
        await request.closed.wait()


async def test_while_backing_off():
    busy = HttpResponse(429, headers={"retry-after": "100", "connection": "close"})
    async with open_test_session(busy) as harness, harness.session.stream("hi") as frames:
        await (await harness.upstream.wait_for_request()).closed.wait()
        await stop_and_check(harness.session, frames)
        assert (list_sockets_to(harness.upstream.url), len(harness.upstream.requests)) == ([], 1)


@pytest.mark.parametrize("phase", ["connecting", "the TLS handshake", "sending"])
async def test_unresponsive_server(phase):
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        scheme = "https" if phase == "the TLS handshake" else "http"
        url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/v1"
        if phase == "connecting":  # with its queue full, the listener ignores the next
            stack.enter_context(socket.create_connection(listener.getsockname()))
        initial_count = len(list_sockets_to(url))
        async with trioflux.open_runtime(ModelAgent(OpenAIModel("m", base_url=url))) as runtime:
            session = await runtime.create_session()
            async with session.stream("x" * (9_000_000 if phase == "sending" else 1)) as frames:
                await wait_until(lambda: len(list_sockets_to(url)) != initial_count)
                await trio.testing.wait_all_tasks_blocked(0.01)
                await stop_and_check(session, frames)
            assert len(list_sockets_to(url)) == initial_count


async def test_at_every_scheduler_step():
    async with open_model_server([0, "a", 0, "b"]) as upstream:
        agent = ModelAgent(OpenAIModel("m", base_url=upstream.url))
        reasons = set()
        async with trioflux.open_runtime(agent) as runtime:
            session = await runtime.create_session()
            for steps in range(60):
                async with session.stream("hi") as frames:
                    for _ in range(steps):
                        await trio.lowlevel.checkpoint()
                    await session.stop()
                    reasons.add([frame async for frame in frames][-1].payload["reason"])
                assert len(list_sockets_to(upstream.url)) <= 1  # the one kept for reuse
            assert (await send_message(session)).text == "ab"
        assert (reasons, list_sockets_to(upstream.url)) == ({"stopped", "complete"}, [])
