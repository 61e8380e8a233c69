"""Schemas, documents, caching, and the changes that follow a server's rejection."""

import json

import pytest
from pydantic import BaseModel, Field

from support.turns import open_test_session, read_turn, run_single_turn
from support.upstream import (
    Call,
    Headers,
    HttpResponse,
    Think,
    encode_openai_chunk,
    open_model_server,
)
from trioflux import ConfigError, McpServer, Message, tool
from trioflux.cli.agent_options import build_agent
from trioflux.models import AnthropicModel, Document, OpenAIModel, OpenAIResponsesModel
from trioflux.models.wire.schemas import build_strict_schema, normalize_schema

APIS = [OpenAIModel, OpenAIResponsesModel, AnthropicModel]
NUMBER, STRING = {"type": "number"}, {"type": "string"}


class Score(BaseModel):
    value: int = Field(0, ge=0)


@tool
async def move(point: tuple[float, float] = (0, 0)) -> str:
    return "moved"


@pytest.mark.parametrize("api", APIS)
async def test_tuple_parameters_have_items(api):
    async with open_test_session(api=api, tools=[move]) as harness:
        await harness.send_message()
    tools = json.dumps(harness.upstream.requests[0].json["tools"])
    assert "prefixItems" not in tools
    assert '"items": {"type": "number"}' in tools


def test_schemas_are_normalized():
    assert normalize_schema({"type": "object"}) == {"type": "object", "properties": {}}
    properties = {"prefixItems": {"type": "array", "prefixItems": [NUMBER, STRING]}}
    schema = {"$ref": "#/$defs/A", "$defs": {"A": {"type": "object", "properties": properties}}}
    assert normalize_schema(schema)["properties"]["prefixItems"]["items"] == {
        "anyOf": [NUMBER, STRING]
    }
    union = normalize_schema({"anyOf": [{"properties": {name: NUMBER}} for name in "ab"]})
    assert ("anyOf" in union, union["properties"]) == (False, {"a": NUMBER, "b": NUMBER})


@pytest.mark.parametrize("value", [{}, {"type": "object", "additionalProperties": NUMBER}])
def test_free_form_values_have_no_strict_schema(value):
    assert build_strict_schema({"type": "object", "properties": {"a": value}}) is None


async def get_typed_requests(api, *rejections):
    async with open_model_server(*rejections, '{"value": 3}') as upstream:

        async def agent(turn):
            reply = await api("m", base_url=upstream.url).stream(turn, output_type=Score)
            assert reply.output == Score(value=3)

        assert (await run_single_turn(agent)).reason == "complete"
    return [request.json for request in upstream.requests]


@pytest.mark.parametrize(
    ("api", "field", "subfield"),
    [
        (OpenAIModel, "response_format", "json_schema"),
        (OpenAIResponsesModel, "text", "format"),
        (AnthropicModel, "output_config", "format"),
    ],
)
async def test_output_schema_is_strict(api, field, subfield):
    [request] = await get_typed_requests(api)
    schema = request[field][subfield]["schema"]
    assert (schema["additionalProperties"], schema["required"]) == (False, ["value"])
    assert "minimum" not in schema["properties"]["value"]


@pytest.mark.parametrize("api", [OpenAIModel, AnthropicModel])
async def test_rejected_output_schema_moves_to_the_system_prompt(api):
    _, request = await get_typed_requests(api, HttpResponse(400, "json_schema is not supported"))
    assert "json_schema" not in json.dumps(request)
    assert '"value"' in (request.get("system") or request["messages"][0]["content"])


@pytest.mark.parametrize(
    ("api", "expected_type"),
    [(OpenAIModel, "file"), (OpenAIResponsesModel, "input_file"), (AnthropicModel, "document")],
)
async def test_documents(api, expected_type):
    async def load_document(id, turn):
        return Document(b"%PDF", "application/pdf", "a.pdf")

    async with open_test_session(api=api, attachments=load_document) as harness:
        await harness.send_message("Read this.", "a")
    request = harness.upstream.requests[0].json
    part = (request.get("input") or request["messages"])[0]["content"][0]
    assert part["type"] == expected_type
    assert "JVBERg==" in json.dumps(part)


