"""What the official clients cannot test: ownership, limits, invalid bodies and timeouts."""

import copy
import json
from contextlib import asynccontextmanager

import httpx
import pytest
import trio

import trioflux
from support.agents import approval_agent
from support.mcp_client import build_tool_call_request
from support.server import open_test_server
from trioflux.core.errors import StoreError
from trioflux.core.messages import RESULT_TEXTS, ToolCall
from trioflux.stores import MemoryStore

BODIES = {
    "/api/chat": {
        "id": "chat",
        "trigger": "submit-message",
        "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "hi"}]}],
    },
    "/ag-ui": {
        "threadId": "chat",
        "runId": "run",
        "messages": [{"id": "m", "role": "user", "content": [{"type": "text", "text": "hi"}]}],
        "forwardedProps": {"detach_seconds": 60},
    },
    "/v1/chat/completions": {
        "stream": True,
        "stream_options": {"include_usage": True},
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
    },
}
STOP_REQUESTS = {
    "/api/chat": ("/api/chat/chat/stop", {"messageId": "m"}),
    "/ag-ui": ("/ag-ui/stop", {"threadId": "chat", "runId": "run"}),
}
UNEXPECTED_VALUES = [
    None,
    True,
    -1,
    10**30,
    1.5,
    "",
    "\0\n",
    "x" * 300,
    [],
    [None],
    [[]],
    {},
    {"a": {}},
]


async def greeting_agent(turn):
    await turn.emit("")
    await turn.emit(f"hello {turn.user}")


async def blocking_agent(turn):
    await trio.sleep_forever()


def get_header_user(request):
    return request.headers.get("User")


@asynccontextmanager
async def open_service_client(agent, **options):
    async with (
        open_test_server(agent, **options) as server,
        httpx.AsyncClient(base_url=server.url, timeout=None) as http,
    ):
        http.runtime = server.runtime
        yield http


def parse_events(response):
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def generate_variants(value):
    """Yield copies of `value`, each with one part replaced by an unexpected value."""
    yield from UNEXPECTED_VALUES
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in generate_variants(value[key]):
                changed = copy.copy(value)
                changed[key] = part
                yield changed


@pytest.mark.parametrize("path", STOP_REQUESTS)
async def test_the_same_ids_from_another_user_are_another_chat(path):
    async with open_service_client(greeting_agent, authenticate=get_header_user) as http:
        assert (await http.post(path, json=BODIES[path])).status_code == 401
        session_ids = []
        for user in ("ann", "bob"):
            response = await http.post(path, json=BODIES[path], headers={"User": user})
            assert f"hello {user}" in response.text
            session_ids.append(response.headers["Trioflux-Session-Id"])
        responses = [
            await http.get(f"/sessions/{id}", headers={"User": "ann"}) for id in session_ids
        ]
        assert [item.status_code for item in responses] == [200, 404]


@pytest.mark.parametrize("path", STOP_REQUESTS)
async def test_another_user_can_neither_stop_nor_read_a_turn(path):
    ann, bob = {"User": "ann"}, {"User": "bob"}
    url, body = STOP_REQUESTS[path]
    async with (
        open_service_client(blocking_agent, authenticate=get_header_user) as http,
        http.stream("POST", path, json=BODIES[path], headers=ann),
    ):
        assert (await http.get("/api/chat/chat/stream", headers=bob)).status_code == 204
        assert (await http.post(url, json=body, headers=bob)).json() == {"stopped": False}
        assert (await http.post(url, json=body, headers=ann)).json() == {"stopped": True}


@pytest.mark.parametrize("path", STOP_REQUESTS)
async def test_concurrent_identical_posts_run_one_turn(path):
    runs, texts = [], []

    async def recording_agent(turn):
        runs.append(turn.id)
        await greeting_agent(turn)

    async def send_request():
        texts.append((await http.post(path, json=BODIES[path])).text)

    async with open_service_client(recording_agent) as http, trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(send_request)
    assert len(runs) == 1
    assert all("hello" in text for text in texts)


async def test_detached_ai_sdk_turn_ends_after_ten_seconds(mock_clock):
    async with open_service_client(blocking_agent) as http:
        async with http.stream("POST", "/api/chat", json=BODIES["/api/chat"]) as response:
            session = http.runtime.session(response.headers["Trioflux-Session-Id"])
        while session.statistics().readers:
            await trio.lowlevel.checkpoint()
        for seconds, status in [(9.9, "running"), (0.2, "done")]:
            mock_clock.jump(seconds)
            await trio.testing.wait_all_tasks_blocked()
            assert (await session.info()).status == status
        assert (await http.get("/api/chat/chat/stream")).status_code == 204
        mock_clock.rate = 1


