"""Connection handling. Each fault in docs/server.md is tested with and without its repair."""

import importlib.util
from contextlib import AsyncExitStack

import h2.connection
import h2.events
import h2.exceptions
import h2.settings
import hypercorn.protocol.h2
import hypercorn.trio
import pytest
import trio
import trio.testing
from quart import websocket

from support.agents import ControllableAgent
from support.http_client import RawHttp2Client, open_socket, read_to_close, send_raw_request
from support.observation import get_all_tasks, wait_until, wait_until_stable
from support.server import serve_app
from trioflux.server import protocols, worker
from trioflux.web import create_app


async def send_late_http2_body(server, agent, timeout_seconds):
    async with await open_socket(server) as stream:
        client = RawHttp2Client(stream)
        stream_id = await client.request("POST", "/nowhere", end=False)
        await client.wait_for(h2.events.StreamEnded, stream_id)
        await client.wait_for(h2.events.StreamEnded, await client.request("GET", "/healthz"))
        client.h2.send_data(stream_id, b"late", end_stream=True)
        await client.wait_for(h2.events.StreamEnded, await client.request("GET", "/healthz"))


async def close_http2_window(server, agent, timeout_seconds):
    async with await open_socket(server) as stream:
        client = RawHttp2Client(stream)
        client.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 0})
        await client.request("POST", "/chat", {"message": "flood 200"})
        assert await wait_until_stable(lambda: agent.emitted) < 5000


async def stall_http1_write(server, agent, timeout_seconds):
    idle_tasks = get_all_tasks()
    session = await server.runtime.create_session()
    path = f"/sessions/{session.id}/stream"
    async with await send_raw_request(server, "POST", path, {"content": "flood 200"}):
        await wait_until_stable(lambda: agent.emitted)
        await session.delete()
        await wait_until(lambda: get_all_tasks() == idle_tasks, timeout_seconds)


async def cancel_http2_response(server, agent, timeout_seconds):
    session = await server.runtime.create_session()
    async with await open_socket(server) as stream:
        client = RawHttp2Client(stream)
        stream_id = await client.request(
            "POST", f"/sessions/{session.id}/stream", {"content": "flood 200"}
        )
        await wait_until_stable(lambda: agent.emitted)
        with trio.move_on_after(0.3):  # the socket is read, but the window stays closed
            await client.wait_for(h2.events.StreamReset, stream_id)
        await session.delete()
        with trio.fail_after(timeout_seconds):
            await client.wait_for(h2.events.StreamReset, stream_id)


async def send_over_1000_http2_requests(server, agent, timeout_seconds):
    session = await server.runtime.create_session()
    async with await open_socket(server) as stream:
        client = RawHttp2Client(stream)
        client.h2.increment_flow_control_window(2**30)
        open_stream_id = await client.request(
            "POST", f"/sessions/{session.id}/stream", {"content": "hang"}
        )
        for _ in range(21):
            batch = [await client.request("GET", "/healthz") for _ in range(50)]
            for stream_id in batch:
                with trio.fail_after(timeout_seconds):
                    await client.wait_for(h2.events.StreamEnded, stream_id)
            client.events.clear()
        await session.stop()
        await client.wait_for(h2.events.StreamEnded, open_stream_id)


async def idle_after_response(server, agent, timeout_seconds):
    async with AsyncExitStack() as stack:
        streams = [await send_raw_request(server, "GET", "/healthz") for _ in range(20)]
        for stream in streams:
            stack.push_async_callback(stream.aclose)
        with trio.fail_after(timeout_seconds):
            for stream in streams:
                assert b"200" in await read_to_close(stream)


FAULTS = {
    "A": (send_late_http2_body, "_handle_events"),
    "B": (close_http2_window, "buffer"),
    "C on HTTP/1.1": (stall_http1_write, "worker"),
    "C on HTTP/2": (cancel_http2_response, "_close_stream"),
    "D": (send_over_1000_http2_requests, "keep_alive_max_requests"),
    "E": (idle_after_response, "worker"),
}


def load_original_module(name):
    """Return a new copy of the module `name`, which `install_worker` has not changed."""
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def remove_repair(name, monkeypatch):
    if name == "worker":
        original = load_original_module("hypercorn.trio.run").worker_serve
        monkeypatch.setattr(hypercorn.trio, "worker_serve", original)
    elif name == "buffer":
        monkeypatch.setattr(protocols, "BoundedStreamBuffer", hypercorn.protocol.h2.StreamBuffer)
    elif name in worker.STREAMING_DEFAULTS:
        monkeypatch.delitem(worker.STREAMING_DEFAULTS, name)
    else:
        monkeypatch.delattr(protocols.Http2Protocol, name)


