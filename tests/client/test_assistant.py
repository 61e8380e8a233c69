"""Files, state, client tools, steering and restarts through the Python client."""

import httpx
import pytest
import trio

import trioflux
from support.agents import approval_agent, echo_agent
from support.fault_proxy import FaultInjectionProxy
from support.server import ServerProcess, open_test_server
from trioflux.client import open_client

RESUMABLE_AGENT = """
import trio, trioflux

@trioflux.resumable
async def agent(turn):
    await turn.emit("first ")
    if turn.attempt == 1:
        await trio.sleep_forever()
    await turn.emit("second")
"""


async def read_frames(stream_context):
    async with stream_context as frames:
        return [frame async for frame in frames]


async def test_files_context_state_metadata_and_superseded_messages():
    async def agent(turn):
        files = [(await turn.read_file(id)).decode() for id in turn.attachment_ids]
        turn.state.update(files=files, context=turn.context)
        await turn.emit_source("https://example.com/", "Example")

    async with (
        open_test_server(agent, authenticate=lambda request: "ann") as server,
        open_client(server.url) as client,
    ):
        assert await client.get_user() == "ann"
        info = await client.files.upload(b"text", name="é; a.txt")
        file = await client.files.read(info.id)
        assert (file, file.name, file.media_type) == (b"text", "é; a.txt", "text/plain")
        session = client.prepare_session()
        with pytest.raises(trioflux.InvalidRequest, match="first message"):
            await session.info()
        await read_frames(session.stream("a", message_id="m"))
        later_session = await client.create_session()
        await read_frames(session.stream("b", [info.id], rewind_to="m", context=[1]))
        assert await session.get_state() == {"files": ["text"], "context": [1]}
        messages = await session.messages(superseded=True)
        assert [message.superseded for message in messages] == [True, True, False, False]
        assert messages[-1].sources == ({"url": "https://example.com/", "title": "Example"},)
        state = await session.update(title="T", metadata={"a": 1})
        assert (state.title, state.metadata) == ("T", {"a": 1})
        page = await client.list_sessions(order="updated")
        assert [state.id for state in page.sessions] == [session.id, later_session.id]
        await client.files.delete(info.id)
        with pytest.raises(trioflux.NotFound):
            await client.files.read(info.id)


@pytest.mark.parametrize("answer", [{"result": None}, {"result": [1]}, {"error": "failed"}])
async def test_a_client_tool_is_answered(answer):
    async def agent(turn):
        if turn.decision is None:
            await turn.end_step([trioflux.ToolCall("c1", turn.client_tools[0].name)])
            await turn.interrupt(turn.open_calls[0], kind="client_tool")

    async with open_test_server(agent) as server, open_client(server.url) as client:
        session = client.prepare_session()
        frames = await read_frames(session.stream("a", client_tools=[{"name": "select"}]))
        frames = await read_frames(session.resume(frames[-1].payload["interrupt_id"], **answer))
    assert [frames[0].payload["result"]] == list(answer.values())


async def test_a_rejection_has_a_reason():
    async with open_test_server(approval_agent) as server, open_client(server.url) as client:
        session = client.prepare_session()
        interrupt_id = (await read_frames(session.stream("a")))[-1].payload["interrupt_id"]
        frames = await read_frames(session.resume(interrupt_id, "reject", reason="too much"))
    assert "too much" in frames[0].payload["result"]


async def test_a_steering_stream_follows_the_running_turn_after_its_cursor():
    may_continue = trio.Event()

    async def agent(turn):
        await turn.emit("a")
        await may_continue.wait()
        await turn.end_step([trioflux.ToolCall("c1", "search")])
        await turn.add_result(turn.open_calls[0], "found")
        async with turn.open_model_step(None) as step:
            await turn.emit(turn.messages[-1].content)
            await step.finish(None)

    async with open_test_server(agent) as server, open_client(server.url) as client:
        session = client.prepare_session()
        async with session.stream("start") as first:
            await anext(first)
            async with session.stream(
                "steer", if_busy="steer", after=first.last_event_id
            ) as second:
                may_continue.set()
                frames = [frame async for frame in second]
            assert frames == [frame async for frame in first] and second.turn_id == first.turn_id
    assert [frame.type for frame in frames[-3:]] == ["message", "content", "done"]
    assert frames[-2].payload == "steer"


async def test_a_first_message_whose_response_is_lost_creates_one_session():
    async with open_test_server(echo_agent) as server:
        with FaultInjectionProxy(server.url) as proxy:
            proxy.disconnect_before(b"HTTP/1.1 200")
            async with open_client(proxy.url) as client:
                session = client.prepare_session()
                frames = await read_frames(session.stream("a|b"))
        page = await server.runtime.list_sessions()
    assert [frame.type for frame in frames] == ["content", "content", "done"] and proxy.cuts == 1
    assert [info.id for info in page.sessions] == [session.id]


async def test_cancelling_a_first_message_before_its_response_stops_the_turn():
    scope = trio.CancelScope()

    async def agent(turn):
        await trio.sleep_forever()

    async def cancel_on_response(response):
        if not scope.cancel_called:
            scope.cancel()
            await trio.lowlevel.checkpoint()

    async with (
        open_test_server(agent) as server,
        httpx.AsyncClient(event_hooks={"response": [cancel_on_response]}) as http_client,
        open_client(server.url, http_client=http_client) as client,
    ):
        session = client.prepare_session()
        with scope:
            await read_frames(session.stream("a"))
        assert (await session.info()).ending.payload["reason"] == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize("method_name", ["terminate", "kill"])
async def test_a_stream_follows_its_turn_across_a_restart(tmp_path, method_name):
    (tmp_path / "user_app.py").write_text(RESUMABLE_AGENT)
    with ServerProcess("user_app:agent", "--drain-seconds", 0, cwd=tmp_path) as server:

        async def restart_server():
            getattr(server.process, method_name)()
            await trio.to_thread.run_sync(server.process.wait)
            await trio.to_thread.run_sync(server.start)

        async with (
            open_client(server.url) as client,
            client.prepare_session().stream("a") as stream,
            trio.open_nursery() as nursery,
        ):
            frames = [await anext(stream)]
            nursery.start_soon(restart_server)
            frames += [frame async for frame in stream]
    assert [frame.payload for frame in frames[:-1]] == ["first ", "second"]
    assert frames[-1].payload["reason"] == "complete"
