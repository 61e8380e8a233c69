"""What is sent to a model: keys, fields, history, signatures and attachments."""

import httpx
import pytest

import trioflux
from support.turns import open_test_session, read_turn, run_single_turn, send_message
from support.upstream import (
    Call,
    Error,
    HttpResponse,
    Think,
    encode_openai_chunk,
    open_model_server,
)
from trioflux import ConfigError, Message, TurnError
from trioflux.agents import ModelAgent, tool
from trioflux.models import AnthropicModel, Image, OpenAIModel

KEYS = {"OPENAI_API_KEY": "o-key", "DEEPSEEK_API_KEY": "d-key", "ANTHROPIC_API_KEY": "a-key"}
LATER_REPLY = (Think("later"), "ok")


@tool
async def ping() -> str:
    """Says pong."""
    return "pong"


@tool(needs_approval=True)
async def gated() -> str:
    return "done"


async def capture_request(api, **options):
    """The request, caught before it could leave the process."""
    requests = []

    def record_request(request):
        requests.append(request)
        return httpx.Response(402)

    async with httpx.AsyncClient(transport=httpx.MockTransport(record_request)) as client:
        await run_single_turn(ModelAgent(api("m", client=client, **options)))
    return requests[0]


@pytest.mark.parametrize(
    ("api", "base_url", "sent"),
    [
        (OpenAIModel, None, ["Bearer o-key"]),
        (OpenAIModel, "https://API.deepseek.com/v1", ["Bearer d-key"]),
        (AnthropicModel, None, ["a-key"]),
        (OpenAIModel, "http://api.openai.com/v1", []),
        (OpenAIModel, "https://api.openai.com.example.invalid/v1", []),
        (AnthropicModel, "https://example.invalid/api.anthropic.com/v1", []),
    ],
)
async def test_provider_key_is_sent_only_to_its_host(monkeypatch, api, base_url, sent):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    request = await capture_request(api, base_url=base_url)
    assert [value for value in request.headers.values() if "-key" in value] == sent


async def test_key_precedence(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "o-key")
    monkeypatch.setenv("TRIOFLUX_MODEL_KEY", "t-key\r\n")
    assert (await capture_request(OpenAIModel)).headers["authorization"] == "Bearer t-key"
    assert (
        (await capture_request(OpenAIModel, api_key="mine"))
        .headers["authorization"]
        .endswith("mine")
    )
    assert "authorization" not in (await capture_request(OpenAIModel, api_key="")).headers


@pytest.mark.parametrize("tail", ["/", "//", "/chat/completions", " \n"])
async def test_base_url_is_normalized(tail):
    request = await capture_request(OpenAIModel, base_url=f"HTTP://example.invalid/v1{tail}")
    assert request.url == "http://example.invalid/v1/chat/completions"


async def test_base_url_keeps_query_and_credentials():
    request = await capture_request(OpenAIModel, base_url="http://u:p@example.invalid/v1?version=1")
    assert request.url == "http://example.invalid/v1/chat/completions?version=1"
    assert request.headers["authorization"] == "Basic dTpw"


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"base_url": "localhost:8080/v1"}, "base URL"),
        ({"base_url": "http://host:port/v1"}, "base URL"),
        ({"api_key": "sec\nret"}, "key contains"),
        ({"headers": {"x-a": "sec\r\nret: 1"}}, "x-a"),
        ({"headers": {"Content-Length": "1"}}, "content-length"),
        ({"extra": {"stream": False}}, "'stream'"),
        ({"extra": {"n": 2}}, "'n'"),
        ({"extra": {"x": object()}}, "not JSON"),
        ({"idle_seconds": 0}, "idle_seconds"),
    ],
)
def test_invalid_options_raise_config_error(options, expected_text):
    with pytest.raises(ConfigError, match=expected_text) as caught:
        OpenAIModel("m", **options)
    assert "sec\n" not in caught.value.message


async def test_extra_fields_and_headers_pass_through(api):
    custom = {"type": "web_search"}
    extra = {
        "temperature": 0,
        "max_tokens": 9,
        "stream_options": None,
        "cache_control": None,
        "tools": [custom],
    }
    model = {"extra": extra, "headers": {"X-Title": "shop"}}
    async with open_test_session(api=api, model=model, tools=[ping]) as harness:
        await harness.send_message()
    [request] = harness.upstream.requests
    assert request.json.keys() == {"model", "stream", "messages", *extra} - {
        "stream_options",
        "cache_control",
    }
    assert (request.json["temperature"], request.json["max_tokens"]) == (0, 9)
    assert (request.json["tools"][0], len(request.json["tools"])) == (custom, 2)
    assert request.headers["x-title"] == "shop"


