"""The Python client, and the examples in both clients' docs, against the real server."""

import gc
import json
import sys

import pytest
import trio
import trio.testing

import trioflux
from support.docs import read_code_blocks
from support.fault_proxy import FaultInjectionProxy
from support.requirements import ROOT, find_executable
from support.server import open_test_server
from support.threaded_server import open_agent_server
from support.upstream import Call, Think, ThreadSafeEvent
from trioflux.client import HistoryFrame, open_client
from trioflux.examples import support as shop
from trioflux.web.auth import mint_token
from trioflux.web.settings import Settings

SDK_URI = (ROOT / "src/trioflux/web/static/sdk/client.js").as_uri()
RECONNECT_SCRIPT = """
const [sdk, baseUrl, id, cursorCount] = process.argv.slice(1);
const { sessions } = (await import(sdk)).createClient({ baseUrl });
const results = [];
for (let cursor = 0; cursor < cursorCount; cursor += 1) {
  results.push([]);
  for await (const frame of sessions.reconnect(id, cursor)) {
    if (!frame.fromHistory || frame.replaces) throw new Error(JSON.stringify(frame));
    results.at(-1).push([frame.type, frame.payload]);
  }
}
console.log(JSON.stringify(results));
"""


async def read_frames(stream_context):
    async with stream_context as frames:
        return [frame async for frame in frames]


def join_text(frames):
    return "".join(frame.payload for frame in frames if frame.type == "content")


async def test_disconnects_before_first_frame_and_inside_characters_lose_nothing():
    async with open_agent_server(["第一", "第二", "😀"]) as server:
        with FaultInjectionProxy(server.url) as proxy:
            proxy.disconnect_before(b"text/event-stream")
            proxy.disconnect_after("第二".encode()[:4])
            proxy.disconnect_after("😀".encode()[:2])
            async with open_client(proxy.url) as client:
                frames = await read_frames((await client.create_session()).stream("hi"))
    assert [frame.event_id for frame in frames] == ["1", "2", "3", "4"]
    assert (join_text(frames), proxy.cuts, len(server.model.requests)) == ("第一第二😀", 3, 1)


@pytest.mark.parametrize("later_turn", [False, True])
async def test_an_expired_turn_is_completed_from_history(later_turn):
    gate = ThreadSafeEvent()
    replies = ["ha", gate, " ha", Call("look_up", {"order": "A1"})], " ha", "later"
    async with (
        open_agent_server(*replies, replay_seconds=0) as server,
        open_client(server.url) as client,
    ):
        session = await client.create_session()
        async with session.stream("hi") as frames:
            first = await anext(frames)
        async with client.session(session.id).attach() as attached:
            gate.set()
            all_frames = [frame async for frame in attached]
        if later_turn:
            await read_frames(session.stream("more"))
        remaining_frames = await read_frames(session.attach(first.event_id))
    assert all(isinstance(frame, HistoryFrame) and not frame.replaces for frame in remaining_frames)
    assert join_text([first, *remaining_frames]) == "ha ha ha"
    assert [frame.type for frame in [first, *remaining_frames]] == [
        frame.type for frame in all_frames
    ]
    assert (remaining_frames[-1].event_id, remaining_frames[-1].payload) == (
        all_frames[-1].event_id,
        all_frames[-1].payload,
    )


async def reconnect_with_sdk(url, session_id, cursor_count):
    command = [find_executable("node"), "--input-type=module", "-e", RECONNECT_SCRIPT, "--"]
    arguments = [SDK_URI, url, session_id, str(cursor_count)]
    return json.loads((await trio.run_process(command + arguments, capture_stdout=True)).stdout)


async def reconnect_with_python_client(url, session_id, cursor_count):
    async with open_client(url) as client:
        session = client.session(session_id)
        results = [await read_frames(session.attach(cursor)) for cursor in range(cursor_count)]
    assert not any(frame.replaces for frames in results for frame in frames)
    return [[[frame.type, frame.payload] for frame in frames] for frames in results]


def merge_text(frames):
    """Return `[type, payload]` pairs, with consecutive text of one type concatenated."""
    merged = []
    for frame_type, payload in frames:
        if isinstance(payload, str) and merged and merged[-1][0] == frame_type:
            merged[-1][1] += payload
        else:
            merged.append([frame_type, payload])
    return merged


