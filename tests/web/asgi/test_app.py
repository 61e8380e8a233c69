import signal
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import trio

from support.agents import echo_agent
from support.docs import read_code_blocks
from support.http_client import (
    open_http_client,
    open_stream,
    parse_error,
    parse_frames,
    read_to_close,
    send_raw_request,
)
from support.observation import get_event_ids, get_payloads, get_terminal_reason
from support.server import HypercornProcess, UvicornProcess, serve_app
from trioflux import ConfigError
from trioflux.web import create_asgi_app

pytestmark = pytest.mark.frameworks

PROCESS_CLASSES = [UvicornProcess, HypercornProcess]


def open_host_process(process_class):
    return process_class("host_app:api", cwd=Path(__file__).parent)


@pytest.fixture(scope="module", params=PROCESS_CLASSES)
def server(request):
    with open_host_process(request.param) as server:
        yield server


@pytest.fixture
async def client(server):
    async with open_http_client(server, headers={"X-User": "ann"}) as client:
        yield client


async def create_session_path(client):
    return f"/agent/sessions/{(await client.post('/agent/sessions')).json()['id']}"


async def test_a_dropped_stream_resumes(client):
    path = await create_session_path(client) + "/stream"
    async with open_stream(client, "POST", path, json={"content": "300 0.001"}) as response:
        first = await response.read_frame()
    reply = await client.get(path, headers={"Last-Event-ID": first.event_id})
    frames = [first, *parse_frames(reply.content)]
    assert get_payloads(frames) == [str(number) for number in range(1, 301)]
    assert get_event_ids(frames) == list(range(1, 302))


async def test_stop_ends_the_stream_and_the_agent(client):
    path = await create_session_path(client)
    async with open_stream(client, "POST", f"{path}/stream", json={"content": "hang"}) as response:
        await response.read_frame()
        assert (await client.post(f"{path}/stop")).json() == {"stopped": True}
        assert get_terminal_reason(await response.read_remaining_frames()) == "stopped"
    assert (await client.get("/progress")).json()["running"] == 0


async def test_a_disconnect_cancels_a_turn_without_a_session(client):
    async with open_stream(client, "POST", "/agent/chat", json={"message": "hang"}) as response:
        await response.read_until(b"so far")
    with trio.fail_after(10):
        while (await client.get("/progress")).json()["running"]:
            await trio.sleep(0.01)


async def test_a_stalled_reader_blocks_the_agent_and_is_then_disconnected(server, client):
    path, body = await create_session_path(client), {"content": "flood 4000"}
    stream = await send_raw_request(server, "POST", f"{path}/stream", body, "X-User: ann\r\n")
    async with stream:
        counts = [0]
        while not counts[-1] or counts[-1] != counts[-2]:
            await trio.sleep(0.25)
            counts.append((await client.get("/progress")).json()["emitted"])
        assert counts[-1] < 4000 and (await client.get("/progress")).json()["running"] == 1
        with trio.fail_after(30):  # the agent continues after stall_seconds
            while (await client.get("/progress")).json()["emitted"] == counts[-1]:
                await trio.sleep(0.05)
        await client.post(f"{path}/stop")
        assert not (await read_to_close(stream)).endswith(b"0\r\n\r\n")


async def test_authenticate_runs_on_the_host_event_loop(client):
    path = await create_session_path(client)
    for user, expected_status in [("ann", 200), ("bob", 404), ("", 401), ("banned", 403)]:
        assert (await client.get(path, headers={"X-User": user})).status_code == expected_status


async def test_access_rules_and_body_limits_apply(client):
    assert (await client.get("/local/sessions")).status_code == 200
    for headers in ({"Origin": "https://a.example"}, {"Host": "a.example"}):
        response = await client.get("/local/sessions", headers=headers)
        assert parse_error(response) == (403, "forbidden")
    message = "x" * 300_000
    reply = await client.post("/local/chat", json={"message": message, "stream": False})
    assert reply.json()["content"] == message
    assert (await client.post("/local/chat", content=b" " * 11 * 2**20)).status_code == 413


