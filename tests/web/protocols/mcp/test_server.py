"""`/mcp`, with raw requests and with the official client in its current and legacy modes."""

import itertools
import json
import logging
import sys
from contextlib import AsyncExitStack

import httpx2
import mcp
import pytest
import trio
import trio.testing
from mcp.types import ElicitResult
from quart_trio import QuartTrio

import trioflux
from support import agents
from support.http_client import (
    open_http_client,
    open_stream,
    parse_error,
    read_to_close,
    send_raw_request,
)
from support.mcp_client import (
    build_tool_call_request,
    ignore_sdk_generator_warnings,
    open_mcp_client,
    parametrize_protocol_eras,
    parse_messages,
)
from support.observation import get_all_tasks, wait_until, wait_until_stable
from support.redis_server import RedisServer
from support.server import HypercornProcess, open_test_server, serve_app
from support.upstream import Call, ThreadSafeEvent, open_model_server
from trioflux import testing
from trioflux.stores import MemoryStore
from trioflux.web import create_blueprint
from trioflux.web.auth import mint_token
from trioflux.web.settings import Settings

pytestmark = ignore_sdk_generator_warnings
SECRET = "s" * 32
APPROVING_RESPONSES = {
    "approval": {"action": "accept", "content": {"approve": True}},
    "x": {"action": "decline"},
}


def build_auth_headers(user):
    return {"Authorization": f"Bearer {mint_token(Settings(jwt_secret=SECRET), user, 600)}"}


async def get_idle_tasks():
    await trio.testing.wait_all_tasks_blocked()
    return get_all_tasks()


class ProgressRecorder(list):
    async def __call__(self, progress, total, message):
        self.append((progress, message))

    @property
    def text(self):
        return "".join(message for _, message in self)


class FormResponder(list):
    """Gives every form the same response, and records the forms' messages."""

    def __init__(self, action="accept", content=None):
        self.result = ElicitResult(action=action, content=content)

    def __bool__(self):
        return True

    async def __call__(self, context, params):
        self.append(params.message)
        return self.result


class RefundAgent(trioflux.ModelAgent):
    """Makes two consecutive refund calls, each of which needs approval."""

    def __init__(self):
        self.refunds = []

        @trioflux.tool(needs_approval=True)
        async def refund(amount: int) -> str:
            self.refunds.append(amount)
            return "ok"

        def script(prompt):
            result_count = sum(message.role == "tool" for message in prompt.messages)
            return (
                [f"Step {result_count}. ", testing.Call("refund", {"amount": result_count + 1})]
                if result_count < 2
                else ["End."]
            )

        super().__init__(testing.ScriptedModel(script), tools=[refund])


async def post_tool_call(client, *args, user=None, **options):
    request = build_tool_call_request(*args, **options)
    request["headers"] |= build_auth_headers(user) if user else {}
    return parse_messages(await client.post("/mcp", **request))[-1]


@parametrize_protocol_eras
async def test_chat_answers_and_continues_a_session(era):
    async def agent(turn):
        await turn.emit_reasoning("not for the caller")
        await turn.emit("+".join(m.content for m in turn.messages if m.role == "user"))

    async with open_test_server(agent) as server, open_mcp_client(server.url, era) as client:
        assert client.protocol_version == ("2025-11-25" if era == "legacy" else "2026-07-28")
        [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.input_schema["required"]) == ("chat", ["message"])
        first = await client.call_tool("chat", {"message": "一\u2028"})
        session_id = first.structured_content["session"]
        second = await client.call_tool("chat", {"message": "b", "session": session_id})
        new_conversation = await client.call_tool("chat", {"message": "c", "session": ""})
        listed = (await server.runtime.list_sessions()).sessions
    texts = [result.content[0].text for result in (first, second, new_conversation)]
    assert texts == ["一\u2028", "一\u2028+b", "c"]
    assert not second.is_error and session_id in second.content[1].text
    assert len(listed) == 2


