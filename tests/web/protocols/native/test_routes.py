"""The `/sessions` routes."""

import re
import ssl
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
import trustme
from quart import request
from quart_trio import QuartTrio

from support.agents import ControllableAgent, approval_agent, counting_agent, echo_agent
from support.http_client import (
    RawHttp2Client,
    create_session_path,
    open_http_client,
    open_socket,
    open_stream,
    parse_error,
    parse_frames,
    read_to_close,
    send_raw_request,
)
from support.observation import (
    get_all_tasks,
    get_event_ids,
    get_payloads,
    get_terminal_reason,
    wait_until,
    wait_until_stable,
)
from support.server import open_test_server, serve_app
from trioflux import ToolCall
from trioflux.web import create_app, create_blueprint

parametrize_http_versions = pytest.mark.parametrize(
    "http2", [False, True], ids=["HTTP/1.1", "HTTP/2"]
)


async def test_a_session_from_creation_to_deletion():
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        initial_state = (await client.get(path)).json()
        fields = ("status", "turn_id", "last_event_id", "interrupt")
        assert [initial_state[name] for name in fields] == ["idle", None, None, None]
        assert (await client.get(f"{path}/stream")).status_code == 204

        response = await client.post(f"{path}/stream", json={"content": "第三|\u2028\x85"})
        assert response.text.startswith(
            'id: 1\ndata: {"type":"content","event_id":"1","payload":"第三"}\n\n'
            'id: 2\ndata: {"type":"content","event_id":"2","payload":"\\u2028\\u0085"}\n\nid: 3\n'
        )
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.headers["cache-control"] == "no-cache, no-transform"
        assert response.headers["x-accel-buffering"] == "no"
        assert response.headers["connection"] == "keep-alive"

        done = (await client.get(path)).json()
        assert [done[name] for name in fields] == [
            *("done", response.headers["trioflux-turn-id"], "3", None)
        ]
        assert (await client.get("/sessions")).json() == {"sessions": [done], "next_cursor": None}
        messages = (await client.get(f"{path}/messages")).json()["messages"]
        assert [(m["role"], m["content"]) for m in messages] == [
            ("user", "第三|\u2028\x85"),
            ("assistant", "第三\u2028\x85"),
        ]
        assert (await client.get(f"{path}/turn?after=1")).json()["messages"] == messages
        assert (await client.post(f"{path}/stop")).json() == {"stopped": False}
        assert (await client.delete(path)).status_code == 204
        assert parse_error(await client.get(path)) == (404, "not_found")


@asynccontextmanager
async def open_finished_session(agent, content, **options):
    """Yield a client, a session's path, and the frames of the session's one turn."""
    async with open_test_server(agent, **options) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        response = await client.post(f"{path}/stream", json={"content": content})
        yield client, path, parse_frames(response.content)


async def test_stream_resumes_after_the_cursor_and_prefers_the_header():
    async with open_finished_session(counting_agent, "3") as (client, path, _):
        by_query = await client.get(f"{path}/stream?after=1")
        by_header = await client.get(f"{path}/stream?after=0", headers={"last-event-id": "2"})
        assert (await client.get(f"{path}/stream?after=4")).status_code == 204
    assert get_event_ids(parse_frames(by_query.content)) == [2, 3, 4]
    assert get_event_ids(parse_frames(by_header.content)) == [3, 4]


async def test_cursor_that_was_never_issued_gives_400():
    async with open_finished_session(counting_agent, "3") as (client, path, _):
        for cursor in ("5", "-1", "x"):
            for route in ("stream?", "turn?"):
                response = await client.get(f"{path}/{route}after={cursor}")
                assert parse_error(response) == (400, "invalid_request"), (route, cursor)


async def test_expired_frames_give_410():
    async with open_finished_session(counting_agent, "3", replay_seconds=0) as (client, path, _):
        assert parse_error(await client.get(f"{path}/stream")) == (410, "gone")


