"""MCP's conformance suite. Every server scenario runs, unless docs/mcp.md excludes it.

The suite uses fixed names. So a middleware converts a call of the tool `test_x` to a call of `chat`
with the message `test_x`, and renames the input request `approval` to `user_name`.
"""

import json
import re
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import trio

import trioflux
from support.requirements import ROOT, skip_or_fail
from support.server import serve_app
from trioflux.web import create_app

NODE_MODULES = Path(__file__).parent / "node_modules"
SUITE_COMMAND = [
    NODE_MODULES / ".bin/node",
    NODE_MODULES / "@modelcontextprotocol/conformance/dist/index.js",
]
APPROVAL_COUNTS = {"request_state": 1, "tampered_state": 1, "elicitation": 1, "multi_round": 2}


async def agent(turn):
    scenario = turn.messages[0].content
    for call in turn.open_calls:
        await turn.add_result(call, "ok")
    result_count = sum(message.role == "tool" for message in turn.messages)
    if result_count < APPROVAL_COUNTS.get(
        re.sub("^test_(input_required_result_)?", "", scenario), 0
    ):
        await turn.end_step([trioflux.ToolCall(f"call{result_count}", "refund")])
        await turn.interrupt(turn.open_calls[0])
    if scenario == "test_error_handling":
        raise trioflux.TurnError("it failed, as asked")
    for word in ("one ", "two ", "three"):
        await turn.emit(word)
        if scenario == "test_tool_with_progress":
            await trio.sleep(0.25)


async def call_with_renames(app, scope, receive, send):
    if scope["type"] != "http":
        return await app(scope, receive, send)
    body = b""
    while (message := await receive()).get("more_body"):
        body += message["body"]
    body += message.get("body", b"")
    if b'"tools/call"' in body and b'"name":"test_' in body:
        request = json.loads(body)
        name = request["params"]["name"]
        request["params"] |= {"name": "chat", "arguments": {"message": name}}
        body = json.dumps(request).encode().replace(b'"user_name":', b'"approval":')
        renamed = {(b"mcp-name", name.encode()): (b"mcp-name", b"chat")}
        headers = [
            renamed.get(header, header)
            for header in scope["headers"]
            if header[0] != b"content-length"
        ]
        scope = scope | {"headers": headers}
    pending_messages = [{"type": "http.request", "body": body}]

    async def receive_renamed():
        return pending_messages.pop() if pending_messages else await receive()

    async def send_renamed(message):
        if "headers" in message:
            message["headers"] = [
                header for header in message["headers"] if header[0] != b"content-length"
            ]
        if "body" in message:
            message["body"] = message["body"].replace(b'{"approval":', b'{"user_name":')
        await send(message)

    await app(scope, receive_renamed, send_renamed)


def is_excluded(name):
    """Return whether `name` matches a pattern in the first column of the table in the docs."""
    section = (ROOT / "docs/mcp.md").read_text().partition("## Conformance")[2]
    cells = re.findall(r"^\| (.*?) \|", section, re.M)
    return any(fnmatchcase(name, item) for item in re.findall(r"`(.*?)`", " ".join(cells)))


@pytest.mark.parametrize(
    ("revision", "expected_scenario_count"), [("2026-07-28", 17), ("2025-11-25", 10)]
)
async def test_every_scenario_that_applies_passes(revision, expected_scenario_count, tmp_path):
    if not all(path.exists() for path in SUITE_COMMAND):
        skip_or_fail("needs the conformance suite: npm install in tests/web/protocols/mcp")
    app = create_app(agent, store="memory", drain_seconds=0)

    async def adapted_app(scope, receive, send):
        await call_with_renames(app, scope, receive, send)

    async with serve_app(adapted_app) as server:
        options = ["--url", f"{server.url}/mcp", "--suite", "all", "--spec-version", revision]
        process = await trio.run_process(
            [*SUITE_COMMAND, "server", *options, "--output-dir", tmp_path],
            capture_stdout=True,
            stderr=subprocess.STDOUT,
            check=False,
        )
    reports = {
        re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]: path.read_text()
        for path in tmp_path.glob("*/checks.json")
    }
    checks = [
        (scenario, check)
        for scenario, report in reports.items()
        for check in json.loads(report)
        if not (is_excluded(scenario) or is_excluded(check["id"]))
    ]
    assert not [item for item in checks if item[1]["status"] in ("FAILURE", "WARNING")]
    passed = {scenario for scenario, check in checks if check["status"] == "SUCCESS"}
    assert len(passed) == expected_scenario_count, (sorted(passed), process.stdout.decode()[-2000:])