@parametrize_protocol_eras
async def test_progress_is_rate_limited_and_loses_no_text(era):
    async with (
        open_test_server(agents.counting_agent) as server,
        open_mcp_client(server.url, era) as client,
    ):
        start_time = trio.current_time()
        result = await client.call_tool(
            "chat",
            {"message": "200 0.002"},
            progress_callback=(slow_progress := ProgressRecorder()),
        )
        seconds = trio.current_time() - start_time
        burst = await client.call_tool(
            "chat", {"message": "30000"}, progress_callback=(burst_progress := ProgressRecorder())
        )
        await wait_until(lambda: slow_progress.text == result.content[0].text)
        await wait_until(lambda: burst_progress.text == burst.content[0].text)
    assert slow_progress.text == "".join(map(str, range(1, 201)))
    assert 3 <= len(slow_progress) <= seconds * 10 + 2
    for progress in (slow_progress, burst_progress):
        lengths = list(itertools.accumulate(len(text) for _, text in progress))
        assert [value for value, _ in progress] == lengths


@parametrize_protocol_eras
async def test_buffered_text_is_reported_while_the_agent_is_idle(era):
    progress = ProgressRecorder()

    async def agent(turn):
        for text in "ab":
            await turn.emit(text)
            await trio.sleep(0.01)
        await wait_until(lambda: progress.text == "ab")

    async with open_test_server(agent) as server, open_mcp_client(server.url, era) as client:
        result = await client.call_tool("chat", {"message": "hi"}, progress_callback=progress)
    assert not result.is_error


async def test_a_simple_call_is_json_and_one_with_progress_is_a_stream():
    async with open_test_server(agents.echo_agent) as server, open_http_client(server) as client:
        plain = await client.post("/mcp/", **build_tool_call_request("auto", {"message": "a"}))
        stream = await client.post(
            "/mcp", **build_tool_call_request("auto", {"message": "a"}, progress=True)
        )
    assert plain.headers["Content-Type"] == "application/json"
    assert plain.json()["result"]["resultType"] == "complete"
    assert "Mcp-Session-Id" not in plain.headers
    assert stream.headers["Content-Type"].startswith("text/event-stream")
    assert stream.headers["X-Accel-Buffering"] == "no"
    assert parse_messages(stream)[0]["params"]["message"] == "a"


async def test_get_and_delete_give_405():
    async with open_test_server(agents.echo_agent) as server, open_http_client(server) as client:
        for method in ("GET", "DELETE"):
            assert (await client.request(method, "/mcp")).status_code == 405


@parametrize_protocol_eras
@pytest.mark.parametrize("is_reasoning", [False, True])
async def test_a_call_without_progress_gets_heartbeats_and_then_its_result(era, is_reasoning):
    release = trio.Event()

    async def agent(turn):
        while not release.is_set():
            await trio.sleep(0.005)
            if is_reasoning:
                await turn.emit_reasoning("hm")
        await turn.emit("late")

    async with (
        open_test_server(agent, heartbeat_seconds=0.05) as server,
        open_http_client(server) as client,
    ):
        with trio.fail_after(10):  # the SDK's own first ping is at 15 s
            async with open_stream(
                client, "POST", "/mcp", **build_tool_call_request(era, {"message": "a"})
            ) as response_stream:
                await response_stream.read_until(b": heartbeat\n\n" * 2)
                release.set()
                await response_stream.read_until(b'"answer":"late"')


async def test_a_slow_call_gets_its_first_byte_before_the_first_heartbeat_is_due():
    async with (
        open_test_server(agents.ControllableAgent()) as server,
        open_http_client(server) as client,
    ):
        with trio.fail_after(10):
            async with open_stream(
                client, "POST", "/mcp", **build_tool_call_request("auto", {"message": "hang"})
            ) as response_stream:
                await response_stream.read_until(b"\n\n")
        assert response_stream.response.headers["Content-Type"] == "text/event-stream"