async def test_anthropics_version_allows_the_fields_that_were_given():
    for extra, version in [({}, "2026-10-21"), ({"temperature": 0}, "2023-06-01")]:
        request = await capture_request(AnthropicModel, extra=extra)
        assert request.headers["anthropic-version"] == version


async def test_a_server_that_refuses_stream_options_is_not_sent_them_again():
    def reject_stream_options(request):
        return (
            HttpResponse(422, "extra field stream_options")
            if "stream_options" in request.json
            else "a"
        )

    async with open_test_session(reject_stream_options) as harness:
        assert [(await harness.send_message()).text for _ in range(2)] == ["a", "a"]
    assert len(harness.upstream.requests) == 3


async def test_a_tool_step_in_openais_format():
    step = ["Wait.", Call("ping", id="a"), Call("no such", '{"x', id="b")]
    async with open_test_session(
        step, "ok", tools=[ping], system=lambda turn: f"{turn.content}?"
    ) as harness:
        await harness.send_message()
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for id, name in [("a", "ping"), ("b", "no_such")]
    ]
    assert harness.last_prompt_messages[:4] == [
        {"role": "system", "content": "hi?"},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "content": "pong", "tool_call_id": "a"},
    ]
    assert harness.last_prompt_messages[4]["tool_call_id"] == "b"
    function = {"name": "ping", "description": "Says pong.", "parameters": ping.parameters}
    assert harness.upstream.requests[0].json["tools"] == [
        {"type": "function", "function": function}
    ]


async def test_a_tool_step_in_anthropics_format():
    step = [" ", Call("gated", id="a.1")]
    async with open_test_session(
        step, "ok", api=AnthropicModel, tools=[gated], system="S"
    ) as harness:
        await harness.send_message()
        await harness.send_message("never mind")
    request = harness.upstream.requests[-1].json
    assert (request["system"], request["tools"][0]["input_schema"]) == ("S", gated.parameters)
    _, assistant, user = harness.last_prompt_messages
    assert assistant["content"] == [{"type": "tool_use", "id": "a_1", "name": "gated", "input": {}}]
    result, text = user["content"]
    assert (result["tool_use_id"], result["is_error"], text["text"]) == ("a_1", True, "never mind")


async def test_roles_alternate_after_a_turn_with_no_answer():
    async with open_test_session(Error("boom"), "ok") as harness:
        await harness.send_message("first")
        await harness.send_message("try again")
    assert [m["role"] for m in harness.last_prompt_messages] == ["user", "assistant", "user"]
    assert [m["content"] for m in harness.last_prompt_messages[::2]] == ["first", "try again"]


async def test_call_ids_that_are_missing_or_used_again_are_replaced():
    def step(id):
        calls = [{"index": n, "id": id, "function": {"name": "ping"}} for n in range(2)]
        return encode_openai_chunk("tool_calls", tool_calls=calls)

    async with open_test_session(step("0"), step("0"), step(""), "ok", tools=[ping]) as harness:
        result = await harness.send_message()
    ids = [call["id"] for call in result.payloads("turn.tool_call")]
    assert (ids[0], len(set(ids) - {""}), result.text) == ("0", 6, "ok")


async def get_messages_after_restart(
    tmp_path, api, step, later_name="m", later_reply=LATER_REPLY, **later_options
):
    """The assistant messages sent after an approval and one more turn, each in a new runtime."""
    async with open_model_server(step, later_reply) as upstream:

        def runtime(name="m", **options):
            agent = ModelAgent(api(name, base_url=upstream.url), tools=[gated], **options)
            return trioflux.open_runtime(agent, store=tmp_path / "t.db")

        async with runtime() as first:
            interrupted = await send_message(await first.create_session(id="s"))
        async with runtime() as second:
            session = await second.get_session("s")
            await read_turn(
                session, session.resume(interrupted.ending.payload["interrupt_id"], "approve")
            )
        async with runtime(later_name, **later_options) as third:
            assert (await send_message(await third.get_session("s"))).text == "ok"
    return [m for m in upstream.requests[-1].json["messages"] if m["role"] == "assistant"]


@pytest.mark.parametrize("reasoning", ["hm", ""])
async def test_deepseek_reasoning_is_sent_back(tmp_path, reasoning):
    sent = await get_messages_after_restart(
        tmp_path, OpenAIModel, [Think(reasoning), Call("gated")]
    )
    assert [m["reasoning_content"] for m in sent] == [reasoning, "later"]