@pytest.mark.parametrize("path", BODIES)
async def test_overload_gives_503_with_retry_after(path):
    async with (
        open_service_client(blocking_agent, max_live_turns=1) as http,
        http.stream("POST", "/chat", json={"message": "hi"}),
    ):
        response = await http.post(path, json=BODIES[path])
    assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
    assert "Retry-After" in response.headers


@pytest.mark.parametrize("path", STOP_REQUESTS)
async def test_a_failed_store_ends_the_stream_with_an_error(path):
    class FailingStore(MemoryStore):
        async def append(self, session, chunk):
            raise StoreError("the disk is full")

    async with open_service_client(greeting_agent, store=FailingStore()) as http:
        last = parse_events(await http.post(path, json=BODIES[path]))[-1]
    assert last["type"] in ("error", "RUN_ERROR")
    assert "store_error" in json.dumps(last)


@pytest.mark.parametrize(("path", "field"), [("/api/chat", "data"), ("/ag-ui", "value")])
async def test_custom_frames_are_sent_and_empty_text_is_not(path, field):
    async def agent(turn):
        await greeting_agent(turn)
        await turn.emit_custom("")
        await turn.emit_custom({"step": "\u2028"})
        await turn.emit("!")

    async with open_service_client(agent) as http:
        events = parse_events(await http.post(path, json=BODIES[path]))
    assert [item[field] for item in events if field in item] == ["", {"step": "\u2028"}]
    assert [item["delta"] for item in events if "delta" in item] == ["hello None", "!"]


@pytest.mark.parametrize(("path", "body"), [*BODIES.items(), *STOP_REQUESTS.values()])
async def test_unexpected_values_cause_no_server_error(path, body):
    async with open_service_client(greeting_agent) as http:
        for variant in generate_variants(body):
            response = await http.post(path, content=json.dumps(variant))
            if response.status_code != 200:
                assert response.status_code in (400, 409), (variant, response.text)
                assert response.json()["error"]["message"]
            for session in (await http.runtime.list_sessions()).sessions:
                await http.runtime.session(session.id).delete()


async def test_deeply_nested_values_are_refused():
    async def interrupting_agent(turn):
        await turn.end_step([call := ToolCall("c", "pay")])
        await turn.interrupt(call)

    async with open_service_client(interrupting_agent) as http:
        events = parse_events(await http.post("/api/chat", json=BODIES["/api/chat"]))
        approval = {"id": events[-3]["approvalId"], "approved": True}
        part = {"type": "tool-pay", "state": "approval-responded", "approval": approval}
        bodies = {
            "/api/chat": {"role": "assistant", "parts": [part | {"input": "DEEP"}]},
            "/ag-ui": {"id": "run-answer-1", "role": "user", "content": "a", "more": "DEEP"},
        }
        for path, message in bodies.items():
            body = json.dumps(BODIES[path] | {"messages": [message]})
            for depth in range(900, 1000):
                nested_body = body.replace('"DEEP"', "[" * depth + "]" * depth)
                assert (await http.post(path, content=nested_body)).status_code in (400, 409)


@pytest.mark.parametrize(
    ("is_rejected", "expected_type"), [(True, "tool-output-denied"), (False, "tool-output-error")]
)
@pytest.mark.parametrize("replay_seconds", [60, 0])
async def test_rejection_is_detected_by_status_and_not_by_text(
    is_rejected, expected_type, replay_seconds
):
    async def agent(turn):
        if turn.decision is None:
            await turn.end_step([ToolCall("c", "pay")])
            await turn.interrupt(turn.open_calls[0])
        for call in turn.open_calls:
            await turn.add_result(call, RESULT_TEXTS["rejected"], is_error=True)

    async with open_service_client(agent, replay_seconds=replay_seconds) as http:
        events = parse_events(await http.post("/api/chat", json=BODIES["/api/chat"]))
        approval = {"id": events[-3]["approvalId"], "approved": not is_rejected}
        part = {"type": "tool-pay", "toolCallId": "c", "input": {}}
        part |= {"state": "approval-responded", "approval": approval}
        body = {"id": "chat", "messages": [{"role": "assistant", "parts": [part]}]}
        for _ in range(2):  # the repeat is a replay, from history if the frames have expired
            types = [item["type"] for item in parse_events(await http.post("/api/chat", json=body))]
            assert [name for name in types if name.startswith("tool-output")] == [expected_type]


@pytest.mark.parametrize("result", ["42", 42, '{"a":1}', {"a": 1}, None])
async def test_replay_from_history_keeps_the_type_of_a_tool_result(result):
    async def agent(turn):
        await turn.end_step([call := ToolCall("c", "look")])
        await turn.add_result(call, result)

    async with open_service_client(agent, replay_seconds=0) as http:
        for _ in range(2):
            events = parse_events(await http.post("/api/chat", json=BODIES["/api/chat"]))
            assert [item["output"] for item in events if "output" in item] == [result]