def merge_text_frames(frames):
    """Return (type, payload) pairs, with consecutive text of one type joined."""
    merged = []
    for frame_type, payload in frames:
        if frame_type in ("content", "reasoning") and merged and merged[-1][0] == frame_type:
            payload = merged.pop()[1] + payload
        merged.append((frame_type, payload))
    return merged


async def tool_agent(turn):
    for text in ("hm", "hm"):
        await turn.emit_reasoning(text)
    for text in ("ab", "ab", '"第\n', "ab"):
        await turn.emit(text)
    await turn.end_step(calls := [ToolCall("c1", "look"), ToolCall("c2", "look")])
    await turn.add_result(calls[0], {"stock": 3})
    await turn.add_result(calls[1], "42", is_error=True)
    for text in ("ab", "🙂"):
        await turn.emit(text)


@pytest.mark.parametrize("has_turn_id", [False, True])
async def test_turn_has_exactly_the_frames_after_each_cursor(has_turn_id):
    async with open_finished_session(tool_agent, "go", replay_seconds=0) as (client, path, frames):
        query = {"turn_id": (await client.get(path)).json()["turn_id"]} if has_turn_id else {}
        assert len(frames) == 13
        for cursor in range(len(frames) + 1):
            turn = (await client.get(f"{path}/turn", params=query | {"after": cursor})).json()
            actual = [(frame["type"], frame["payload"]) for frame in turn["frames"]]
            assert actual == merge_text_frames((f.type, f.payload) for f in frames[cursor:]), cursor
        assert (await client.get(f"{path}/turn", params=query)).json()["frames"] is None


async def test_running_turn_has_no_rebuilt_frames():
    async with open_test_server(ControllableAgent()) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        async with open_stream(
            client, "POST", f"{path}/stream", json={"content": "hang"}
        ) as response_stream:
            await response_stream.read_frame()
            turn = (await client.get(f"{path}/turn?after=0")).json()
    assert (turn["ending"], turn["frames"]) == (None, None)


async def test_tool_results_have_a_status_and_tool_messages_mark_json():
    async with open_finished_session(tool_agent, "go") as (client, path, frames):
        messages = (await client.get(f"{path}/messages")).json()["messages"]
    results = get_payloads(frames, "turn.tool_result")
    assert [result["status"] for result in results] == ["ok", "error"]
    assert [(m["content"], m["status"], m.get("is_json")) for m in messages if "name" in m] == [
        ('{"stock":3}', "ok", True),
        ("42", "error", None),
    ]


async def test_reconnect_replays_frames_that_were_sent_but_not_read():
    words, may_continue = ["第一", "第二", "第三", "第四", "第五"], trio.Event()

    async def agent(turn):
        for word in words:
            await turn.emit(word)
            if word == "第二":
                await may_continue.wait()

    async with open_test_server(agent) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        stream = await send_raw_request(server, "POST", f"{path}/stream", {"content": "go"})
        while "第二".encode() not in await stream.socket.recv(65536, trio.socket.MSG_PEEK):
            pass
        received = b""
        while not re.search(b"data: .*\n\n", received):
            received += await stream.receive_some(1)
        await stream.aclose()
        assert "第一".encode() in received and "第二".encode() not in received
        may_continue.set()
        frames = parse_frames(
            (await client.get(f"{path}/stream", headers={"Last-Event-ID": "1"})).content
        )
        assert (get_event_ids(frames), get_payloads(frames), get_terminal_reason(frames)) == (
            [2, 3, 4, 5, 6],
            words[1:],
            "complete",
        )


