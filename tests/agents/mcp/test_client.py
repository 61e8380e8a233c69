"""`McpServer` and `--mcp`: another server's tools for the built-in agent."""

import json
import shlex
import signal
import sys
from contextlib import asynccontextmanager, suppress

import psutil
import pytest
import trio

import trioflux
from support import mcp_tools
from support.http_client import create_session_path, open_http_client, parse_frames
from support.mcp_client import ignore_sdk_generator_warnings
from support.observation import collect_frames, get_payloads, get_terminal_reason, wait_until
from support.server import ServerProcess, serve_app
from support.turns import send_message
from support.upstream import Call, open_model_server, open_threaded_model_server, reserve_closed_url
from trioflux import ConfigError, InvalidRequest, McpServer
from trioflux.cli.agent_options import build_agent

pytestmark = ignore_sdk_generator_warnings


def build_command(output_directory):
    return shlex.join([sys.executable, "-I", mcp_tools.__file__, str(output_directory)])


def build_model_reply(request):
    """The message `TOOL {arguments}` makes the model call that tool."""
    last = request.json["messages"][-1]
    if last["role"] == "tool":
        return "Done."
    name, _, arguments = last["content"].partition(" ")
    return Call(name, arguments or {})


@asynccontextmanager
async def open_mcp_session(*servers):
    async with open_model_server(build_model_reply) as upstream:
        agent = trioflux.ModelAgent(trioflux.OpenAIModel("m", base_url=upstream.url), tools=servers)
        async with trioflux.open_runtime(agent) as runtime:
            session = await runtime.create_session()
            session.upstream = upstream
            yield session


