"""Conversations that exceed the context window."""

import json

import pytest

from support.turns import open_test_session, read_turn
from support.upstream import Error, HttpResponse, Think
from trioflux import Message, ToolCall
from trioflux.models import AnthropicModel

OVERFLOWS = {
    "OpenAI": HttpResponse(
        400, {"error": {"message": "Too long.", "code": "context_length_exceeded"}}
    ),
    "vLLM": HttpResponse(400, "This model's maximum context length is 4096 tokens."),
    "llama.cpp": HttpResponse(
        400, "request (5000 tokens) exceeds the available context size (2048)"
    ),
    "Anthropic": HttpResponse(400, "prompt is too long: 210000 tokens > 200000 maximum"),
    "Gemini": HttpResponse(
        400, [{"error": {"message": "exceeds the maximum number of tokens allowed"}}]
    ),
    "a rate limit": HttpResponse(429, "Request too large for m on tokens per min (TPM)"),
    "a proxy": HttpResponse(413, b"<html>Too large</html>"),
    "after a 200": Error("the request exceeds the context window"),
}


def build_history(count):
    return [
        message
        for n in range(count)
        for message in (
            Message("user", f"question {n}"),
            Message("assistant", "", tool_calls=(ToolCall(f"c{n}", "f"),)),
            Message("tool", "result", tool_call_id=f"c{n}", name="f"),
            Message("assistant", f"answer {n}"),
        )
    ]


def limit_context(size, overflow=OVERFLOWS["vLLM"], answer="ok"):
    return lambda request: overflow if len(json.dumps(request.json["messages"])) > size else answer


@pytest.mark.parametrize("provider", OVERFLOWS)
async def test_oldest_turns_are_dropped_only_from_request(provider):
    async with open_test_session(
        limit_context(1500, OVERFLOWS[provider]), history=build_history(10), system="S"
    ) as harness:
        result = await harness.send_message("new")
    dropped = result.ending.payload["dropped_turns"]
    assert (result.text, len(result.messages)) == ("ok", 42)
    assert 0 < dropped < 8
    assert [m["content"] for m in harness.last_prompt_messages[:2]] == ["S", f"question {dropped}"]
    assert len(harness.last_prompt_messages) == 2 + 4 * (10 - dropped)


async def test_truncation_takes_few_retries_and_is_cached():
    async with open_test_session(limit_context(10_000), history=build_history(1000)) as harness:
        first = await harness.send_message()
        request_count = len(harness.upstream.requests)
        second = await harness.send_message()
    assert (request_count <= 10, len(harness.upstream.requests)) == (True, request_count + 1)
    assert first.ending.payload["dropped_turns"] == second.ending.payload["dropped_turns"]


async def test_rewind_invalidates_cached_truncation():
    async with open_test_session(limit_context(1500), history=build_history(10)) as harness:
        messages = (await harness.send_message()).messages
        stream = harness.session.stream("again", rewind_to=messages[8].id)
        result = await read_turn(harness.session, stream)
    assert ("dropped_turns" in result.ending.payload, len(harness.last_prompt_messages)) == (
        False,
        9,
    )


async def test_truncation_removes_invalidated_thinking():
    answer = [Think("hm"), "ok"]
    async with open_test_session(limit_context(800, answer=answer), api=AnthropicModel) as harness:
        while "dropped_turns" not in (await harness.send_message()).ending.payload:
            pass
        assert len(harness.last_prompt_messages) > 1
        assert "thinking" not in json.dumps(harness.last_prompt_messages)
        await harness.send_message()
    assert harness.last_prompt_messages[-2]["content"][0]["type"] == "thinking"


async def test_oversized_message_does_not_truncate_later_turns():
    async with open_test_session(limit_context(1500), history=build_history(3)) as harness:
        refused = await harness.send_message("x" * 2000)
        later = await harness.send_message("short")
    assert "does not fit in the model's context" in refused.ending.payload["message"]
    assert ("dropped_turns" in later.ending.payload, len(harness.last_prompt_messages)) == (
        False,
        13,
    )
    assert "x" * 2000 in [message.content for message in later.messages]


UNKNOWN_WORDING = HttpResponse(400, "Die Anfrage ist zu lang.")


async def test_an_unknown_wording_truncates_and_is_cached():
    reply = limit_context(3500, UNKNOWN_WORDING)
    async with open_test_session(reply, history=build_history(20)) as harness:
        first = await harness.send_message()
        request_count = len(harness.upstream.requests)
        second = await harness.send_message()
    assert (first.text, len(harness.upstream.requests)) == ("ok", request_count + 1)
    assert 0 < first.ending.payload["dropped_turns"] == second.ending.payload["dropped_turns"] < 20


@pytest.mark.parametrize(
    "failures",
    [
        [UNKNOWN_WORDING],
        [UNKNOWN_WORDING, UNKNOWN_WORDING, HttpResponse(503)],
        [HttpResponse(429, "Too many tokens per minute; try again later.")],
    ],
)
async def test_a_temporary_error_drops_no_history(failures):
    options = {"history": build_history(20), "model": {"max_retries": 0}}
    async with open_test_session(*failures, "ok", **options) as harness:
        results = [await harness.send_message(), await harness.send_message()]
    assert not any("dropped_turns" in result.ending.payload for result in results)
    assert (results[1].text, harness.last_prompt_messages[0]["content"]) == ("ok", "question 0")


async def test_an_unknown_wording_does_not_truncate_a_length_that_has_worked():
    async with open_test_session("ok", UNKNOWN_WORDING, history=build_history(20)) as harness:
        await harness.send_message("long " * 100)
        session = await harness.runtime.create_session(history=build_history(20))
        result = await read_turn(session, session.stream("short"))
    assert (result.reason, len(harness.upstream.requests)) == ("upstream_error", 2)
