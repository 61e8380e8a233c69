"""Connections to a model: TLS, gzip, keep-alive, proxies and HTTP/1.1 edge cases."""

import contextlib
import ssl

import httpx
import pytest
import trio
import trustme

import trioflux
from support.turns import open_test_session, run_single_turn, send_message
from support.upstream import Disconnect, Headers, HttpResponse, ThreadSafeEvent, open_model_server
from trioflux.agents import ModelAgent
from trioflux.models import OpenAIModel
from trioflux.models.http.transport import Transport
from trioflux.tasks.timers import TimerQueue

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def trusted_authority(authority, monkeypatch):
    with authority.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        yield


def create_server_context(authority, name="localhost"):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    return context


async def test_tls_with_large_bodies_reuse_and_stop(authority, trusted_authority):
    tokens = ["x" * 100_000, *map(str, range(500))]
    async with open_model_server(
        tokens, ["a", ThreadSafeEvent()], tls=create_server_context(authority)
    ) as upstream:
        agent = ModelAgent(OpenAIModel("m", base_url=upstream.url))
        async with trioflux.open_runtime(agent) as runtime:
            session = await runtime.create_session()
            assert (await send_message(session, "y" * 5_000_000)).payloads("content") == tokens
            async with session.stream("hi") as frames:
                await anext(frames)
                await session.stop()
            await upstream.requests[1].closed.wait()
    assert [request.connection for request in upstream.requests] == [0, 0]
    assert len(upstream.requests[0].json["messages"][0]["content"]) == 5_000_000


@pytest.mark.parametrize("wrong", ["authority", "name"])
async def test_invalid_certificate_is_rejected(authority, trusted_authority, wrong):
    tls = (
        create_server_context(trustme.CA())
        if wrong == "authority"
        else create_server_context(authority, "other.invalid")
    )
    async with open_model_server(tls=tls) as upstream:
        result = await run_single_turn(
            ModelAgent(OpenAIModel("m", base_url=upstream.url, max_retries=0))
        )
    assert "certificate verify failed" in result.ending.payload["message"]
    assert upstream.requests == []


async def test_gzip_streams_and_keeps_its_connection():
    release_event = ThreadSafeEvent()
    async with open_test_session([Headers(gzip=True), "a", release_event, "b"]) as harness:
        async with harness.session.stream("hi") as frames:
            assert (await anext(frames)).payload == "a"
            release_event.set()
            assert [frame.type async for frame in frames] == ["content", "done"]
        assert (await harness.send_message()).text == "ab"
    assert [request.connection for request in harness.upstream.requests] == [0, 0]


async def test_a_connection_is_reused_and_closes_with_the_runtime():
    async with open_model_server("a", HttpResponse(402), "b") as upstream:
        agent = ModelAgent(OpenAIModel("m", base_url=upstream.url))
        async with trioflux.open_runtime(agent) as runtime:
            session = await runtime.create_session()
            assert [(await send_message(session)).text for _ in range(3)] == ["a", "", "b"]
        await upstream.requests[0].closed.wait()
    assert {request.connection for request in upstream.requests} == {0}


async def test_idle_connection_expires(mock_clock):
    async with open_test_session() as harness:
        await harness.send_message()
        mock_clock.jump(32)
        await harness.upstream.requests[0].closed.wait()
        assert (await harness.send_message()).reason == "complete"


async def test_stale_connection_consumes_no_retry():
    async with open_test_session("a", "b", Disconnect(), "c", model={"max_retries": 0}) as harness:
        await harness.send_message()
        await harness.upstream.close_connections()
        assert [(await harness.send_message()).text for _ in range(2)] == ["b", "c"]
    assert [request.connection for request in harness.upstream.requests] == [0, 1, 1, 2]


async def test_requests_are_not_queued():
    release_event = ThreadSafeEvent()
    async with open_test_session([release_event, "a"]) as harness, trio.open_nursery() as nursery:
        for _ in range(150):
            nursery.start_soon(send_message, await harness.runtime.create_session())
        await harness.upstream.wait_for_request(149)
        release_event.set()
    assert len({request.connection for request in harness.upstream.requests}) == 150


async def test_proxy_is_used_except_for_loopback(monkeypatch):
    async with open_model_server("proxied") as proxy, open_model_server("direct") as local:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        for url, text in [("http://model.invalid/v1", "proxied"), (local.url, "direct")]:
            assert (await run_single_turn(ModelAgent(OpenAIModel("m", base_url=url)))).text == text
    assert [r.path for r in proxy.requests] == ["http://model.invalid/v1/chat/completions"]
    monkeypatch.setenv("no_proxy", ".invalid")
    assert OpenAIModel("m", base_url="http://model.invalid/v1").endpoint.proxy is None


async def test_unsupported_proxy_error_names_variable(monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://user:hunter2@proxy.invalid")
    result = await run_single_turn(ModelAgent(OpenAIModel("m", base_url="http://model.invalid/v1")))
    assert ("ALL_PROXY" in str(result.ending), "hunter2" in str(result.ending)) == (True, False)


async def fetch_response(nursery, reply, body=b"{}"):
    """The reads of a response whose server sends these bytes and closes."""

    async def send_reply(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.receive_some()
            await stream.send_all(reply)

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, send_reply, listeners)
    url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
    async with httpx.AsyncClient(transport=Transport(None, TimerQueue())) as client:
        response = await client.send(httpx.Request("POST", url, content=body), stream=True)
        try:
            return response.status_code, [data async for data in response.aiter_raw()]
        finally:
            await response.aclose()


@pytest.mark.parametrize(
    "reply",
    [
        CHUNKED + b"1\r\na\r\n1;x=y\r\nb\r\n0\r\nTrailer: 1\r\n\r\n",
        OK + b"Content-Length: 2\r\n\r\nab",
        b"HTTP/1.0 200 OK\r\n\r\nab",
        OK + b"\r\nab",
        b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + OK + b"Content-Length: 2\r\n\r\nab",
        (OK + b"Content-Length: 2\r\n\r\nab") * 2,
    ],
)
async def test_each_framing_yields_one_chunk_per_read(nursery, reply):
    assert await fetch_response(nursery, reply) == (200, [b"ab"])


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"SSH-2.0\r\n",
        CHUNKED + b"1\r\na\r\n",
        CHUNKED + b"zz\r\n",
        OK + b"Connection: close\r\nContent-Length: 3\r\n\r\nab",
        OK + b"X: y\r\n" * 100_000 + b"\r\n",
    ],
    ids=len,
)
async def test_malformed_response_raises(nursery, reply):
    with pytest.raises(httpx.TransportError):
        await fetch_response(nursery, reply)


async def test_response_before_end_of_request_body(nursery):
    reply = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n"
    assert await fetch_response(nursery, reply, b"x" * 20_000_000) == (413, [])