@parametrize_protocol_eras
async def test_idle_stream_has_heartbeats(era):
    async with (
        open_test_server(agents.ControllableAgent(), heartbeat_seconds=0.05) as server,
        open_http_client(server) as client,
    ):
        request = build_tool_call_request(era, {"message": "hang"}, progress=True)
        async with open_stream(client, "POST", "/mcp", **request) as response_stream:
            with trio.fail_after(10):
                await response_stream.read_until(b": heartbeat\n\n")


@parametrize_protocol_eras
async def test_failures_are_error_results_that_name_the_cause(era):
    async def agent(turn):
        await turn.emit("so far")
        raise KeyError("secret")

    async with open_test_server(agent) as server, open_mcp_client(server.url, era) as client:
        failed = await client.call_tool("chat", {"message": "hi"})
        assert failed.is_error and "secret" not in failed.model_dump_json()
        assert failed.structured_content["error"]["code"] == "agent_error"
        assert failed.structured_content["answer"] == "so far"
        for arguments, cause in [
            ({}, "`message`"),
            ({"message": ""}, "message is empty"),
            ({"message": 1}, "Expected `str`"),
            ({"message": "hi", "session_id": "x"}, "unknown field `session_id`"),
            ({"message": "hi", "session": "nobody"}, "not_found"),
            ({"message": "hi", "session": "\0"}, "printable"),
        ]:
            result = await client.call_tool("chat", arguments)
            assert result.is_error and cause in result.content[0].text
        with pytest.raises(mcp.MCPError, match="unknown tool") as raised:
            await client.call_tool("other", {})
        assert raised.value.code == -32602


@parametrize_protocol_eras
async def test_the_agents_tools_run_and_a_cancelled_call_closes_the_models_socket(era):
    @trioflux.tool
    async def clock() -> str:
        return "noon"

    async with open_model_server(
        Call("clock"), "It is noon.", ["Well", ThreadSafeEvent()]
    ) as upstream:
        model = trioflux.OpenAIModel("m", base_url=upstream.url)
        async with (
            open_test_server(trioflux.ModelAgent(model, tools=[clock])) as server,
            open_mcp_client(server.url, era) as client,
        ):
            result = await client.call_tool("chat", {"message": "time?"})
            assert result.content[0].text == "It is noon."
            session_id = result.structured_content["session"]
            async with trio.open_nursery() as nursery:
                nursery.start_soon(
                    client.call_tool, "chat", {"message": "so?", "session": session_id}
                )
                request = await upstream.wait_for_request(2)
                nursery.cancel_scope.cancel()
            with trio.fail_after(10):
                await request.closed.wait()
            await wait_until(lambda: not server.runtime.statistics().live_turns)
            info = await server.runtime.session(session_id).info()
            assert info.ending.payload["reason"] == "stopped"


@parametrize_protocol_eras
@pytest.mark.parametrize("progress", [True, False])
async def test_closing_the_request_stops_the_turn_and_leaves_no_task(era, progress):
    controllable_agent = agents.ControllableAgent()
    async with open_test_server(controllable_agent) as server:
        idle_tasks = await get_idle_tasks()
        stream = await send_raw_call(
            server, build_tool_call_request(era, {"message": "hang"}, progress=progress)
        )
        await wait_until(lambda: controllable_agent.running)
        await stream.aclose()
        await wait_until(
            lambda: not controllable_agent.running and get_all_tasks() <= idle_tasks, 10
        )
        [info] = (await server.runtime.list_sessions()).sessions
    assert info.ending.payload["reason"] == "stopped"


async def send_raw_call(server, request):
    headers = "".join(f"{name}: {value}\r\n" for name, value in request["headers"].items())
    return await send_raw_request(server, "POST", "/mcp", request["json"], headers)


@parametrize_protocol_eras
async def test_stalled_client_blocks_the_agent_and_is_disconnected(era):
    controllable_agent = agents.ControllableAgent()
    async with open_test_server(controllable_agent, stall_seconds=1) as server:
        idle_tasks = await get_idle_tasks()
        async with await send_raw_call(
            server, build_tool_call_request(era, {"message": "flood 1000"}, progress=True)
        ) as stream:
            assert await wait_until_stable(lambda: controllable_agent.emitted) < 10_000
            assert controllable_agent.running
            await wait_until(
                lambda: not controllable_agent.running and get_all_tasks() <= idle_tasks, 10
            )
            assert b'"result"' not in await read_to_close(stream)


