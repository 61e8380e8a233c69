"""A model's answer as frames, history and usage."""

import time

import httpx
import pytest
import trio
import trio.testing

import trioflux
from support.observation import wait_until
from support.turns import open_test_session, run_single_turn, send_message
from support.upstream import (
    Call,
    Disconnect,
    Error,
    Finish,
    Headers,
    Think,
    ThreadSafeEvent,
    encode_openai_chunk,
    open_model_server,
)
from trioflux import Message
from trioflux.agents import ModelAgent, tool
from trioflux.models import AnthropicModel, OpenAIModel


@tool
async def ping() -> str:
    return "pong"


async def test_an_answer_gives_reasoning_content_and_usage(api):
    async with open_test_session([Think("hm"), "Hello", " 世界\u2028"], api=api) as harness:
        result = await harness.send_message()
    assert [(frame.type, frame.payload) for frame in result.frames[:-1]] == [
        ("reasoning", "hm"),
        ("content", "Hello"),
        ("content", " 世界\u2028"),
    ]
    usage = {"input_tokens": 10, "output_tokens": 3, "complete": True}
    assert result.ending.payload == {"reason": "complete", "usage": usage}
    assert [(m.content, m.reasoning) for m in result.messages] == [
        ("hi", ""),
        ("Hello 世界\u2028", "hm"),
    ]


async def test_tokens_are_forwarded_immediately(api):
    release_events = [ThreadSafeEvent() for _ in range(3)]
    script = [
        step for n, release_event in enumerate(release_events) for step in (str(n), release_event)
    ]
    async with (
        open_test_session(script, api=api) as harness,
        harness.session.stream("hi") as frames,
    ):
        for n, release_event in enumerate(release_events):
            assert (await anext(frames)).payload == str(n)
            release_event.set()


async def test_custom_agent_streams_model():
    async with open_model_server("one", ["two", Finish("length")]) as upstream:
        model = OpenAIModel("m", base_url=upstream.url)

        async def agent(turn):
            await model.stream(turn, system="Be brief.")

        async with trioflux.open_runtime(agent) as runtime:
            session = await runtime.create_session()
            results = [await send_message(session, "first"), await send_message(session, "second")]
    assert [(r.text, r.reason) for r in results] == [("one", "complete"), ("two", "length")]
    assert upstream.requests[1].json["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "first"},
        {"role": "assistant", "content": "one"},
        {"role": "user", "content": "second"},
    ]


async def test_quiet_call_and_text_callback():
    async with open_model_server([Think("hm"), "a", "b"]) as upstream:
        model = OpenAIModel("m", base_url=upstream.url)

        async def agent(turn):
            reply = await model.stream(turn, [Message("user", "aside")], quiet=True)
            await turn.emit(f"[{reply.text}]")
            await model.stream(turn, on_text=lambda text: turn.emit(text.upper()))

        result = await run_single_turn(agent)
    assert (result.text, result.payloads("reasoning")) == ("[ab]AB", ["hm"])
    assert result.ending.payload["usage"]["input_tokens"] == 20


async def test_usage_adds_up_over_steps(api):
    async with open_test_session([Call("ping")], ["a", "b"], api=api, tools=[ping]) as harness:
        usage = (await harness.send_message()).ending.payload["usage"]
    assert usage == {"input_tokens": 20, "output_tokens": 3, "complete": True}


@pytest.mark.parametrize(("api", "known_input"), [(OpenAIModel, 10), (AnthropicModel, 20)])
async def test_a_stopped_turn_reports_the_usage_that_is_known(api, known_input):
    async with (
        open_test_session(
            [Call("ping")], ["a", ThreadSafeEvent()], api=api, tools=[ping]
        ) as harness,
        harness.session.stream("hi") as frames,
    ):
        async for frame in frames:
            if frame.type == "content":
                await harness.session.stop()
    usage = {"input_tokens": known_input, "output_tokens": 1, "complete": False}
    assert frame.payload == {"reason": "stopped", "usage": usage}


async def test_usage_that_was_never_sent_is_not_zero():
    async with open_test_session(encode_openai_chunk("stop", content="a")) as harness:
        usage = (await harness.send_message()).ending.payload["usage"]
    assert usage == {"input_tokens": None, "output_tokens": None, "complete": False}