async def call_tool(session, name, **arguments):
    turn = await send_message(session, f"{name} {json.dumps(arguments)}")
    assert turn.reason == "complete"
    [result] = turn.payloads("turn.tool_result")
    return result["result"], result["status"]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class HttpMcpServer:
    """The test server over HTTP. It records tokens, and can simulate a legacy server."""

    def __init__(self, output_directory, is_legacy):
        self.server, self.is_legacy, self.tokens = (
            mcp_tools.create_server(output_directory),
            is_legacy,
            set(),
        )
        self.app = self.server.streamable_http_app()

    async def __call__(self, scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http":
            self.tokens.add(headers.get(b"authorization"))
        if self.is_legacy and headers.get(b"mcp-protocol-version") == b"2026-07-28":
            await send({"type": "http.response.start", "status": 400, "headers": []})
            return await send({"type": "http.response.body"})
        await self.app(scope, receive, send)

    def expire_session(self):
        assert self.server.session_manager._server_instances.popitem()


@asynccontextmanager
async def open_server_address(kind, output_directory):
    if kind == "command":
        yield build_command(output_directory)
    else:
        async with serve_app(HttpMcpServer(output_directory, kind == "legacy url")) as server:
            yield f"{server.url}/mcp"


@pytest.mark.parametrize("kind", ["command", "url", "legacy url"])
async def test_tool_calls_over_each_transport(kind, tmp_path):
    # The checks share one server, because starting it takes longer than all of them.
    async with (
        open_server_address(kind, tmp_path) as address,
        open_mcp_session(McpServer(address, needs_approval=["write_*"])) as session,
    ):
        await check_schema_and_results(session)
        await check_failure_statuses(session)
        await check_approval(session, tmp_path)
        await check_stop(session, tmp_path)
        await check_changed_tools(session)


async def check_schema_and_results(session):
    assert await call_tool(session, "math_add", a=2, b=3) == ("5", "ok")
    spec = session.upstream.requests[0].json["tools"][0]["function"]
    assert spec["description"] == "Add two numbers."
    assert spec["parameters"]["required"] == ["a", "b"]
    assert (await call_tool(session, "get_picture"))[0].startswith("A dot:\n(image content")


async def check_failure_statuses(session):
    text, status = await call_tool(session, "refuse")
    assert status == "error" and "out of stock" in text
    for code, expected in [(-32602, ("not_run", True)), (-32603, ("error", False))]:
        text, status = await call_tool(session, "raise_protocol_error", code=code)
        assert (status, "the server's text" in text) == expected
    text, status = await call_tool(session, "math_add", a="two", b=3)
    assert status == "not_run" and "$.a" in text


async def check_approval(session, output_directory):
    interrupted = await send_message(session, 'write_note {"text": "a"}')
    interrupt_id = interrupted.ending.payload["interrupt_id"]
    with pytest.raises(InvalidRequest, match="text"):
        await collect_frames(session.resume(interrupt_id, "approve", {"text": 1}))
    assert not (output_directory / "notes").exists()
    await collect_frames(session.resume(interrupt_id, "approve", {"text": "b"}))
    assert (output_directory / "notes").read_text() == "b"


async def check_stop(session, output_directory):
    async with session.stream("hang"):
        await wait_until((output_directory / "started").exists)
        await session.stop()
    await wait_until((output_directory / "cancelled").exists, 10)
    assert await call_tool(session, "math_add", a=1, b=1) == ("2", "ok")


async def check_changed_tools(session):
    assert (await call_tool(session, "installed"))[1] == "not_run"
    await call_tool(session, "install_tool")
    with trio.fail_after(5):  # over HTTP, the notification arrives on another connection
        while await call_tool(session, "installed") != ("new", "ok"):
            await trio.sleep(0.01)


async def test_command_inherits_no_secrets_and_restarts_after_exit(tmp_path, monkeypatch):
    for name in ("TRIOFLUX_JWT_SECRET", "OPENAI_API_KEY", "DATABASE_URL"):
        monkeypatch.setenv(name, "s3cret")
    server = McpServer(f"ONE='a b' {build_command(tmp_path)}", env={"TWO": "2"}, prefix="my_")
    async with open_mcp_session(server) as session:
        variables, _ = await call_tool(session, "my_get_environment")
        assert "s3cret" not in variables and "ONE=a b" in variables and "TWO=2" in variables
        _, status = await call_tool(session, "my_crash")
        assert status == "unknown"

        second = psutil.Process(int((await call_tool(session, "my_get_pid"))[0]))
        supervisor = second.parent()
        second.kill()
        await wait_until(lambda: not is_alive(supervisor))
        third = psutil.Process(int((await call_tool(session, "my_get_pid"))[0]))
        assert third != second
    assert not is_alive(third)


async def test_url_receives_headers_and_an_expired_session_is_reopened(tmp_path):
    async with serve_app(remote := HttpMcpServer(tmp_path, is_legacy=True)) as server:
        address = f"{server.url}/mcp 'Authorization: Bearer abc'"
        async with open_mcp_session(McpServer(address)) as session:
            remote.expire_session()
            assert await call_tool(session, "write_note", text="a") == ("written", "ok")
    assert (tmp_path / "notes").read_text() == "a"
    assert remote.tokens == {b"Bearer abc"}


async def test_server_outage_fails_only_calls_made_during_it(tmp_path, nursery):
    async def serve(bind, task_status):
        async with serve_app(HttpMcpServer(tmp_path, is_legacy=False), bind=bind) as server:
            task_status.started((server, stopped := trio.Event()))
            await server.shutdown.wait()
        stopped.set()

    server, stopped = await nursery.start(serve, "127.0.0.1:0")
    async with open_mcp_session(McpServer(f"{server.url}/mcp")) as session:
        server.shutdown.set()
        await stopped.wait()
        text, status = await call_tool(session, "math_add", a=1, b=1)
        assert status == "unknown" and "127.0.0.1" not in text
        server, stopped = await nursery.start(serve, f"127.0.0.1:{server.port}")
        assert await call_tool(session, "math_add", a=1, b=1) == ("2", "ok")
    server.shutdown.set()
    await stopped.wait()


@pytest.mark.parametrize(
    ("exit_signal", "ignore_mode"),
    [(signal.SIGTERM, "both"), (signal.SIGKILL, "both"), (signal.SIGTERM, "child")],
)
async def test_mcp_options_work_and_no_child_process_outlives_the_command(
    exit_signal, ignore_mode, tmp_path
):
    with open_threaded_model_server(build_model_reply) as upstream:
        options = ["--model", "m", "--base-url", upstream.url, "--mcp-needs-approval", "write_note"]
        options += ["--store", "memory"]
        with ServerProcess(
            *options, "--mcp", f"IGNORE_SHUTDOWN={ignore_mode} {build_command(tmp_path)}"
        ) as server:
            descendants = psutil.Process(server.process.pid).children(recursive=True)
            assert len(descendants) == 3
            async with open_http_client(server) as client:

                async def post_message(content):
                    path = f"{await create_session_path(client)}/stream"
                    return parse_frames(
                        (await client.post(path, json={"content": content})).content
                    )

                added = await post_message('math_add {"a": 1, "b": 2}')
                assert get_payloads(added, "turn.tool_result")[0]["result"] == "3"
                assert (
                    get_terminal_reason(await post_message('write_note {"text": "a"}'))
                    == "interrupt"
                )
            server.process.send_signal(exit_signal)
            await wait_until(lambda: server.process.poll() is not None)
            await wait_until(
                lambda: not any(map(is_alive, descendants)),
                5 if exit_signal == signal.SIGKILL else 0.5,
            )


async def test_start_error_names_the_server_without_secrets(tmp_path):
    python = shlex.quote(sys.executable)
    with reserve_closed_url() as url:
        for server, cause in [
            (McpServer("KEY=s3cret no-such-program"), "'no-such-program'.*no such program"),
            (McpServer(f"{python} -c pass s3cret"), "failed"),
            (
                McpServer(f"{python} -c 'import sys; sys.stdin.read()'", start_seconds=0.2),
                "0.2 sec",
            ),
            (McpServer(f"{url}?key=s3cret"), r"127\.0\.0\.1"),
            (
                McpServer(build_command(tmp_path), needs_approval="wirte_note"),
                "wirte_note.*write_note",
            ),
        ]:
            with pytest.raises(ConfigError, match=cause) as raised:
                async with open_mcp_session(server):
                    pass
            assert "s3cret" not in f"{raised.value} {server}"


@pytest.mark.parametrize(
    ("address", "options", "cause"),
    [
        (" ", {}, "empty"),
        ("server 'open", {}, "quotation"),
        ("https://tools.example/mcp token", {}, "header"),
        ("https://tools.example/mcp", {"headers": {"A": "b\r\nC: d"}}, "one line"),
        ("https://tools.example/mcp", {"env": {"A": "b"}}, "env is for a command"),
        ("server", {"headers": {"A": "b"}}, "headers are for a URL"),
    ],
)
def test_invalid_address_is_refused(address, options, cause):
    with pytest.raises(ConfigError, match=cause):
        McpServer(address, **options)


def test_mcp_options_require_their_dependencies():
    with pytest.raises(ConfigError, match="--model"):
        build_agent(mcp=["server"])
    with pytest.raises(ConfigError, match="--mcp is needed"):
        build_agent(model="m", base_url="http://localhost/v1", mcp_needs_approval=["x"])
