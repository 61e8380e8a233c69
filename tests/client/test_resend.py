"""Both clients against two real nodes, of which one is draining."""

import json
from itertools import cycle

import httpx
import pytest
import trio

from support.redis_server import RedisServer
from support.requirements import ROOT, find_executable
from support.server import open_test_server
from trioflux import ToolCall
from trioflux.client import open_client

SDK = ROOT / "src/trioflux/web/static/sdk/client.js"
SCRIPT = """
const [sdk, id, content, ...urls] = process.argv.slice(1);
const { createClient } = await import(sdk);
const statuses = [];
async function fetchRoundRobin(path, init) {
  const response = await fetch(urls[statuses.length % 2] + path, init);
  statuses.push(response.status);
  return response;
}
const { sessions } = createClient({ fetch: fetchRoundRobin });
let last;
for await (last of sessions.stream(id, JSON.parse(content)));
for await (last of sessions.resumeStream(id, last.payload.interrupt_id, "approve"));
console.log(JSON.stringify([statuses, last.type]));
"""


async def run_sdk(session_id, content, servers):
    arguments = [SDK.as_uri(), session_id, json.dumps(content), *(server.url for server in servers)]
    command = [find_executable("node"), "--input-type=module", "-e", SCRIPT, "--", *arguments]
    return json.loads((await trio.run_process(command, capture_stdout=True)).stdout)


async def run_python_client(session_id, content, servers):
    ports, statuses = cycle(server.port for server in servers), []

    async def route_round_robin(request):
        request.url = request.url.copy_with(port=next(ports))

    async def record_status(response):
        statuses.append(response.status_code)

    hooks = {"request": [route_round_robin], "response": [record_status]}
    async with (
        httpx.AsyncClient(event_hooks=hooks) as http,
        open_client(servers[0].url, http_client=http) as client,
    ):
        session = client.session(session_id)
        async with session.stream(content) as frames:
            last_frame = [frame async for frame in frames][-1]
        async with session.resume(last_frame.payload["interrupt_id"], "approve") as frames:
            last_frame = [frame async for frame in frames][-1]
    return [statuses, last_frame.type]


@pytest.fixture(params=[run_python_client, pytest.param(run_sdk, marks=pytest.mark.node)])
def run_client(request):
    return request.param


class ApprovalAgent:
    def __init__(self):
        self.inputs = []

    async def __call__(self, turn):
        if turn.decision:
            self.inputs.append(turn.decision.approved)
            await turn.add_result(turn.decision.call, "paid")
        else:
            self.inputs.append(turn.content)
            await turn.end_step([call := ToolCall("c", "pay", {})])
            await turn.interrupt(call)


async def test_a_send_and_a_decision_are_resent_after_a_draining_nodes_503(run_client):
    agent = ApprovalAgent()
    with RedisServer() as redis:
        async with (
            open_test_server(agent, store=redis.url) as draining,
            open_test_server(agent, store=redis.url) as healthy,
        ):
            session = await healthy.runtime.create_session()
            await draining.runtime.drain(0)
            result = await run_client(session.id, "pay", [draining, healthy])
    assert result == [[503, 200, 503, 200], "done"]
    assert agent.inputs == ["pay", True]


async def test_lone_surrogate_is_sent_as_replacement_character(run_client):
    agent = ApprovalAgent()
    async with open_test_server(agent) as server:
        session = await server.runtime.create_session()
        await run_client(session.id, "\ude42 🙂 \\ud83d \\\ud83d", [server, server])
    assert agent.inputs == ["\ufffd 🙂 \\ud83d \\\ufffd", True]