@parametrize_http_versions
async def test_each_frame_arrives_before_the_next_is_emitted(http2):
    acknowledge, acknowledged = trio.open_memory_channel(0)

    async def agent(turn):
        async for word in acknowledged:
            await turn.emit(word)

    async with open_test_server(agent) as server, open_http_client(server, http2=http2) as client:
        path = await create_session_path(client)
        async with open_stream(
            client, "POST", f"{path}/stream", json={"content": "go"}
        ) as response_stream:
            assert response_stream.response.http_version == ("HTTP/2" if http2 else "HTTP/1.1")
            async with acknowledge:
                for word in "abcde":
                    await acknowledge.send(word)
                    assert (await response_stream.read_frame()).payload == word
            assert get_terminal_reason(await response_stream.read_remaining_frames()) == "complete"


@parametrize_http_versions
async def test_large_and_many_frames_arrive_whole_over_tls(http2, tmp_path):
    async def agent(turn):
        await turn.emit("é" * 1_000_000)
        await counting_agent(turn)

    authority, client_context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client_context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := str(tmp_path / "cert.pem")
    )
    app = create_app(agent, store=tmp_path / "db")
    async with (
        serve_app(app, certfile=pem, keyfile=pem) as server,
        open_http_client(server, http2=http2, verify=client_context) as client,
    ):
        response = await client.post(
            f"{await create_session_path(client)}/stream", json={"content": "5000"}
        )
    assert response.url.scheme == "https"
    assert get_payloads(parse_frames(response.content)) == [
        "é" * 1_000_000,
        *map(str, range(1, 5001)),
    ]


@parametrize_http_versions
async def test_stop_ends_the_stream_and_the_next_send_is_not_busy(http2):
    agent = ControllableAgent()
    async with open_test_server(agent) as server, open_http_client(server, http2=http2) as client:
        path = await create_session_path(client)
        for _ in range(5):
            async with open_stream(
                client, "POST", f"{path}/stream", json={"content": "hang"}
            ) as response_stream:
                await response_stream.read_frame()
                busy = await client.post(f"{path}/stream", json={"content": "x"})
                assert parse_error(busy) == (409, "conflict")
                assert (await client.post(f"{path}/stop")).json() == {"stopped": True}
                assert (
                    not agent.running
                    and get_terminal_reason(await response_stream.read_remaining_frames())
                    == "stopped"
                )


async def test_idle_stream_has_heartbeats_and_head_returns():
    async with (
        open_test_server(ControllableAgent(), heartbeat_seconds=0.05) as server,
        open_http_client(server) as client,
    ):
        path = await create_session_path(client)
        async with open_stream(
            client, "POST", f"{path}/stream", json={"content": "hang"}
        ) as response_stream:
            await response_stream.read_until(b"\n\n: heartbeat\n\n: heartbeat\n\n")
            assert (await client.head(f"{path}/stream")).status_code == 200
        await wait_until(lambda: not server.runtime.statistics().readers)
        assert server.runtime.statistics().live_turns == 1


async def open_stalled_stream(server, path, http2):
    """Start a turn that emits without end, and return a socket that nothing reads."""
    body = {"content": "flood 200"}
    if not http2:
        return await send_raw_request(server, "POST", f"{path}/stream", body)
    client = RawHttp2Client(await open_socket(server))
    await client.request("POST", f"{path}/stream", body)
    return client.stream


@parametrize_http_versions
async def test_stalled_client_blocks_the_agent_but_no_other_reader(http2):
    agent = ControllableAgent()
    async with open_test_server(agent) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        async with await open_stalled_stream(server, path, http2):
            emitted_count = await wait_until_stable(lambda: agent.emitted)
            assert emitted_count < 5000
            async with open_stream(client, "GET", f"{path}/stream") as second:
                await second.read_until(b"id: 8000\n")
            await wait_until_stable(lambda: agent.emitted)
            assert (await client.post(f"{path}/stop")).json() == {"stopped": True}
            frames = parse_frames((await client.get(f"{path}/stream")).content)
            assert [int(text) for text in get_payloads(frames)] == list(range(1, agent.emitted + 1))