@pytest.mark.parametrize(
    "reconnect",
    [reconnect_with_python_client, pytest.param(reconnect_with_sdk, marks=pytest.mark.node)],
)
async def test_expired_turn_resumes_exactly_from_every_cursor(reconnect):
    """The text repeats, so that no search could determine the offset."""
    first_step = [Think("hm"), Think("hm"), "ha", "ha", Call("look_up", {"order": "A1"})]
    async with (
        open_agent_server(first_step, ['😀"\n', '😀"\n', "ha"], replay_seconds=0) as server,
        open_client(server.url) as client,
    ):
        session = await client.create_session()
        streamed = [
            (frame.type, frame.payload) for frame in await read_frames(session.stream("hi"))
        ]
        results = await reconnect(server.url, session.id, len(streamed))
    assert results == [merge_text(streamed[cursor:]) for cursor in range(10)]


async def test_a_cancellation_ends_the_agent_and_the_models_socket():
    async with (
        open_agent_server(["one", ThreadSafeEvent()], "two") as server,
        open_client(server.url) as client,
    ):
        session = await client.create_session()
        with trio.CancelScope() as scope:
            async with session.stream("hi") as frames:
                async for _ in frames:
                    scope.cancel()
        assert server.agent_exited.is_set()
        await server.model.requests[0].closed.wait()
        assert join_text(await read_frames(session.stream("again"))) == "two"
        assert (await session.messages())[1].reason == "stopped"


async def test_rejected_token_is_refreshed():
    secret = "s" * 32
    token = mint_token(Settings(jwt_secret=secret), "ann", 600)
    async with (
        open_agent_server("Hello", jwt_secret=secret) as server,
        open_client(server.url + "/", token="expired", refresh_token=lambda: token) as client,
    ):
        assert join_text(await read_frames((await client.create_session()).stream("hi"))) == "Hello"


async def test_approval_validates_and_applies_modified_arguments():
    refund = Call("refund", {"order": "A1", "amount": 30})
    async with open_agent_server(refund, "done") as server, open_client(server.url) as client:
        session = await client.create_session()
        interrupt = (await read_frames(session.stream("hi")))[-1].payload
        assert (await session.info()).interrupt == interrupt
        interrupt_id = interrupt["interrupt_id"]
        with pytest.raises(trioflux.InvalidRequest, match="amount"):
            await read_frames(session.resume(interrupt_id, "approve", {"order": "A1"}))
        await read_frames(session.resume(interrupt_id, "approve", {"order": "A1", "amount": 5}))
    assert server.refunds == [("A1", 5)]


async def test_session_methods_use_their_routes():
    async with open_agent_server("done") as server, open_client(server.url) as client:
        session = await client.create_session()
        await read_frames(session.stream("hi"))
        assert [message.content for message in await session.messages(last=1)] == ["done"]
        assert await read_frames(session.attach((await session.info()).last_event_id)) == []
        assert [state.title for state in (await client.list_sessions()).sessions] == ["hi"]
        assert not await session.stop()
        await session.delete()
        with pytest.raises(trioflux.NotFound):
            await session.info()


@pytest.mark.parametrize("page, language", [("python-client.md", "python"), ("browser.md", "js")])
async def test_documentation_examples_run(page, language, monkeypatch):
    is_python = language == "python"
    command = (
        [sys.executable, "-W", "error"]
        if is_python
        else [find_executable("node"), "--input-type=module"]
    )
    outputs = []
    for code in read_code_blocks(f"docs/{page}", language):
        monkeypatch.setitem(shop.ORDERS, "A1001", shop.Order("a teapot", "delivered", 30))
        async with open_test_server(shop.agent) as server:
            code = code.replace("http://127.0.0.1:8000", server.url)
            code = code.replace('"trioflux-client"', f'"{SDK_URI}"')
            process = await trio.run_process(command, stdin=code.encode(), capture_stdout=True)
        outputs.append(process.stdout.decode())
    assert len(outputs) == 2
    assert "a desk lamp" in outputs[0] and "Refunded $30.00" in outputs[1]


async def test_request_cancelled_during_write_emits_no_warning():
    """The server reads nothing, so the body cannot all be written."""
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    address = f"127.0.0.1:{listener.socket.getsockname()[1]}"
    async with listener, open_client(address) as client, trio.open_nursery() as nursery:
        nursery.start_soon(client.session("any").stop, "x" * 30_000_000)
        async with await listener.accept() as connection:
            assert (await connection.receive_some()).startswith(b"POST /sessions")
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
    gc.collect()  # an unclosed resource emits a warning here, which fails the test