@pytest.mark.parametrize(
    ("ending", "expected_text"),
    [
        (Disconnect(), "ended prematurely"),
        (b"", "ended prematurely"),
        (Error("too hot"), "too hot"),
    ],
)
async def test_a_failure_in_mid_answer_keeps_the_text(api, ending, expected_text):
    async with open_test_session(
        ["so ", "far", ending], api=api, model={"max_retries": 0}
    ) as harness:
        result = await harness.send_message()
    assert (result.text, result.reason) == ("so far", "upstream_error")
    assert expected_text in result.ending.payload["message"]
    assert (result.messages[-1].content, len(harness.upstream.requests)) == ("so far", 1)


async def test_response_left_open_after_last_event():
    async with open_test_session(
        [encode_openai_chunk("stop", content="a"), b"data: [DONE]\n\n", ThreadSafeEvent()]
    ) as harness:
        assert (await harness.send_message()).reason == "complete"
        await harness.upstream.requests[0].closed.wait()


async def test_keep_alives_do_not_reset_idle_timeout(api, mock_clock):
    def script(request):
        yield "a"
        yield release_event
        for _ in range(1000):
            yield b": keep-alive\n\nevent: ping\ndata: {}\n\n"
            mock_clock.jump(0.1)

    release_event = ThreadSafeEvent()
    async with open_test_session(
        script, api=api, model={"idle_seconds": 5, "max_retries": 0}
    ) as harness:
        async with harness.session.stream("hi") as frames:
            assert (await anext(frames)).payload == "a"
            release_event.set()
            [error] = [frame async for frame in frames]
        await harness.upstream.requests[0].closed.wait()
    assert "sent no event for 5 seconds" in error.payload["message"]


async def test_backpressure_suspends_idle_timeout(mock_clock):
    async def consume_slowly(text):
        mock_clock.jump(10)
        await trio.testing.wait_all_tasks_blocked()

    async with open_model_server(["a", "b"]) as upstream:
        model = OpenAIModel("m", base_url=upstream.url, idle_seconds=5)

        async def agent(turn):
            await turn.emit((await model.stream(turn, on_text=consume_slowly)).text)

        assert (await run_single_turn(agent)).text == "ab"


@pytest.mark.parametrize(
    ("limits", "script"),
    [
        ({"max_event_bytes": 1000}, ["a", "x" * 2000]),
        ({"max_turn_bytes": 1000}, ["a", Call("ping", {"text": "x" * 2000})]),
    ],
)
async def test_model_output_is_limited(api, limits, script):
    async with open_test_session([script[0], 0.05, script[1]], api=api, limits=limits) as harness:
        result = await harness.send_message()
    assert (result.text, result.reason) == ("a", "upstream_error")
    assert "exceeds a limit" in result.ending.payload["message"]


async def test_custom_client_is_used_and_not_closed():
    async with (
        open_model_server([Headers(gzip=True), "a", 0.2, "b"]) as upstream,
        httpx.AsyncClient(headers={"x-team": "blue"}, timeout=0.05) as client,
    ):
        result = await run_single_turn(
            ModelAgent(OpenAIModel("m", base_url=upstream.url, client=client))
        )
        assert not client.is_closed
    assert (result.text, upstream.requests[0].headers["x-team"]) == ("ab", "blue")


async def test_paused_reply_is_continued():
    async with open_test_session(["a", Finish("pause_turn")], "b", api=AnthropicModel) as harness:
        result = await harness.send_message()
    assert (result.text, result.reason, harness.last_prompt_messages[-1]["role"]) == (
        "ab",
        "complete",
        "assistant",
    )


async def test_throttled_streams_lose_no_tokens(monkeypatch):
    monkeypatch.setattr("trioflux.tasks.read_throttle.process_time", time.monotonic)  # 100% CPU
    release_event, texts = ThreadSafeEvent(), []

    def script(request):
        yield "first"
        while not release_event.is_set():
            yield from (".", 0.02)
        yield "last"

    async def run_turn(runtime):
        texts.append((await send_message(await runtime.create_session())).text)

    async with open_test_session(script) as harness, trio.open_nursery() as nursery:
        for _ in range(60):
            nursery.start_soon(run_turn, harness.runtime)
        await wait_until(lambda: harness.runtime.statistics().paced)
        requests = harness.upstream.requests
        expected_count = sum(request.tokens_sent for request in requests) + 300
        await wait_until(lambda: sum(r.tokens_sent for r in requests) > expected_count)
        release_event.set()
    sent = sorted(request.tokens_sent for request in harness.upstream.requests)
    assert sorted(texts, key=len) == [f"first{'.' * (count - 2)}last" for count in sent]
