"""One user cannot exhaust the server's memory or storage."""

import sys
from contextlib import AsyncExitStack, contextmanager

import psutil
import pytest

from support.agents import echo_agent
from support.http_client import (
    create_session_path,
    open_http_client,
    open_socket,
    open_stream,
    parse_error,
    parse_frames,
)
from support.observation import get_terminal_reason, wait_until
from support.server import ServerProcess, open_test_server
from trioflux.core.limits import MIB
from trioflux.web.auth import mint_token
from trioflux.web.settings import Settings

SECRET = "s" * 32
AGENT = """
import trio, trioflux

async def agent(turn):
    if turn.content == "calls":
        await turn.end_step([trioflux.ToolCall(f"c{index}", "t") for index in range(50_000)])
    await turn.emit("ok")
    if turn.content == "hang":
        await trio.sleep_forever()
"""

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")


def get_authorization(user):
    return {"Authorization": f"Bearer {mint_token(Settings(jwt_secret=SECRET), user, 600)}"}


@contextmanager
def serve_with_memory_cap(directory, headroom_bytes, *args):
    """Run the command with its data memory limited to its initial size plus `headroom_bytes`."""
    (directory / "user_app.py").write_text(AGENT)
    with ServerProcess("user_app:agent", *args, cwd=directory) as server:
        process = psutil.Process(server.process.pid)
        limit = process.memory_info().data + headroom_bytes
        process.rlimit(psutil.RLIMIT_DATA, (limit, limit))
        yield server
        assert server.process.poll() is None and "MemoryError" not in server.log


async def start_upload(server, user, byte_count, *, is_chunked=False):
    """Send all but the end of a body of `byte_count` bytes, and return the open connection."""
    stream = await open_socket(server)
    framing = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {byte_count}"
    head = f"POST /chat HTTP/1.1\r\nHost: localhost\r\nUser: {user}\r\n{framing}\r\n\r\n"
    await stream.send_all((head + (f"{byte_count:x}\r\n" if is_chunked else "")).encode())
    await stream.send_all(b" " * (byte_count - 1))
    return stream


@pytest.mark.parametrize("is_chunked", [False, True])
async def test_bodies_in_flight_are_bounded_per_user_and_in_total(is_chunked):
    options = {"max_body_bytes": MIB, "max_inflight_body_bytes": 4 * MIB}
    async with (
        open_test_server(
            echo_agent, authenticate=lambda request: request.headers["User"], **options
        ) as server,
        open_http_client(server) as client,
    ):
        budget = server.app.extensions["trioflux"].body_budget

        async def post_padded_body(user, byte_count):
            body = {"message": "a", "stream": False, "padding": " " * byte_count}
            return await client.post("/chat", json=body, headers={"User": user})

        async with AsyncExitStack() as stack:
            for count, user in enumerate(["ann", "bob", "cy", "di"], 1):
                assert (await post_padded_body(user, MIB // 2)).status_code == 200
                upload = await start_upload(server, user, MIB, is_chunked=is_chunked)
                await stack.enter_async_context(upload)
                await wait_until(lambda count=count: budget.total_bytes >= count * (MIB - 1))
                async with await start_upload(server, user, MIB, is_chunked=is_chunked) as excess:
                    assert (await excess.receive_some()).startswith(b"HTTP/1.1 503")
            refused = await post_padded_body("ed", MIB // 2)
            assert parse_error(refused) == (503, "unavailable") and refused.headers["retry-after"]
            assert (await post_padded_body("ann", 1000)).status_code == 200
        await wait_until(lambda: budget.total_bytes == 0)


@requires_linux
async def test_unfinished_uploads_fit_under_a_memory_cap(tmp_path):
    with serve_with_memory_cap(tmp_path, 500 * MIB) as server:
        async with AsyncExitStack() as stack, open_http_client(server) as client:
            for index in range(100):
                upload = await start_upload(server, "", 10 * MIB, is_chunked=bool(index % 2))
                await stack.enter_async_context(upload)
            assert (await upload.receive_some()).startswith(b"HTTP/1.1 503")
            assert (await client.post("/chat", json={"message": "a"})).status_code == 200


@requires_linux
async def test_a_session_of_large_messages_is_bounded_and_streamed_under_a_memory_cap(tmp_path):
    content = "x" * 9_000_000
    with serve_with_memory_cap(tmp_path, 500 * MIB, "--no-sqlite-sync") as server:
        async with open_http_client(server) as client:
            path, message_count = await create_session_path(client), 0
            while (
                reply := await client.post(f"{path}/stream", json={"content": content})
            ).is_success:
                assert get_terminal_reason(parse_frames(reply.content)) == "complete"
                message_count += 1
                assert message_count < 30
            assert parse_error(reply) == (413, "too_large") and message_count == 14
    # A new process, whose cap is below two copies of the history.
    with serve_with_memory_cap(tmp_path, 200 * MIB) as server:
        async with open_http_client(server) as client:
            messages = (await client.get(f"{path}/messages")).json()["messages"]
            assert [message["content"] for message in messages] == [content, "ok"] * message_count


@requires_linux
async def test_one_users_storage_turns_and_calls_are_bounded_under_a_memory_cap(tmp_path):
    args = ["--jwt-secret", SECRET, "--max-user-bytes", 4 * MIB, "--max-user-live-turns", 1]
    history = {"history": [{"role": "user", "content": "x" * MIB}]}
    with serve_with_memory_cap(tmp_path, 200 * MIB, *args) as server:
        async with (
            open_http_client(server, headers=get_authorization("ann")) as ann,
            open_http_client(server, headers=get_authorization("bob")) as bob,
        ):
            statuses = [(await ann.post("/sessions", json=history)).status_code for _ in range(5)]
            assert statuses == [201, 201, 201, 413, 413]
            assert (await bob.post("/sessions", json=history)).status_code == 201
            async with open_stream(ann, "POST", "/chat", json={"message": "hang"}):
                refused = await ann.post("/chat", json={"message": "a"})
                assert parse_error(refused) == (429, "rate_limited")
                reply = await bob.post("/chat", json={"message": "calls", "stream": False})
                assert parse_error(reply) == (500, "turn_too_large")
