import resource
import signal
import socket
import ssl
import subprocess
import sys

import h2.events
import psutil
import pytest
import trio
import trustme

from support.agents import echo_agent
from support.http_client import (
    RawHttp2Client,
    create_session_path,
    open_http_client,
    open_socket,
    open_stream,
    parse_frames,
    read_to_close,
    send_raw_request,
)
from support.observation import get_payloads, get_terminal_reason
from support.requirements import ROOT
from support.server import HypercornProcess, ServerProcess, open_test_server

APP = """
import trioflux
from support.agents import ControllableAgent
agent = ControllableAgent()
app = trioflux.web.create_app(agent)
"""


@pytest.fixture
def app_directory(tmp_path):
    (tmp_path / "user_app.py").write_text(APP)
    return tmp_path


def run_command(*args, cwd, **env):
    command = [sys.executable, "-m", "trioflux", *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=ServerProcess(env=env).env, capture_output=True, text=True, timeout=60
    )


async def wait_for_exit(server):
    return await trio.to_thread.run_sync(server.process.wait, 30)


async def test_defaults_serve_the_demo_on_sqlite_and_log_the_access_policy():
    with ServerProcess() as server:
        async with open_http_client(server) as client:
            path = await create_session_path(client)
            reply = await client.post(f"{path}/stream", json={"content": "hello"})
        assert "demo" in "".join(get_payloads(parse_frames(reply.content)))
        assert "only this machine" in server.log and "hello" not in server.log
        assert {file.stat().st_mode & 0o777 for file in server.cwd.glob("trioflux.db*")} == {0o600}
        second = run_command("serve", "--port", 0, cwd=server.cwd)
        assert second.returncode == 1 and "in use by another trioflux process" in second.stderr
        assert "Traceback" not in second.stderr


@pytest.mark.parametrize(
    ("process_class", "args", "signum"),
    [
        (ServerProcess, ["user_app:agent"], signal.SIGTERM),
        (ServerProcess, ["user_app:agent"], signal.SIGINT),
        (HypercornProcess, ["user_app:app"], signal.SIGTERM),
        (HypercornProcess, ["-w", "0", "user_app:app"], signal.SIGTERM),
    ],
)
async def test_a_signal_drains_and_exits_despite_a_stalled_client(
    process_class, args, signum, app_directory
):
    with process_class(*args, cwd=app_directory, env={"TRIOFLUX_DRAIN_SECONDS": "0.2"}) as server:
        async with open_http_client(server) as client:
            path, flooded_path = (
                await create_session_path(client),
                await create_session_path(client),
            )
            async with (
                await send_raw_request(
                    server, "POST", f"{flooded_path}/stream", {"content": "flood 200"}
                ),
                open_stream(client, "POST", f"{path}/stream", json={"content": "hang"}) as stream,
            ):
                await stream.read_frame()
                server.process.send_signal(signum)
                assert (
                    get_terminal_reason(await stream.read_remaining_frames()) == "server_shutdown"
                )
                assert await wait_for_exit(server) == 0
        assert "Traceback" not in server.log
    async with (
        open_test_server(echo_agent, store=app_directory / "trioflux.db") as restarted,
        open_http_client(restarted) as client,
    ):
        last_message = (await client.get(f"{path}/messages")).json()["messages"][-1]
    assert (last_message["content"], last_message["reason"]) == ("so far", "server_shutdown")


async def test_a_second_signal_skips_the_drain(app_directory):
    with ServerProcess("user_app:agent", "--drain-seconds", 1000, cwd=app_directory) as server:
        async with open_http_client(server) as client:
            path = await create_session_path(client)
            async with open_stream(
                client, "POST", f"{path}/stream", json={"content": "hang"}
            ) as stream:
                server.process.terminate()
                while (await client.get("/healthz")).status_code == 200:
                    pass
                assert (await client.get(path)).json()["status"] == "running"
                server.process.terminate()
                assert (
                    get_terminal_reason(await stream.read_remaining_frames()) == "server_shutdown"
                )
        assert await wait_for_exit(server) == 0


async def test_repairs_and_access_checks_apply_under_the_hypercorn_command(app_directory):
    with HypercornProcess("--keep-alive", 1, "user_app:app", cwd=app_directory) as server:
        async with await open_socket(server) as stream:
            client = RawHttp2Client(stream)
            early_stream_id = await client.request("POST", "/nowhere", end=False)
            for _ in range(2):
                await client.wait_for(
                    h2.events.StreamEnded, await client.request("GET", "/healthz")
                )
                client.h2.send_data(early_stream_id, b"late")
        origin = "Origin: https://elsewhere.example\r\n"
        async with await send_raw_request(server, "GET", "/sessions", None, origin) as idle_stream:
            assert (await read_to_close(idle_stream)).startswith(b"HTTP/1.1 403")


async def test_tls_and_tokens_from_the_command(tmp_path):
    authority, ssl_context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(ssl_context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := str(tmp_path / "cert.pem")
    )
    env = {"TRIOFLUX_JWT_SECRET": "s" * 32, "TRIOFLUX_CERTFILE": pem}
    token = run_command("token", "ann", "--scope", "metrics", cwd=tmp_path, **env).stdout.strip()
    with ServerProcess(env=env) as server:
        async with open_http_client(server, http2=True, verify=ssl_context) as client:
            assert (await client.get("/sessions")).status_code == 401
            response = await client.get("/metrics", headers={"Authorization": f"Bearer {token}"})
        assert (response.status_code, response.http_version) == (200, "HTTP/2")


def test_the_command_raises_its_open_file_limit():
    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, original_limits[1]))
    try:
        with ServerProcess("--store", "memory") as server:
            assert psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE)[0] > 512
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--port", "TAKEN"], "cannot listen"),
        (["--port", "0", "--store", "user_app.py"], "not a database"),
        (["--port", "0", "--certfile", "user_app.py"], "certificate"),
        (["--stall-seconds", "0"], "stall_seconds"),
        (["--jwt-secret", "short"], "32 bytes"),
    ],
)
def test_a_startup_error_prints_one_line(args, cause, app_directory):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        args = [arg.replace("TAKEN", str(occupied_socket.getsockname()[1])) for arg in args]
        result = run_command("serve", *args, cwd=app_directory)
    assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1


async def test_a_wheel_installed_outside_the_checkout_serves(tmp_path):
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        tmp_path,
        ROOT,
    ]
    await trio.run_process(install, capture_stderr=True)
    assert (tmp_path / "trioflux" / "py.typed").exists()
    (tmp_path / "where.py").write_text(
        "import trioflux\nasync def agent(turn):\n    await turn.emit(trioflux.__file__)"
    )
    with ServerProcess("where:agent", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}) as server:
        async with open_http_client(server) as client:
            reply = await client.post("/chat", json={"message": "?", "stream": False})
            assert reply.json()["content"].startswith(str(tmp_path))
            for path in ("/", "/client.js"):
                assert (await client.get(path)).status_code == 200