@parametrize_protocol_eras
async def test_client_that_stalls_on_the_result_is_disconnected(era):
    async def agent(turn):
        await turn.emit("x" * 4_000_000)
        answered.set()

    answered = trio.Event()
    async with open_test_server(agent, stall_seconds=0.2) as server:
        idle_tasks = await get_idle_tasks()
        async with await send_raw_call(
            server, build_tool_call_request(era, {"message": "hi"})
        ) as stream:
            await answered.wait()
            await wait_until(lambda: get_all_tasks() <= idle_tasks, 10)
            assert len(await read_to_close(stream)) < 8_000_000


@parametrize_protocol_eras
@pytest.mark.parametrize(
    ("action", "content", "refunds"),
    [
        ("accept", {"approve": True}, [1, 2]),
        ("accept", {}, [1, 2]),
        ("accept", {"approve": False}, []),
        ("decline", None, []),
        ("cancel", None, []),
    ],
)
async def test_an_approval_is_a_form(era, action, content, refunds):
    refund_agent, responder, progress = (
        RefundAgent(),
        FormResponder(action, content),
        ProgressRecorder(),
    )
    async with (
        open_test_server(refund_agent) as server,
        open_mcp_client(server.url, era, elicitation_callback=responder) as client,
    ):
        result = await client.call_tool("chat", {"message": "hi"}, progress_callback=progress)
        await wait_until(lambda: progress.text == result.content[0].text)
    assert result.content[0].text == "Step 0. Step 1. End."
    assert responder == [f'The agent wants to run refund with {{"amount":{n}}}' for n in (1, 2)]
    assert refund_agent.refunds == refunds


async def test_request_state_is_for_its_owner_and_approves_once():
    refund_agent, arguments = RefundAgent(), {"message": "hi"}
    async with (
        open_test_server(refund_agent, jwt_secret=SECRET) as server,
        open_http_client(server) as client,
    ):
        input_required = (await post_tool_call(client, "auto", arguments, user="ann"))["result"]
        assert input_required["resultType"] == "input_required"
        state = input_required["requestState"]

        async def retry(user="ann", state=state, answers=APPROVING_RESPONSES):
            return await post_tool_call(
                client, "auto", arguments, user=user, requestState=state, inputResponses=answers
            )

        for refused in [await retry("bob"), await retry(state=state + "0"), await retry(state="")]:
            assert refused["error"]["code"] == -32602
        assert (await retry(answers={}))["result"] == input_required
        assert refund_agent.refunds == []
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(retry)
        assert (await retry())["result"]["requestState"] != state
        assert "error" in await retry(answers={"approval": {"action": "decline"}})
    assert refund_agent.refunds == [1]


@parametrize_protocol_eras
async def test_session_is_only_found_by_its_owner(era):
    async def agent(turn):
        await turn.emit(turn.user)

    async with open_test_server(agent, jwt_secret=SECRET) as server:
        async with open_mcp_client(server.url, era, build_auth_headers("ann")) as client:
            result = await client.call_tool("chat", {"message": "hi"})
        assert result.content[0].text == "ann"
        arguments = {"message": "hi", "session": result.structured_content["session"]}
        async with open_mcp_client(server.url, era, build_auth_headers("bob")) as client:
            result = await client.call_tool("chat", arguments)
        assert result.structured_content["error"]["code"] == "not_found"