@pytest.mark.parametrize("is_repaired", [True, False], ids=["repaired", "original"])
@pytest.mark.parametrize("fault", FAULTS)
async def test_a_scenario_passes_only_with_its_repair(fault, is_repaired, monkeypatch):
    run_scenario, repair = FAULTS[fault]
    agent, has_passed = ControllableAgent(), False
    app = create_app(agent, store="memory", drain_seconds=0, max_turn_bytes=5_000_000)
    if not is_repaired:
        remove_repair(repair, monkeypatch)
    async with serve_app(app, keep_alive_timeout=0.5, graceful_timeout=0.1) as server:
        await trio.testing.wait_all_tasks_blocked()
        try:
            # An expected failure waits for the whole timeout.
            await run_scenario(server, agent, 10 if is_repaired else 1)
            has_passed = True
        except (AssertionError, trio.TooSlowError, trio.BrokenResourceError, h2.exceptions.H2Error):
            if is_repaired:
                raise
    assert has_passed == is_repaired


@pytest.mark.parametrize(
    "initial_data",
    [b"", b"GET /healthz HTTP/1.1\r\nHost: loc", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"],
    ids=["no data", "incomplete headers", "HTTP/2 preface"],
)
async def test_a_connection_without_a_request_times_out(initial_data):
    app = create_app(ControllableAgent(), store="memory")
    async with (
        serve_app(app, keep_alive_timeout=0.1) as server,
        await open_socket(server) as stream,
    ):
        await stream.send_all(initial_data)
        assert b"ok" not in await read_to_close(stream)


async def test_an_error_closes_only_its_own_connection(caplog, monkeypatch):
    app = create_app(ControllableAgent(), store="memory")
    remove_repair("_handle_events", monkeypatch)
    async with serve_app(app) as server:
        with pytest.raises(trio.BrokenResourceError):
            await send_late_http2_body(server, None, None)
        await wait_until(lambda: "a connection failed" in caplog.text)
        headers = "Connection: close\r\n"
        async with await send_raw_request(server, "GET", "/healthz", None, headers) as stream:
            assert b'"ok"' in await read_to_close(stream)


@pytest.mark.parametrize("route", ["GET /sessions", "DELETE /sessions/none", "GET /healthz"])
async def test_a_response_before_the_request_body_announces_connection_close(route):
    head = f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n"
    app = create_app(ControllableAgent(), store="memory")
    async with serve_app(app) as server, await open_socket(server) as stream:
        await stream.send_all(head.encode())
        assert b"connection: close" in (await read_to_close(stream)).lower()


async def test_an_h2c_upgrade_switches_to_http2():
    app = create_app(ControllableAgent(), store="memory")
    async with serve_app(app) as server, await open_socket(server) as stream:
        client = RawHttp2Client(stream)
        client.h2 = h2.connection.H2Connection()
        await stream.send_all(
            b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\n"
            b"Upgrade: h2c\r\nHTTP2-Settings: %b\r\n\r\n" % client.h2.initiate_upgrade_connection()
        )
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += await stream.receive_some(1)
        assert head.startswith(b"HTTP/1.1 101")
        await client.flush()
        await client.wait_for(h2.events.StreamEnded, 1)
        assert any(b'"ok"' in getattr(event, "data", b"") for event in client.events)


async def test_a_host_apps_websocket_and_max_requests_still_work():
    app = create_app(ControllableAgent(), store="memory")
    stopped = trio.Event()

    @app.websocket("/socket")
    async def send_greeting():
        await websocket.send("hello")

    @app.after_serving
    async def record_shutdown():
        stopped.set()

    async with serve_app(app, max_requests=1, graceful_timeout=0.1) as server:
        async with await open_socket(server) as stream:
            await stream.send_all(
                b"GET /socket HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
                b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
                b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
            )
            data = b""
            while b"hello" not in data:
                data += await anext(stream)
            assert data.startswith(b"HTTP/1.1 101") and not stopped.is_set()
        async with await send_raw_request(server, "GET", "/healthz"):
            with trio.fail_after(10):
                await stopped.wait()
