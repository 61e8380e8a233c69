"""MCP servers whose names, pages, results and errors differ from the Python SDK's."""

import json
from contextlib import asynccontextmanager

import pytest

from support.mcp_client import ignore_sdk_generator_warnings
from support.server import serve_app
from support.turns import send_message
from trioflux import McpServer, ModelAgent, open_runtime
from trioflux.agents.mcp.address import parse_address
from trioflux.agents.mcp.tool_source import McpServers
from trioflux.testing import Call, ScriptedModel

pytestmark = ignore_sdk_generator_warnings


class ScriptedMcpServer:
    """A server of revision 2025-06-18. `pages` maps a cursor to tool names and the next cursor."""

    def __init__(self, pages, result=None):
        self.pages, self.result = pages, result
        self.session_id = b"first"
        self.session_error = b"Bad Request"
        self.called_names = []

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
            return
        body, has_more = b"", True
        while has_more:
            event = await receive()
            body, has_more = body + event.get("body", b""), event.get("more_body")
        session_id = dict(scope["headers"]).get(b"mcp-session-id")
        status, body = self.respond(json.loads(body), session_id) if body else (405, b"")
        headers = [(b"content-type", b"application/json"), (b"mcp-session-id", self.session_id)]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def respond(self, request, session_id):
        parameters = request.get("params") or {}
        if request["method"] == "initialize":
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            result["serverInfo"] = {"name": "scripted", "version": "1"}
        elif session_id != self.session_id:
            return 400, self.session_error
        elif "id" not in request:
            return 202, b""
        elif request["method"] == "tools/list":
            names, cursor = self.pages[parameters.get("cursor")]
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
            result = {"tools": tools, "nextCursor": cursor}
        else:
            self.called_names.append(parameters["name"])
            result = self.result or {"content": [{"type": "text", "text": parameters["name"]}]}
        return 200, json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode()


def call_named_tool(prompt):
    last_message = prompt.messages[-1]
    return "ok" if last_message.role == "tool" else Call(last_message.content)


@asynccontextmanager
async def open_tool_session(remote, create_source=McpServer):
    model = ScriptedModel(call_named_tool)
    async with (
        serve_app(remote) as server,
        open_runtime(ModelAgent(model, tools=[create_source(f"{server.url}/mcp")])) as runtime,
    ):
        yield await runtime.create_session(), model


async def get_result(session, name):
    return (await send_message(session, name)).payloads("turn.tool_result")[0]["result"]


@pytest.mark.parametrize(
    "session_error",
    [
        b"Bad Request",
        b'{"jsonrpc":"2.0","id":null,"error":{"code":-32000,"message":"No valid session ID"}}',
    ],
)
async def test_a_server_that_answers_400_after_a_restart_is_reconnected(session_error):
    remote = ScriptedMcpServer({None: (["a"], None)})
    async with open_tool_session(remote) as (session, _):
        remote.session_id, remote.session_error = b"second", session_error
        assert (await get_result(session, "a"), remote.called_names) == ("a", ["a"])


@pytest.mark.parametrize(
    "pages",
    [
        {None: (["a"], ""), "": (["b"], "next"), "next": (["c"], None)},
        {None: (["a", "b", "c"], ""), "": (["a", "b", "c"], "")},
    ],
)
async def test_an_empty_cursor_is_followed_but_not_forever(pages):
    async with open_tool_session(ScriptedMcpServer(pages)) as (session, model):
        await send_message(session, "a")
    assert [tool.name for tool in model.prompts[0].tools] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Found one.", 'Found one.\n{"id":7}'), ('{"id": 7}', '{"id": 7}'), ("", {"id": 7})],
)
async def test_structured_content_is_included_once(text, expected):
    result = {"content": [{"type": "text", "text": text}], "structuredContent": {"id": 7}}
    async with open_tool_session(ScriptedMcpServer({None: (["a"], None)}, result)) as (session, _):
        assert await get_result(session, "a") == expected


async def test_colliding_names_get_a_suffix():
    names = ["a.b", "a_b", "a_b_2", "x" * 64 + "1", "x" * 64 + "2"]
    async with open_tool_session(ScriptedMcpServer({None: (names, None)})) as (session, model):
        expected_names = ["a_b_3", "a_b", "a_b_2", "x" * 64, "x" * 62 + "_2"]
        assert [await get_result(session, name) for name in expected_names] == names
    assert [tool.name for tool in model.prompts[0].tools] == expected_names


async def test_a_tool_renamed_across_servers_still_needs_approval():
    def create_source(url):
        return McpServers([url, url, McpServer(url, prefix="web_")], ["search"])

    remote = ScriptedMcpServer({None: (["search"], None)})
    async with open_tool_session(remote, create_source) as (session, model):
        assert (await send_message(session, "search_2")).reason == "interrupt"
    tools = {tool.name: tool.needs_approval for tool in model.prompts[0].tools}
    assert tools == {"search": True, "search_2": True, "web_search": True}


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        (r"C:\tools\server.exe --root D:\ -v", [r"C:\tools\server.exe", "--root", "D:\\", "-v"]),
        (r'node "C:\Program Files\a.js"', ["node", r"C:\Program Files\a.js"]),
        (r"node \\host\share\a.js", ["node", r"\\host\share\a.js"]),
        (r"python .\server.py", ["python", r".\server.py"]),
        (r"server my\ notes #1", ["server", "my notes", "#1"]),
    ],
)
def test_windows_paths_keep_their_backslashes(address, expected):
    assert parse_address(address, {}, {}).command == expected