async def test_anthropic_caching_and_max_tokens_with_fallbacks():
    rejections = [
        HttpResponse(400, "max_tokens: 32000 > 8192, which is the maximum allowed"),
        *[HttpResponse(400, "cache_control: Extra inputs are not permitted")] * 2,
    ]
    async with open_test_session(*rejections, "ok", api=AnthropicModel) as harness:
        assert (await harness.send_message()).text == "ok"
    first, second, third, fourth = [request.json for request in harness.upstream.requests]
    assert (first["max_tokens"], second["max_tokens"]) == (32000, 8192)
    assert first["cache_control"] == {"type": "ephemeral"}
    assert third["messages"][-1]["content"][-1]["cache_control"] == {"type": "ephemeral"}
    assert "cache_control" not in json.dumps(fourth)


async def test_rejected_max_tokens_is_renamed():
    def reject_max_tokens(request):
        message = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        return HttpResponse(400, message) if "max_tokens" in request.json else "a"

    async with open_test_session(reject_max_tokens, model={"extra": {"max_tokens": 9}}) as harness:
        assert [(await harness.send_message()).text for _ in range(2)] == ["a", "a"]
    limits = [request.json.get("max_completion_tokens") for request in harness.upstream.requests]
    assert limits == [None, 9, 9]


async def test_deepseek_gets_reasoning_of_turns_without_calls():
    history = [Message("user", "a"), Message("assistant", "b")]
    async with open_test_session([Think("hm"), "c"], tools=[move], history=history) as harness:
        for _ in range(2):
            await harness.send_message()
    assert [m["reasoning_content"] for m in harness.last_prompt_messages[1::2]] == ["", "hm"]


async def test_reasoning_is_added_when_a_gateway_requires_it():
    history = [Message("user", "a"), Message("assistant", "b")]
    rejection = HttpResponse(400, "The `reasoning_content` in thinking mode must be passed back")
    async with open_test_session(rejection, "c", tools=[move], history=history) as harness:
        assert (await harness.send_message()).text == "c"
    assert harness.last_prompt_messages[1]["reasoning_content"] == ""


async def test_thinking_blocks_are_sent_back_and_blank_text_is_not():
    blocks = [{"type": "thinking", "thinking": "hm", "signature": "s"}]
    step = [encode_openai_chunk(thinking_blocks=blocks), "\n\n", Call("move"), b"data: [DONE]\n\n"]
    async with open_test_session(step, "ok", tools=[move]) as harness:
        await harness.send_message()
    message = harness.last_prompt_messages[1]
    assert (message["content"], message["thinking_blocks"]) == (None, blocks)


async def test_folded_response_headers():
    async with open_test_session([Headers({"x-note": "a\r\n b\r\n\tc"}), "ok"]) as harness:
        assert (await harness.send_message()).text == "ok"


def test_mcp_prefixes_must_match_the_servers():
    options = {"model": "m", "base_url": "http://model.invalid/v1", "mcp": ["first", "second"]}
    with pytest.raises(ConfigError, match="1 --mcp-prefix and 2 --mcp"):
        build_agent(**options, mcp_prefix=["a_"])


def test_mcp_prefixes_are_assigned_in_order(monkeypatch):
    received = []

    def create_server(address, prefix):
        received.append((address, prefix))
        return McpServer(address, prefix=prefix)

    monkeypatch.setattr("trioflux.cli.agent_options.McpServer", create_server)
    build_agent(model="m", base_url="http://model.invalid", mcp=["a", "b"], mcp_prefix=["", "b_"])
    assert received == [("a", ""), ("b", "b_")]


@pytest.mark.parametrize("api", APIS)
async def test_callers_response_format_is_sent(api):
    schema = {"type": "object", "properties": {"city": STRING}}
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    async with open_test_session(api=api) as harness:
        session = harness.session
        await read_turn(
            session, session.stream("hi", sampling={"response_format": response_format})
        )
    request = harness.upstream.requests[0].json
    [field] = request.keys() & {"response_format", "text", "output_config", "output_format"}
    assert '"city"' in json.dumps(request[field])
