"""The adapters with the real frameworks, against a scripted model server."""

import asyncio
from contextlib import asynccontextmanager

import attrs
import pytest
import trio

import trioflux
from support.docs import read_code_blocks
from support.turns import read_turn, run_single_turn, send_message
from support.upstream import (
    INPUT_TOKENS,
    Call,
    Finish,
    Headers,
    Think,
    ThreadSafeEvent,
    open_model_server,
)
from trioflux.agents.frameworks import from_langgraph, from_pydantic_ai

pytestmark = pytest.mark.frameworks

# The frameworks never close their HTTP clients, so a pooled socket would warn in a later test.
NO_KEEP_ALIVE = {"Connection": "close"}


@attrs.define
class Shop:
    runs: list = attrs.Factory(list)
    started: ThreadSafeEvent = attrs.Factory(ThreadSafeEvent)
    released: ThreadSafeEvent = attrs.Factory(ThreadSafeEvent)

    def build_tools(self, confirm=lambda: True):
        async def look_up(order: str) -> str:
            """Look up an order."""
            self.started.set()
            while order == "slow" and not self.released.is_set():
                await asyncio.sleep(0.005)
            self.runs.append(order)
            return "delivered"

        async def refund(amount: int) -> str:
            """Refund an amount."""
            if not confirm():
                return "cancelled"
            self.runs.append(amount)
            return f"refunded {amount}"

        return look_up, refund


def build_chat_model(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model="m", base_url=url, api_key="none", stream_usage=True, default_headers=NO_KEEP_ALIVE
    )


def build_pydantic_ai(url, shop, **options):
    import pydantic_ai as ai
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def get_selection() -> str:
        raise ai.CallDeferred

    look_up, refund = shop.build_tools()
    client = AsyncOpenAI(base_url=url, api_key="none", default_headers=NO_KEEP_ALIVE)
    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    tools = [look_up, ai.Tool(refund, requires_approval=True), get_selection]
    return from_pydantic_ai(ai.Agent(model, system_prompt="Be brief.", tools=tools, **options))


def build_middleware_graph(url, shop):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    middleware = [HumanInTheLoopMiddleware({"refund": True})]
    model, tools = build_chat_model(url), shop.build_tools()
    return create_agent(model, tools, system_prompt="Be brief.", middleware=middleware)


def build_middleware(url, shop):
    return from_langgraph(build_middleware_graph(url, shop))


def build_subgraph(url, shop):
    from langgraph.graph import START, MessagesState, StateGraph

    graph = StateGraph(MessagesState).add_node("shop", build_middleware_graph(url, shop))
    return from_langgraph(graph.add_edge(START, "shop").compile())


def build_tool_interrupt(url, shop):
    from langchain.agents import create_agent
    from langgraph.types import interrupt

    tools = shop.build_tools(lambda: interrupt("Refund?"))
    return from_langgraph(create_agent(build_chat_model(url), tools))


def build_breakpoint(url, shop):
    from langchain.agents import create_agent

    model = build_chat_model(url)
    return from_langgraph(create_agent(model, shop.build_tools(), interrupt_before=["tools"]))


FULL_BUILDERS = [build_pydantic_ai, build_middleware, build_subgraph]
each_adapter = pytest.mark.parametrize("build_agent", FULL_BUILDERS)


@attrs.frozen
class Chat:
    session: trioflux.Session
    upstream: object
    shop: Shop
    runtime: trioflux.Runtime

    async def send(self, content="hi", *attachment_ids):
        return await send_message(self.session, content, *attachment_ids)

    async def decide(self, previous, *arguments, **fields):
        interrupt_id = previous.ending.payload["interrupt_id"]
        stream = self.session.resume(interrupt_id, *arguments, **fields)
        return await read_turn(self.session, stream)

    @property
    def prompt(self):
        messages = self.upstream.requests[-1].json["messages"]
        return [(message["role"], message["content"] or "") for message in messages]


@asynccontextmanager
async def open_chat(build_agent, *replies, **options):
    async with open_model_server(*replies) as upstream:
        agent = build_agent(upstream.url, shop := Shop(), **options)
        async with trioflux.open_runtime(agent) as runtime:
            yield Chat(await runtime.create_session(), upstream, shop, runtime)


def get_statuses(result):
    return {m.tool_call_id: m.status for m in result.messages if m.role == "tool"}


def build_refunds(*amounts):
    return [Call("refund", {"amount": amount}, f"r{amount}") for amount in amounts]