async def test_legacy_cancellation_and_form_response_require_the_owner():
    refund_agent = RefundAgent()
    async with (
        open_test_server(refund_agent, jwt_secret=SECRET) as server,
        open_http_client(server) as client,
    ):
        request = build_tool_call_request("legacy", {"message": "hi"})
        headers = request["headers"] | {"Mcp-Session-Id": "one-form"}
        request["headers"] = headers | build_auth_headers("ann")
        cancel = {"method": "notifications/cancelled", "params": {"requestId": 1}}

        async def send(message, user, **extra_headers):
            body = {"jsonrpc": "2.0", **message}
            response = await client.post(
                "/mcp", json=body, headers=headers | build_auth_headers(user) | extra_headers
            )
            assert response.status_code == 202

        async with open_stream(client, "POST", "/mcp", **request) as response_stream:
            await response_stream.read_until(b"requestedSchema")
            form = json.loads(response_stream.data.partition(b"data: ")[2])
            await send({"id": form["id"], "result": {"action": "accept"}}, "bob")
            await send(cancel, "bob")
            await send(cancel, "ann", **{"Mcp-Session-Id": "another"})
            [info] = (await server.runtime.list_sessions(user="ann")).sessions
            assert info.status == "interrupted"
            await send(cancel, "ann")
            await response_stream.read_until(b'"code":"stopped"')
    assert refund_agent.refunds == []


@parametrize_protocol_eras
async def test_client_without_forms_gets_an_error_that_names_the_session(era):
    refund_agent = RefundAgent()
    async with open_test_server(refund_agent) as server, open_http_client(server) as client:
        reply = await post_tool_call(client, era, {"message": "hi"}, supports_forms=False)
        [info] = (await server.runtime.list_sessions()).sessions
    assert (info.status, refund_agent.refunds) == ("interrupted", [])
    if era == "legacy":
        error = reply["result"]["structuredContent"]["error"]
    else:
        error = reply["error"]
        assert "elicitation" in error["data"]["requiredCapabilities"]
    assert error["code"] == ("approval_required" if era == "legacy" else -32021)
    assert info.id in error["message"]


class AlternatingTransport(httpx2.AsyncHTTPTransport):
    """Alternates tool calls between two nodes, and sends other requests to the other node."""

    def __init__(self, *servers):
        super().__init__()
        self.ports = [server.port for server in servers]

    async def handle_async_request(self, request):
        if is_call := b"tools/call" in request.content:
            self.ports.reverse()
        request.url = request.url.copy_with(port=self.ports[is_call])
        return await super().handle_async_request(request)


@parametrize_protocol_eras
async def test_any_node_serves_any_request(era):
    refund_agent, controllable_agent = RefundAgent(), agents.ControllableAgent()

    async def agent(turn):
        await (controllable_agent if turn.content == "hang" else refund_agent)(turn)

    with RedisServer() as redis:
        async with (
            open_test_server(agent, store=redis.url) as first_node,
            open_test_server(agent, store=redis.url) as second_node,
            open_mcp_client(
                first_node.url,
                era,
                transport=AlternatingTransport(first_node, second_node),
                elicitation_callback=FormResponder(),
            ) as client,
        ):
            result = await client.call_tool("chat", {"message": "hi"})
            assert (result.content[0].text, refund_agent.refunds) == (
                "Step 0. Step 1. End.",
                [1, 2],
            )
            hang = {"message": "hang", "session": result.structured_content["session"]}
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.call_tool, "chat", hang)
                await wait_until(lambda: controllable_agent.running)
                nursery.cancel_scope.cancel()
            await wait_until(lambda: not controllable_agent.running, 10)


