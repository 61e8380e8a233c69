"""asyncio libraries in `asyncio_agent` under the real command, and asyncio with no wrapper."""

import asyncio
import itertools

import pytest
import trio

from support.http_client import create_session_path, open_http_client, open_stream, parse_frames
from support.observation import get_payloads, get_terminal_reason
from support.server import ServerProcess
from support.turns import run_single_turn
from support.upstream import HttpResponse, ThreadSafeEvent, open_threaded_model_server

LANGGRAPH_SOURCE = """
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

import trioflux

model = ChatOpenAI(model="gpt-4o-mini")


async def answer(state: MessagesState) -> dict:
    return {"messages": [await model.ainvoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()


@trioflux.asyncio_agent
async def agent(turn: trioflux.Turn) -> None:
    messages = [(message.role, message.content) for message in turn.messages]
    async for chunk, _ in graph.astream({"messages": messages}, stream_mode="messages"):
        if chunk.type == "AIMessageChunk" and chunk.text:
            await turn.emit(chunk.text)
"""
PYDANTIC_AI_SOURCE = """
from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart, UserPromptPart

import trioflux

assistant = Agent("openai-chat:gpt-4o-mini")


@trioflux.asyncio_agent
async def agent(turn: trioflux.Turn) -> None:
    history = [
        ModelRequest([UserPromptPart(message.content)])
        if message.role == "user"
        else ModelResponse([TextPart(message.content)])
        for message in turn.history
    ]
    async with assistant.run_stream(turn.content, message_history=history) as result:
        async for text in result.stream_text(delta=True, debounce_by=None):
            await turn.emit(text)
"""

# Runs the example without asyncio_agent for the message "bare", and with it otherwise.
OPTIONAL_WRAPPER_SOURCE = """
import trioflux
wrap, trioflux.asyncio_agent = trioflux.asyncio_agent, lambda function: function
from example import agent as bare
wrapped = wrap(bare)

async def agent(turn):
    await (bare if turn.content == "bare" else wrapped)(turn)
"""
OPENAI_SDK_SOURCE = """
import openai, trioflux
client = openai.AsyncOpenAI()

@trioflux.asyncio_agent
async def agent(turn):
    messages = [{"role": m.role, "content": m.content} for m in turn.messages]
    stream = await client.chat.completions.create(model="m", messages=messages, stream=True)
    async for chunk in stream:
        if chunk.choices and chunk.choices[0].delta.content:
            await turn.emit(chunk.choices[0].delta.content)
"""
SOURCES = {
    "langgraph": LANGGRAPH_SOURCE,
    "pydantic_ai": PYDANTIC_AI_SOURCE,
    "openai": OPENAI_SDK_SOURCE,
}


def build_reply(request):
    match request.json["messages"][-1]["content"]:
        case "hang":
            return ["Thinking", ThreadSafeEvent()]
        case "flood":
            return itertools.chain(itertools.repeat("x" * 2000, 5000), [ThreadSafeEvent()])
        case "fail":
            return HttpResponse(400)
    return ["Hello", " wörld"]


@pytest.fixture(scope="module", params=SOURCES)
def servers(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("agent")
    (directory / "example.py").write_text(SOURCES[request.param])
    (directory / "both.py").write_text(OPTIONAL_WRAPPER_SOURCE)
    with open_threaded_model_server(build_reply) as upstream:
        env = {"OPENAI_BASE_URL": upstream.url, "OPENAI_API_KEY": "none"}
        with ServerProcess("both:agent", "--store", "memory", cwd=directory, env=env) as server:
            yield server, upstream


async def post_message(client, session, content):
    return parse_frames((await client.post(f"{session}/stream", json={"content": content})).content)


async def test_text_history_and_model_error(servers):
    server, upstream = servers
    async with open_http_client(server) as client:
        session = await create_session_path(client)
        for content in ("one", "two"):
            frames = await post_message(client, session, content)
            assert (get_payloads(frames), get_terminal_reason(frames)) == (
                ["Hello", " wörld"],
                "complete",
            )
        sent = [message["content"] for message in upstream.requests[-1].json["messages"]]
        assert sent == ["one", "Hello wörld", "two"]
        assert get_terminal_reason(await post_message(client, session, "fail")) == "agent_error"


@pytest.mark.parametrize("content", ["hang", "flood"])
async def test_stop_closes_the_model_socket(servers, content):
    server, upstream = servers
    async with open_http_client(server) as client:
        session = await create_session_path(client)
        async with open_stream(
            client, "POST", f"{session}/stream", json={"content": content}
        ) as response:
            await response.read_frame()
            await trio.sleep(0.2)  # let the socket buffers fill; there is no event for it
            assert (await client.post(f"{session}/stop")).json() == {"stopped": True}
            with trio.fail_after(5):
                await upstream.requests[-1].closed.wait()
            assert get_terminal_reason(await response.read_remaining_frames()) == "stopped"
        assert get_terminal_reason(await post_message(client, session, "again")) == "complete"


async def test_log_suggests_asyncio_agent_for_an_unwrapped_framework(servers):
    server, _ = servers
    async with open_http_client(server) as client:
        assert (
            get_terminal_reason(
                await post_message(client, await create_session_path(client), "bare")
            )
            == "agent_error"
        )
    assert "wrap it in trioflux.asyncio_agent" in server.log, server.log


async def use_timeout():
    async with asyncio.timeout(1):
        pass


async def use_task_group():
    async with asyncio.TaskGroup():
        pass


async def use_library_that_wraps_errors():
    try:
        await asyncio.sleep(0.01)
    except RuntimeError as error:
        raise ConnectionError("Connection error.") from error


@pytest.mark.parametrize(
    "use_asyncio",
    [
        lambda: asyncio.sleep(0),
        lambda: asyncio.sleep(0.01),
        lambda: asyncio.to_thread(print),
        lambda: asyncio.Event().wait(),
        use_timeout,
        use_task_group,
        use_library_that_wraps_errors,
    ],
)
async def test_log_suggests_asyncio_agent_for_unwrapped_asyncio_calls(use_asyncio, caplog):
    assert (await run_single_turn(lambda turn: use_asyncio())).reason == "agent_error"
    assert "wrap it in trioflux.asyncio_agent" in caplog.text