@each_adapter
async def test_a_tool_loop_is_streamed_metered_and_sent_back_as_history(build_agent):
    first_reply = ["Checking.", Call("look_up", {"order": "7"}, "c1")]
    async with open_chat(build_agent, first_reply, ["It", " came."]) as chat:
        result = await chat.send("Where?")
        expected_types = ["content", "turn.tool_call", "turn.tool_result", "content", "content"]
        assert [frame.type for frame in result.frames] == [*expected_types, "done"]
        usage = result.ending.payload["usage"]
        assert (usage["input_tokens"], usage["complete"]) == (2 * INPUT_TOKENS, True)
        assert (await chat.send("Thanks")).text == "It came."
        assert chat.prompt == [
            ("system", "Be brief."),
            ("user", "Where?"),
            ("assistant", "Checking."),
            ("tool", "delivered"),
            ("assistant", "It came."),
            ("user", "Thanks"),
        ]
        assert chat.shop.runs == ["7"]


@each_adapter
async def test_each_call_of_a_step_gets_its_own_decision(build_agent):
    calls = [Call("look_up", {"order": "7"}, "c1"), *build_refunds(1, 2, 3)]
    async with open_chat(build_agent, ["Checking.", *calls], "Done.") as chat:
        result = await chat.send()
        for call_id, *decision in [
            ("r1", "approve", {"amount": 9}),
            ("r2", "reject"),
            ("r3", "approve"),
        ]:
            assert result.ending.payload["tool_call"]["id"] == call_id
            result = await chat.decide(result, *decision)
        assert (result.text, result.reason) == ("Done.", "complete")
        assert sorted(map(str, chat.shop.runs)) == ["3", "7", "9"]
        assert get_statuses(result) == {"c1": "ok", "r1": "ok", "r2": "rejected", "r3": "ok"}
        assert [role for role, _ in chat.prompt].count("tool") == 4
        assert len(chat.upstream.requests) == 2


@each_adapter
@pytest.mark.parametrize(
    ("finish_reason", "expected_reason"),
    [("length", "length"), ("content_filter", "upstream_error")],
)
async def test_an_incomplete_reply_is_reported(build_agent, finish_reason, expected_reason):
    async with open_chat(build_agent, ["Once", Finish(finish_reason)]) as chat:
        assert (await chat.send()).reason == expected_reason


@each_adapter
async def test_a_new_message_replaces_a_decision(build_agent):
    async with open_chat(build_agent, build_refunds(1, 2), "Fine.") as chat:
        assert (await chat.send()).reason == "interrupt"
        result = await chat.send("Never mind")
        assert (result.text, chat.shop.runs) == ("Fine.", [])
        assert set(get_statuses(result).values()) <= {"not_run", "rejected"}
        assert [role for role, _ in chat.prompt[-3:]] == ["tool", "tool", "user"]


@each_adapter
async def test_a_stop_cancels_a_tool_and_closes_the_model_socket(build_agent):
    replies = Call("look_up", {"order": "slow"}, "c1"), ["Well", ThreadSafeEvent()], "Again."
    async with open_chat(build_agent, *replies) as chat:
        for _ in range(2):
            async with chat.session.stream("hi") as reader:
                await anext(aiter(reader))
                await chat.shop.started.wait()
                await chat.session.stop()
        with trio.fail_after(10):
            await chat.upstream.requests[1].closed.wait()
        result = await chat.send()
        assert (result.text, get_statuses(result)) == ("Again.", {"c1": "unknown"})
        assert chat.prompt[-2] == ("assistant", "Well") and not chat.shop.runs


@each_adapter
async def test_a_steering_message_reaches_the_model(build_agent):
    def reply(request):
        return f"Saw {request.json['messages'][-1]['content']}"

    async with open_chat(build_agent, Call("look_up", {"order": "slow"}, "c1"), reply) as chat:
        async with chat.session.stream("hi") as reader:
            await chat.shop.started.wait()
            async with chat.session.stream("this", if_busy="steer"):
                chat.shop.released.set()
            frames = [frame async for frame in reader]
        assert [frame.payload for frame in frames if frame.type == "content"] == ["Saw this"]


@pytest.mark.parametrize("build_agent", [build_pydantic_ai, build_middleware])
async def test_an_uploaded_image_reaches_the_model(build_agent):
    async with open_chat(build_agent) as chat:
        file = await chat.runtime.files.upload(b"png", name="a.png", media_type="image/png")
        await chat.send("See", file.id)
        assert chat.prompt[-1][1][1]["image_url"]["url"] == "data:image/png;base64,cG5n"
        assert (await chat.send("See", "opaque")).ending.type == "error"