async def test_reasoning_is_not_sent_to_other_servers(tmp_path):
    step = encode_openai_chunk(
        reasoning="hm", tool_calls=[{"id": "a", "function": {"name": "gated"}}]
    )
    sent = await get_messages_after_restart(
        tmp_path, OpenAIModel, step + encode_openai_chunk("stop"), later_reply="ok"
    )
    assert [m.keys() - {"role", "content", "tool_calls"} for m in sent] == [set(), set()]


async def test_gemini_and_openrouter_signatures_are_sent_back(tmp_path):
    signed, details = {"google": {"thought_signature": "s"}}, [{"type": "sealed", "data": "x"}]
    call = {"id": "a", "function": {"name": "gated"}, "extra_content": signed}
    step = encode_openai_chunk("stop", tool_calls=[call], reasoning_details=details)
    first, _ = await get_messages_after_restart(tmp_path, OpenAIModel, step)
    assert (first["tool_calls"][0]["extra_content"], first["reasoning_details"]) == (
        signed,
        details,
    )


async def test_anthropic_thinking_is_sent_back_in_order(tmp_path):
    step = [Think("h"), Think("m"), "Wait.", Call("gated", id="a")]
    first, second = await get_messages_after_restart(tmp_path, AnthropicModel, step)
    assert first["content"] == [
        {"type": "thinking", "thinking": "hm", "signature": "signed"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "a", "name": "gated", "input": {}},
    ]
    assert [block["type"] for block in second["content"]] == ["thinking", "text"]


@pytest.mark.parametrize("change", [{"later_name": "other"}, {"system": "new"}])
async def test_thinking_with_invalid_signature_is_omitted(tmp_path, change):
    sent = await get_messages_after_restart(
        tmp_path, AnthropicModel, [Think("h"), Call("gated")], **change
    )
    assert [block["type"] for m in sent for block in m["content"]] == ["tool_use", "text"]


async def test_rejected_signature_is_omitted():
    refusal = HttpResponse(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    async with open_test_session([Think("h"), "a"], refusal, "b", api=AnthropicModel) as harness:
        assert [(await harness.send_message()).text for _ in range(2)] == ["a", "b"]
    assert harness.last_prompt_messages[1]["content"] == [{"type": "text", "text": "a"}]


async def load_attachment(id, turn):
    if id == "gone":
        raise TurnError("that file has expired")
    return {"notes": "Notes.", "photo": Image.from_bytes(b"png", "image/png")}[id]


async def test_attachments_reach_the_model_in_this_turn_and_later_ones(api):
    async with open_test_session(api=api, attachments=load_attachment) as harness:
        await harness.send_message("What is this?", "notes", "photo")
        result = await harness.send_message("And now?")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
    if api is AnthropicModel:
        source = {"type": "base64", "media_type": "image/png", "data": "cG5n"}
        image = {"type": "image", "source": source}
    texts = [{"type": "text", "text": text} for text in ("Notes.", "What is this?")]
    assert harness.last_prompt_messages[0]["content"] == [texts[0], image, texts[1]]
    assert result.messages[0].attachment_ids == ("notes", "photo")


@pytest.mark.parametrize(
    ("loader", "id", "expected_text"),
    [
        (None, "notes", "takes no attachments"),
        (load_attachment, "gone", "expired"),
        (load_attachment, "x", "'x' could"),
    ],
)
async def test_failed_attachment_ends_only_its_turn(loader, id, expected_text):
    async with open_test_session(attachments=loader) as harness:
        refused = await harness.send_message("look", id)
        assert (refused.reason, harness.upstream.requests) == ("agent_error", [])
        assert expected_text in refused.ending.payload["message"]
        assert (await harness.send_message("hello")).reason == "complete"
    assert harness.last_prompt_messages[0]["content"].endswith("no longer available.)\n\nlook")


async def test_failed_earlier_attachment_becomes_note():
    history = [Message("user", "look", attachment_ids=("gone",)), Message("assistant", "ok")]
    async with open_test_session(attachments=load_attachment, history=history) as harness:
        assert (await harness.send_message()).reason == "complete"
    assert "no longer available" in harness.last_prompt_messages[0]["content"]


async def test_failed_fallback_is_not_persisted():
    refusal = HttpResponse(400, "bad input: {'stream_options': {}, 'messages': []}")
    async with open_test_session(refusal, refusal, "a") as harness:
        assert [(await harness.send_message()).text for _ in range(2)] == ["", "a"]
    assert harness.upstream.requests[-1].json["stream_options"] == {"include_usage": True}
