"""Requests to the Responses API, and its stream variants."""

import pytest
from openai.types.responses import ResponseInputParam
from pydantic import TypeAdapter

from support.decoding import decode_pieces
from support.turns import open_test_session
from support.upstream import Call, Finish, HttpResponse, Think, encode_responses_event
from trioflux import OpenAIResponsesModel, ToolCall, tool
from trioflux.cli.agent_options import build_agent
from trioflux.models.responses.decoder import ResponsesDecoder

TOOL_STEP = [Think("hm"), "Wait.", Call("ping", id="a")]


@tool
async def ping() -> str:
    return "pong"


def open_session(*replies, **options):
    return open_test_session(*replies, api=OpenAIResponsesModel, tools=[ping], **options)


async def test_reasoning_and_phase_are_sent_back():
    async with open_session(TOOL_STEP, "ok", system="S") as harness:
        assert (await harness.send_message()).text == "Wait.ok"
    request = harness.upstream.requests[-1].json
    assert (request["store"], request["include"]) == (False, ["reasoning.encrypted_content"])
    assert (request["instructions"], request["tools"][0]["strict"]) == ("S", False)
    TypeAdapter(ResponseInputParam).validate_python(request["input"])
    _, reasoning, message, call, result = request["input"]
    assert (reasoning["encrypted_content"], reasoning["summary"]) == ("encrypted", [])
    assert (message["phase"], message["content"][0]["text"]) == ("final_answer", "Wait.")
    assert (call["id"], call["call_id"], call["arguments"]) == ("fc_a", "a", "{}")
    assert result == {"type": "function_call_output", "call_id": "a", "output": "pong"}


async def test_rejected_reasoning_is_omitted_with_the_item_ids():
    rejection = HttpResponse(400, "The encrypted content for item rs_1 could not be verified.")
    async with open_session(TOOL_STEP, rejection, "ok") as harness:
        assert (await harness.send_message()).reason == "complete"
    items = harness.upstream.requests[-1].json["input"]
    assert items[1] == {"role": "assistant", "content": "Wait.", "phase": "final_answer"}
    assert not any("id" in item for item in items)


async def test_model_without_reasoning():
    def reject_reasoning(request):
        if "include" in request.json:
            return HttpResponse(400, "Encrypted content is not supported with this model.")
        if "reasoning" in request.json:
            return HttpResponse(400, "Unsupported parameter: 'reasoning.summary'")
        return "a"

    async with open_session(reject_reasoning) as harness:
        assert [(await harness.send_message()).text for _ in range(2)] == ["a", "a"]
    assert len(harness.upstream.requests) == 4


async def test_chat_fields_are_translated():
    extra = {
        "max_completion_tokens": 99,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}},
        "tool_choice": {"type": "function", "function": {"name": "ping"}},
    }
    async with open_session(["a", Finish("max_output_tokens")], model={"extra": extra}) as harness:
        assert (await harness.send_message()).reason == "length"
    request = harness.upstream.requests[0].json
    assert request.keys() & extra.keys() == {"tool_choice"}
    assert request["max_output_tokens"] == 99
    assert request["reasoning"] == {"effort": "low", "summary": "auto"}
    assert request["text"] == {"format": {"type": "json_schema", "name": "n", "schema": {}}}
    assert request["tool_choice"] == {"type": "function", "name": "ping"}


@pytest.mark.parametrize(
    ("options", "expected_path"),
    [
        ({}, "/v1/responses"),
        ({"base_url": "https://API.openai.com/v1/"}, "/v1/responses"),
        ({"model_field": ["max_tokens=99"]}, "/v1/responses"),
        ({"model_field": ["seed=1"]}, "/v1/chat/completions"),
        ({"api": "openai"}, "/v1/chat/completions"),
        ({"base_url": "http://model.invalid/v1"}, "/v1/chat/completions"),
        ({"base_url": "http://model.invalid/v1", "api": "responses"}, "/v1/responses"),
    ],
)
def test_default_api(monkeypatch, options, expected_path):
    monkeypatch.setenv("OPENAI_API_KEY", "o-key")
    assert build_agent(model="m", **options).model.endpoint.url.path == expected_path


def test_output_that_arrives_only_in_the_last_event():
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "r"}]},
        {"type": "message", "content": [{"type": "output_text", "text": "a"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"x": 1}'},
    ]
    event = encode_responses_event("completed", response={"output": output})
    deltas, reply, _ = decode_pieces([event], ResponsesDecoder)
    assert deltas == [(True, "r"), (False, "a")]
    assert (reply.calls, reply.provider_state) == ((ToolCall("c", "f", {"x": 1}),), None)


@pytest.mark.parametrize(
    ("kind", "fields", "expected_text"),
    [
        ("failed", {"response": {"error": {"message": "boom"}}}, "boom"),
        (
            "incomplete",
            {"response": {"incomplete_details": {"reason": "content_filter"}}},
            "filter",
        ),
        ("output_item.added", {"item": {"type": "image_generation_call"}}, "image_generation"),
        ("in_progress", {}, "ended prematurely"),
    ],
)
def test_failures(kind, fields, expected_text):
    event = encode_responses_event(kind, **fields)
    assert expected_text in decode_pieces([event], ResponsesDecoder)[1]