@pytest.mark.parametrize("build_agent", [build_tool_interrupt, build_breakpoint])
@pytest.mark.parametrize(
    ("decision", "expected_runs", "expected_reason", "expected_status"),
    [
        (["approve"], [1], "complete", "ok"),
        (["reject"], [], "complete", "rejected"),
        (["approve", {"amount": 9}], [], "agent_error", "not_run"),
    ],
)
async def test_other_langgraph_interrupts_are_approvals(
    build_agent, decision, expected_runs, expected_reason, expected_status
):
    async with open_chat(build_agent, build_refunds(1), "Done.") as chat:
        result = await chat.decide(await chat.send(), *decision)
        assert (chat.shop.runs, result.reason) == (expected_runs, expected_reason)
        assert get_statuses(result) == {"r1": expected_status}


async def test_interrupts_in_parallel_tools_are_attributed_to_their_calls():
    calls = [Call("look_up", {"order": "7"}, "c1"), *build_refunds(1, 2)]
    async with open_chat(build_tool_interrupt, calls, "Done.") as chat:
        result = await chat.send()
        assert result.payloads("custom") == [{"interrupt": "Refund?"}]
        while result.reason == "interrupt":
            is_second = result.ending.payload["tool_call"]["id"] == "r2"
            result = await chat.decide(result, "approve" if is_second else "reject")
        assert (result.text, chat.shop.runs) == ("Done.", ["7", 2])
        assert get_statuses(result) == {"c1": "ok", "r1": "rejected", "r2": "ok"}


async def test_a_node_gets_answers_and_keeps_its_state_across_interrupts():
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import interrupt

    class State(MessagesState):
        draft: str

    def review(state):
        text = f"{state['draft']} {interrupt('Name?')} {interrupt('Sure?')}"
        blocks = [{"type": "reasoning", "reasoning": "Hmm"}, {"type": "text", "text": text}]
        return {"messages": [AIMessage(content_blocks=blocks)]}

    graph = StateGraph(State).add_sequence([("write", lambda _: {"draft": "Dear"}), review])
    agent = from_langgraph(graph.add_edge(START, "write").compile())
    async with open_chat(lambda *_: agent) as chat:
        result = await chat.send()
        assert result.ending.payload["tool_call"]["arguments"] == {"value": "Name?"}
        assert await chat.session.get_state() == {}
        result = await chat.decide(await chat.decide(result, "approve", {"value": "Ann"}), "reject")
        assert (result.text, result.payloads("reasoning")) == ("Dear Ann False", ["Hmm"])


async def test_pydantic_ai_streams_reasoning_and_defers_a_call_to_the_client():
    replies = [Think("Hmm"), *build_refunds(1), Call("get_selection", {}, "c1")], "Done."
    async with open_chat(build_pydantic_ai, *replies) as chat:
        result = await chat.send()
        assert result.payloads("reasoning") == ["Hmm"]
        result = await chat.decide(result, "approve")
        assert result.ending.payload["kind"] == "client_tool"
        assert (await chat.decide(result, result="some text")).text == "Done."
        assert chat.prompt[-2:] == [("tool", "refunded 1"), ("tool", "some text")]


async def test_pydantic_ai_retries_bad_arguments_and_sends_structured_output_as_json():
    replies = Call("look_up", '{"order": ', "c1"), Call("final_result", {"response": [1]}, "c2")
    async with open_chat(build_pydantic_ai, *replies, output_type=list[int]) as chat:
        result = await chat.send()
        assert (result.text, get_statuses(result)) == ("[1]", {"c1": "error", "c2": "ok"})
        assert (await chat.send()).text == "[1]"


@pytest.mark.parametrize("adapt", [from_langgraph, from_pydantic_ai])
def test_a_wrong_argument_is_refused(adapt):
    with pytest.raises(trioflux.ConfigError, match="expects"):
        adapt("agent")


@pytest.mark.parametrize("index", range(2))
async def test_the_documented_examples_run(index, monkeypatch):
    steps = Call("get_weather", {"city": "Oslo"}), "Sunny."
    async with open_model_server(*([Headers(NO_KEEP_ALIVE), step] for step in steps)) as upstream:
        monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        exec(read_code_blocks("docs/frameworks.md", "python")[index], namespace := {})
        result = await run_single_turn(namespace["agent"])
    assert result.text == "Sunny."
    assert upstream.requests[-1].json["messages"][-1]["content"] == "Sunny in Oslo"