def build_body(path, *message_ids):
    """Return a request whose user messages have `message_ids` as their ids and their text."""
    messages = [
        {"id": id, "role": "user", "content": id, "parts": [{"type": "text", "text": id}]}
        for id in message_ids
    ]
    return BODIES[path] | {"messages": messages, "runId": f"run-{message_ids[-1]}"}


async def stop_and_send(http, path, *message_ids):
    """Stop the last message ahead of its send, and return the last event of the reply."""
    url, body = STOP_REQUESTS[path]
    await http.post(
        url, json=body | {"messageId": message_ids[-1], "runId": f"run-{message_ids[-1]}"}
    )
    return parse_events(await http.post(path, json=build_body(path, *message_ids)))[-1]


@pytest.mark.parametrize("path", STOP_REQUESTS)
async def test_a_message_stopped_before_its_start_never_reaches_the_agent(path):
    histories = []

    async def agent(turn):
        histories.append([*(message.content for message in turn.history), turn.content])

    async with open_service_client(agent) as http:
        last_event = await stop_and_send(http, path, "a")
        assert last_event["type"] == "abort" or last_event["outcome"] == {"type": "cancelled"}
        assert parse_events(await http.post(path, json=build_body(path, "a")))[-1] == last_event
        await http.post(path, json=build_body(path, "a", "b"))
        await stop_and_send(http, path, "a", "b", "c")
        await http.post(path, json=build_body(path, "a", "b", "c", "d"))
    assert [[text for text in item if text] for item in histories] == [["b"], ["b", "d"]]


@pytest.mark.parametrize("path", STOP_REQUESTS)
async def test_an_approval_survives_a_message_stopped_before_its_start(path):
    async with open_service_client(approval_agent) as http:
        first_response = await http.post(path, json=build_body(path, "a"))
        session = http.runtime.session(first_response.headers["Trioflux-Session-Id"])
        interrupt_id = (await session.info()).interrupt["interrupt_id"]
        await stop_and_send(http, path, "a", "b")
        if path == "/ag-ui":
            entry = {
                "interruptId": interrupt_id,
                "status": "resolved",
                "payload": {"approved": True},
            }
            body = build_body(path, "a") | {"runId": "decision", "resume": [entry]}
        else:
            part = {"type": "tool-refund", "toolCallId": "c1", "input": {"amount": 5}}
            part |= {
                "state": "approval-responded",
                "approval": {"id": interrupt_id, "approved": True},
            }
            body = {"id": "chat", "messages": [{"id": "x", "role": "assistant", "parts": [part]}]}
        for _ in range(2):
            assert "Done." in (await http.post(path, json=body)).text
        assert [message.role for message in await session.messages()].count("tool") == 1


@pytest.mark.parametrize("path", [*BODIES, "/mcp"])
async def test_claims_and_token_reach_the_turn(path):
    async def agent(turn):
        await turn.emit(f"{turn.claims['tenant']} {turn.access_token}")

    def authenticate(request):
        return trioflux.User("ann", {"tenant": "acme"})

    request = (
        build_tool_call_request("auto", {"message": "hi"})
        if path == "/mcp"
        else {"json": BODIES[path]}
    )
    async with open_service_client(agent, authenticate=authenticate) as http:
        http.headers["Authorization"] = "Bearer token-1"
        assert "acme token-1" in (await http.post(path, **request)).text


@pytest.mark.parametrize(("path", "error_type"), [("/api/chat", "error"), ("/ag-ui", "RUN_ERROR")])
async def test_a_handover_is_an_error_and_a_repeat_gets_the_whole_answer(
    tmp_path, path, error_type
):
    has_started = trio.Event()

    @trioflux.resumable
    async def agent(turn):
        await turn.emit("before ")
        if turn.attempt == 1:
            has_started.set()
            await trio.sleep_forever()
        await turn.emit("after")

    async with (
        open_service_client(agent, store=tmp_path / "store.db") as http,
        http.stream("POST", path, json=BODIES[path]) as response,
    ):
        await has_started.wait()
        await http.runtime.drain(0)
        await response.aread()
    assert parse_events(response)[-1]["type"] == error_type
    async with open_service_client(agent, store=tmp_path / "store.db") as http:
        events = parse_events(await http.post(path, json=BODIES[path]))
    assert "".join(event.get("delta", "") for event in events) == "before after"
    assert events[-1]["type"] in ("finish", "RUN_FINISHED")
