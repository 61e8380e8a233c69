"""The command on a full disk: it starts, serves reads, and deletes."""

from contextlib import ExitStack

import pytest

from support.disk_faults import fill_disk, limit_file_size, mount_tmpfs
from support.http_client import create_session_path, open_http_client, parse_frames
from support.observation import get_terminal_reason
from support.server import ServerProcess

DISK_BYTES = 8 * 1024 * 1024


async def fill_store(client, content):
    """Run turns in new sessions until one fails. Return the sessions whose turns completed."""
    paths = []
    while (created := await client.post("/sessions")).is_success:
        path = f"/sessions/{created.json()['id']}"
        response = await client.post(f"{path}/stream", json={"content": content})
        if (
            not response.is_success
            or get_terminal_reason(parse_frames(response.content)) != "complete"
        ):
            break
        paths.append(path)
    return paths


@pytest.mark.parametrize(
    ("limit", "exit_method", "message_bytes"),
    [
        ("tmpfs", "kill", 180_000),
        ("tmpfs", "terminate", 900_000),
        ("tmpfs", None, 40_000),
        ("file size", "kill", 180_000),
    ],
)
async def test_a_full_store_starts_reads_and_deletes(limit, exit_method, message_bytes, tmp_path):
    content = "x" * message_bytes
    with ExitStack() as stack:
        is_tmpfs = limit == "tmpfs"
        stack.enter_context(
            mount_tmpfs(tmp_path, DISK_BYTES) if is_tmpfs else limit_file_size(DISK_BYTES)
        )
        server = stack.enter_context(ServerProcess("support.agents:echo_agent", cwd=tmp_path))
        async with open_http_client(server) as client:
            paths = await fill_store(client, content)
        if exit_method:
            getattr(server.process, exit_method)()
            server.process.wait()
        if is_tmpfs:
            fill_disk(tmp_path)
        if exit_method:
            server.start()
        async with open_http_client(server) as client:
            for path in paths:
                messages = (await client.get(f"{path}/messages")).json()["messages"]
                assert [message["content"] for message in messages] == [content, content]
            full_size = (tmp_path / "trioflux.db").stat().st_size
            assert (await client.delete(paths[0])).is_success
            assert (tmp_path / "trioflux.db").stat().st_size < full_size - 2 * message_bytes
            for session in (await client.get("/sessions?limit=100")).json()["sessions"]:
                assert (await client.delete(f"/sessions/{session['id']}")).is_success
            response = await client.post(
                f"{await create_session_path(client)}/stream", json={"content": content}
            )
            assert get_terminal_reason(parse_frames(response.content)) == "complete"
            assert (await client.get("/healthz")).is_success