async def test_the_page_is_served_at_the_mount_path(client):
    assert "<html" in (await client.get("/agent", follow_redirects=True)).text
    assert parse_error(await client.get("/agent/missing")) == (404, "not_found")


async def test_a_forgotten_lifespan_is_explained(client):
    response = await client.get("/forgotten/healthz")
    assert response.status_code == 503
    assert "FastAPI(lifespan=chat.lifespan)" in response.json()["error"]["message"]


@pytest.mark.parametrize("process_class", PROCESS_CLASSES)
async def test_a_signal_drains_open_streams(process_class):
    with open_host_process(process_class) as server:
        async with open_http_client(server, headers={"X-User": "ann"}) as client:
            path = await create_session_path(client) + "/stream"
            async with open_stream(client, "POST", path, json={"content": "hang"}) as response:
                await response.read_frame()
                server.process.send_signal(signal.SIGTERM)
                frames = await response.read_remaining_frames()
        assert get_terminal_reason(frames) == "server_shutdown"
        await trio.to_thread.run_sync(server.process.wait, 30)
        assert "the host's lifespan ended" in server.log and "Traceback" not in server.log


async def test_the_app_can_be_served_without_a_host_app():
    app = create_asgi_app(echo_agent, store="memory")
    async with serve_app(app) as server, open_http_client(server) as client:
        assert (await client.get("/healthz")).status_code == 200


@pytest.mark.filterwarnings("ignore:.*httpx")
def test_startup_errors_and_a_root_path_under_the_test_client(tmp_path):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    def open_client():
        chat = create_asgi_app(echo_agent, store=str(tmp_path / "a.db"), authenticate=lambda _: "u")
        api = FastAPI(lifespan=chat.lifespan)
        api.mount("/agent", chat)
        return TestClient(api, root_path="/proxy")

    with ExitStack() as stack:
        assert stack.enter_context(open_client()).get("/agent/healthz").status_code == 200
        with pytest.raises(ConfigError, match="in use"):
            stack.enter_context(open_client())


async def test_the_documented_example_runs(tmp_path):
    (tmp_path / "main.py").write_text(read_code_blocks("docs/existing-app.md", "python")[0])
    with UvicornProcess("main:api", cwd=tmp_path) as server:
        async with open_http_client(server) as client:
            reply = await client.post("/agent/chat", json={"message": "hi", "stream": False})
        assert reply.json()["content"] == "You said: hi"


RESUMABLE_APP_SOURCE = """
import trio, trioflux
from fastapi import FastAPI

@trioflux.resumable
async def agent(turn):
    await turn.emit("before")
    if turn.attempt == 1:
        await trio.sleep_forever()
    await turn.emit("after")

chat = trioflux.web.create_asgi_app(agent, drain_seconds=0)
api = FastAPI(lifespan=chat.lifespan)
api.mount("/agent", chat)
"""


async def test_a_resumable_turn_survives_a_restart_of_uvicorn(tmp_path):
    (tmp_path / "main.py").write_text(RESUMABLE_APP_SOURCE)
    with UvicornProcess("main:api", cwd=tmp_path) as server:
        async with open_http_client(server) as client:
            path = await create_session_path(client) + "/stream"
            async with open_stream(client, "POST", path, json={"content": "hi"}) as response:
                first = await response.read_frame()
                server.process.send_signal(signal.SIGINT)
                with pytest.raises(httpx.TransportError):
                    await response.read_remaining_frames()
            await trio.to_thread.run_sync(server.process.wait, 30)
            server.start()
            reply = await client.get(path, headers={"Last-Event-ID": first.event_id})
    frames = [first, *parse_frames(reply.content)]
    assert (get_payloads(frames), get_terminal_reason(frames)) == (["before", "after"], "complete")