@pytest.mark.parametrize("node_count", [1, 2])
@pytest.mark.parametrize("phase", ["first turn", "form", "decision turn"])
async def test_legacy_cancellation_stops_only_its_call_in_an_existing_session(node_count, phase):
    async def agent(turn):
        if turn.decision is None and phase != "first turn":
            await agents.approval_agent(turn)
        await turn.emit("blocked")
        await trio.sleep_forever()

    async with AsyncExitStack() as stack:
        store = stack.enter_context(RedisServer()).url if node_count > 1 else "memory"
        servers = [
            await stack.enter_async_context(open_test_server(agent, store=store))
            for _ in range(node_count)
        ]
        clients = [await stack.enter_async_context(open_http_client(node)) for node in servers]
        runtime = servers[0].runtime
        session = await runtime.create_session()
        arguments = {"message": "hi", "session": session.id}
        request = build_tool_call_request("legacy", arguments, progress=True)
        request["headers"]["Mcp-Session-Id"] = "client-form"

        async def send_message(message, client_id="client-form"):
            headers = request["headers"] | {"Mcp-Session-Id": client_id}
            body = {"jsonrpc": "2.0", **message}
            assert (await clients[-1].post("/mcp", json=body, headers=headers)).status_code == 202

        def build_cancellation(request_id):
            return {"method": "notifications/cancelled", "params": {"requestId": request_id}}

        response_stream = await stack.enter_async_context(
            open_stream(clients[0], "POST", "/mcp", **request)
        )
        with trio.fail_after(20):
            if phase != "first turn":
                await response_stream.read_until(b"requestedSchema")
            if phase == "decision turn":
                form = json.loads(response_stream.data.rpartition(b"data: ")[2])
                await send_message({"id": form["id"], "result": {"action": "accept"}})
            if phase != "form":
                await response_stream.read_until(b"blocked")
            await send_message(build_cancellation(2))
            await send_message(build_cancellation(1), "other-form")
            expected_status = "interrupted" if phase == "form" else "running"
            assert (await session.info()).status == expected_status
            await send_message(build_cancellation(1))
            await response_stream.read_until(b'"code":"stopped"')


async def test_legacy_call_writes_only_its_own_session():
    written_ids = set()

    class RecordingStore(MemoryStore):
        async def write(self, change):
            written_ids.add(change.session.id)
            return await super().write(change)

    async with (
        open_test_server(agents.echo_agent, store=RecordingStore()) as server,
        open_mcp_client(server.url, "legacy") as client,
    ):
        result = await client.call_tool("chat", {"message": "hi"})
    assert written_ids == {result.structured_content["session"]}


async def test_legacy_client_may_reuse_a_request_id():
    async with open_test_server(agents.echo_agent) as server, open_http_client(server) as client:
        session = await server.runtime.create_session()
        for text in ("a", "b"):
            request = build_tool_call_request("legacy", {"message": text, "session": session.id})
            request["headers"]["Mcp-Session-Id"] = "client"
            [message] = parse_messages(await client.post("/mcp", **request))
            assert message["result"]["content"][0]["text"] == text


@parametrize_protocol_eras
async def test_access_control_applies(era):
    request = build_tool_call_request(era, {"message": "hi"})
    async with (
        open_test_server(agents.echo_agent, max_body_bytes=1000) as server,
        open_http_client(server) as client,
    ):
        for header in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
            headers = request["headers"] | header
            response = await client.post("/mcp", json=request["json"], headers=headers)
            assert parse_error(response) == (403, "forbidden")
        response = await client.post(
            "/mcp", **build_tool_call_request(era, {"message": "x" * 1000})
        )
        assert parse_error(response) == (413, "too_large")
    async with (
        open_test_server(agents.echo_agent, jwt_secret=SECRET) as server,
        open_http_client(server) as client,
    ):
        assert parse_error(await client.post("/mcp", **request)) == (401, "unauthorized")
        headers = request["headers"] | build_auth_headers("ann") | {"Host": "chat.example"}
        assert (await client.post("/mcp", json=request["json"], headers=headers)).status_code == 200


@parametrize_protocol_eras
async def test_overload_gives_503_and_leaves_no_session(era):
    controllable_agent = agents.ControllableAgent()
    async with (
        open_test_server(controllable_agent, max_live_turns=1) as server,
        open_http_client(server) as client,
        server.runtime.one_shot("hang"),
    ):
        response = await client.post("/mcp", **build_tool_call_request(era, {"message": "hi"}))
        assert (response.status_code, "Retry-After" in response.headers) == (503, True)
        assert "max_live_turns" in response.json()["error"]["message"]
        assert not (await server.runtime.list_sessions()).sessions