@parametrize_http_versions
@pytest.mark.parametrize("cause", ["delete", "stall"])
async def test_stalled_socket_and_its_task_are_freed(http2, cause):
    agent = ControllableAgent()
    options = {"stall_seconds": 0.3, "detach_seconds": 0} if cause == "stall" else {}
    app = create_app(agent, store="memory", **options)
    async with serve_app(app, keep_alive_timeout=0.2) as server:
        await trio.testing.wait_all_tasks_blocked()
        initial_state = get_all_tasks()
        session = await server.runtime.create_session()
        async with await open_stalled_stream(server, f"/sessions/{session.id}", http2):
            await wait_until_stable(lambda: agent.emitted)
            if cause == "delete":
                await session.delete()
            await wait_until(lambda: get_all_tasks() == initial_state)


async def test_stalled_client_that_resumes_reading_loses_no_frame():
    async with open_test_server(counting_agent) as server:
        session = await server.runtime.create_session()
        path, body = f"/sessions/{session.id}/stream", {"content": "20000"}
        async with await send_raw_request(
            server, "POST", path, body, "Connection: close\r\n"
        ) as stream:
            await wait_until(lambda: session.statistics().agent_blocked)
            data = await read_to_close(stream)
    chunks = b"".join(data.split(b"\r\n\r\n", 1)[1].split(b"\r\n")[1::2])
    assert get_event_ids(parse_frames(chunks)) == list(range(1, 20_002))


async def test_repeated_decision_replays_and_a_different_one_conflicts():
    async with open_test_server(approval_agent) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        response = await client.post(f"{path}/stream", json={"content": "go"})
        interrupt = parse_frames(response.content)[-1]
        assert (await client.get(path)).json()["interrupt"] == interrupt.payload
        assert interrupt.payload["kind"] == "approval"
        decision = {"interrupt_id": interrupt.payload["interrupt_id"], "decision": "Approve"}
        first, repeat = [await client.post(f"{path}/resume", json=decision) for _ in range(2)]
        assert (
            first.content == repeat.content
            and get_terminal_reason(parse_frames(first.content)) == "complete"
        )
        other = await client.post(f"{path}/resume", json=decision | {"decision": "reject"})
        assert parse_error(other) == (409, "conflict")


async def test_history_accepts_only_text_and_omits_provider_state():
    async def agent(turn):
        await turn.emit(turn.history[0].content)
        await turn.end_step(provider_state={"signature": "private"})

    async with open_test_server(agent) as server, open_http_client(server) as client:
        system = await client.post(
            "/sessions", json={"history": [{"role": "system", "content": "x"}]}
        )
        assert parse_error(system) == (400, "invalid_request")
        created = await client.post(
            "/sessions", json={"history": [{"role": "user", "content": "old"}]}
        )
        path = f"/sessions/{created.json()['id']}"
        await client.post(f"{path}/stream", json={"content": "new"})
        history = await client.get(f"{path}/messages?last=1")
        assert [m["content"] for m in history.json()["messages"]] == ["old"]
        assert "private" not in history.text


async def test_blueprints_do_not_affect_the_host_apps_routes():
    app = QuartTrio(__name__)
    app.register_blueprint(create_blueprint(echo_agent, store="memory"), url_prefix="/echo")
    app.register_blueprint(
        create_blueprint(counting_agent, name="two", store="memory"), url_prefix="/count"
    )

    @app.before_request
    async def read_first():
        await request.get_data()

    @app.get("/mine")
    async def get_host_route():
        return "mine"

    async with serve_app(app) as server, open_http_client(server) as client:
        for prefix, content in (("/echo", "2"), ("/count", "12")):
            response = await client.post(f"{prefix}/chat", json={"message": "2", "stream": False})
            assert response.json()["content"] == content
        foreign = {"Origin": "https://elsewhere.example"}
        assert (await client.get("/mine", headers=foreign)).text == "mine"
        assert parse_error(await client.get("/echo/sessions", headers=foreign)) == (
            403,
            "forbidden",
        )
        assert parse_error(await client.get("/echo/sessions/none")) == (404, "not_found")