@parametrize_protocol_eras
async def test_invalid_bodies_get_errors_and_a_bom_is_accepted(era, caplog):
    request = build_tool_call_request(era, {"message": "hi"})
    valid_body = json.dumps(request["json"]).encode()
    invalid_bodies = [
        b"",
        b"[]",
        b"null",
        b"\xff",
        valid_body[:-5],
        b"[" * 100_000,
        b'{"id":"\\ud800:x"}',
    ]
    invalid_bodies += [
        b'{"method":"notifications/cancelled","params":{"requestId":{}}}',
        b'{"id":"a:b"}',
    ]
    async with open_test_server(agents.echo_agent) as server, open_http_client(server) as client:
        for body in invalid_bodies:
            response = await client.post("/mcp", content=body, headers=request["headers"])
            assert response.status_code == 400 and response.json()["error"]["code"] < 0, body
        if era == "legacy":
            valid_body = valid_body.replace(b'"_meta": {}', b'"_meta": null')
        body_with_bom = b"\xef\xbb\xbf" + valid_body
        response = await client.post("/mcp", content=body_with_bom, headers=request["headers"])
    assert parse_messages(response)[-1]["result"]["content"][0]["text"] == "hi"
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


@parametrize_protocol_eras
async def test_a_shutdown_ends_the_call_with_its_text(era):
    controllable_agent = agents.ControllableAgent()
    async with (
        open_test_server(controllable_agent) as server,
        open_http_client(server) as client,
        trio.open_nursery() as nursery,
    ):

        async def shut_down():
            await wait_until(lambda: controllable_agent.running)
            server.shutdown.set()

        nursery.start_soon(shut_down)
        result = (await post_tool_call(client, era, {"message": "hang"}))["result"][
            "structuredContent"
        ]
    assert (result["answer"], result["error"]["code"]) == ("so far", "server_shutdown")


async def test_route_works_under_a_url_prefix():
    app = QuartTrio(__name__)
    app.register_blueprint(create_blueprint(agents.echo_agent, store="memory"), url_prefix="/agent")
    async with serve_app(app) as server, open_mcp_client(f"{server.url}/agent") as client:
        assert (await client.call_tool("chat", {"message": "a|b"})).content[0].text == "ab"


async def test_route_works_under_plain_hypercorn_and_imports_the_sdk_lazily(tmp_path):
    (tmp_path / "site_app.py").write_text(
        "import sys, trioflux.web, support.agents\n"
        "app = trioflux.web.create_app(support.agents.echo_agent)\n"
        "assert 'mcp' not in sys.modules"
    )
    with HypercornProcess("site_app:app", cwd=tmp_path) as server:
        async with open_mcp_client(server.url) as client:
            assert (await client.call_tool("chat", {"message": "a|b"})).content[0].text == "ab"


async def test_missing_extra_gives_an_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    async with open_test_server(agents.echo_agent) as server, open_http_client(server) as client:
        response = await client.post("/mcp", **build_tool_call_request("auto", {"message": "hi"}))
    assert response.status_code == 501 and ".[mcp]" in response.json()["error"]["message"]
    with pytest.raises(trioflux.ConfigError, match=r"needs the mcp extra"):
        trioflux.McpServer("server")


def create_question_agent():
    def script(prompt):
        if (last := prompt.messages[-1]).role == "tool":
            return [last.content]
        return [testing.Call("ask_user", {"question": "Which?", "choices": ["tea", "gold"]})]

    return trioflux.ModelAgent(testing.ScriptedModel(script), tools=[trioflux.ask_user])


@parametrize_protocol_eras
@pytest.mark.parametrize(
    ("action", "content", "expected"),
    [("accept", {"answer": "tea"}, "tea"), ("decline", None, "The user declined to answer.")],
)
async def test_ask_user_is_an_elicitation(era, action, content, expected):
    responder = FormResponder(action, content)
    async with (
        open_test_server(create_question_agent()) as server,
        open_mcp_client(server.url, era, elicitation_callback=responder) as client,
    ):
        result = await client.call_tool("chat", {"message": "go"})
    assert (responder, result.content[0].text) == (["Which?"], expected)
