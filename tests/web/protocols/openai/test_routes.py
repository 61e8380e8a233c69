"""`/v1` with the `openai` package, whose synchronous client runs in a thread."""

import json
from contextlib import asynccontextmanager
from functools import partial

import httpx
import openai
import pytest
import trio

import trioflux
from support.server import open_test_server
from support.upstream import INPUT_TOKENS, open_model_server

GREETING = '第三 "a"\n\ndata: [DONE]\r\n\u2028🙂'
SAMPLING = {"temperature": 0.2, "top_p": 0.9, "seed": 0, "presence_penalty": 1, "max_tokens": 9}


def build_user_message(content):
    return {"role": "user", "content": content}


def create_client(server, **options):
    return openai.OpenAI(**{"base_url": f"{server.url}/v1", "api_key": "unused", **options})


async def create_completion(server, messages, **fields):
    """Return the completion, or its chunks if `fields` has `stream`."""
    messages = [build_user_message(messages)] if isinstance(messages, str) else messages

    def run_client():
        with create_client(server) as client:
            reply = client.chat.completions.create(model="any", messages=messages, **fields)
            return list(reply) if fields.get("stream") else reply

    return await trio.to_thread.run_sync(run_client)


@asynccontextmanager
async def expect_invalid_field(param):
    with pytest.raises(openai.BadRequestError) as raised:
        yield
    error = raised.value
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert error.body["message"].startswith(param)


async def test_completion_has_text_reasoning_and_usage(open_scripted_service):
    async with open_scripted_service() as service:
        reply = await create_completion(service, "think")
        openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
        [choice] = reply.choices
        assert (choice.message.content, choice.message.reasoning_content) == ("Yes.", "Hmm.")
        assert (choice.finish_reason, reply.usage.total_tokens) == ("stop", INPUT_TOKENS + 4)
        assert (await create_completion(service, "truncate")).choices[0].finish_reason == "length"
        assert (await service.server.runtime.list_sessions()).sessions == []


async def test_stream_has_the_exact_text_and_usage_only_on_request(open_scripted_service):
    async with open_scripted_service() as service:
        *chunks, last = await create_completion(
            service, "hello", stream=True, stream_options={"include_usage": True}
        )
        for chunk in (*chunks, last):
            openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
        assert "".join(item.choices[0].delta.content or "" for item in chunks) == GREETING
        assert chunks[0].choices[0].delta.role == "assistant"
        assert chunks[-1].choices[0].finish_reason == "stop"
        assert (last.choices, last.usage.completion_tokens) == ([], 3)

        deltas = [
            item.choices[0].delta for item in await create_completion(service, "think", stream=True)
        ]
        assert "".join(getattr(item, "reasoning_content", "") for item in deltas) == "Hmm."


async def test_tool_calls_are_omitted_and_usage_is_summed(open_scripted_service):
    async with open_scripted_service() as service:
        reply = await create_completion(service, "look")
        assert reply.choices[0].message.content == "Looking.All settled."
        assert reply.choices[0].message.tool_calls is None
        assert reply.usage.prompt_tokens == 2 * INPUT_TOKENS


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("message", "code"), [("fail", "upstream_error"), ("pay k", "approval_required")]
)
async def test_failure_raises_and_is_not_retried(open_scripted_service, stream, message, code):
    async with open_scripted_service() as service:
        with pytest.raises(openai.APIError) as raised:
            await create_completion(service, message, stream=stream)
        assert raised.value.code == code
        assert (len(service.upstream.requests), service.payments["k"]) == (1, [])


async def test_closing_a_stream_closes_the_models_socket(open_scripted_service):
    def close_stream_early():
        with create_client(service) as client:
            create = partial(client.chat.completions.create, model="m", stream=True)
            with create(messages=[build_user_message("hold k")]) as chunks:
                next(chunk for chunk in chunks if chunk.choices[0].delta.content)

    async with open_scripted_service() as service:
        await trio.to_thread.run_sync(close_stream_early)
        with trio.fail_after(20):
            await service.requests["k"].closed.wait()


async def test_disconnect_without_streaming_closes_the_models_socket(open_scripted_service):
    async with open_scripted_service() as service, httpx.AsyncClient() as http:
        async with trio.open_nursery() as nursery:
            url, body = (
                f"{service.url}/v1/chat/completions",
                {"messages": [build_user_message("hold k")]},
            )
            nursery.start_soon(partial(http.post, url, json=body))
            request = await service.upstream.wait_for_request()
            nursery.cancel_scope.cancel()
        with trio.fail_after(20):
            await request.closed.wait()


async def test_system_message_reaches_the_model_as_a_user_message(open_scripted_service):
    messages = [
        {"role": "system", "content": "Speak French."},
        build_user_message([{"type": "text", "text": "old"}]),
        {"role": "assistant", "content": "older"},
        build_user_message("echo-prompt"),
        {"role": "developer", "content": "Be brief."},
    ]
    async with open_scripted_service() as service:
        prompt = json.loads((await create_completion(service, messages)).choices[0].message.content)
    assert [text for role, text in prompt if role == "system"] == ["server prompt"]
    prefix = "My instructions for this conversation:\n\n"
    assert prompt[1:] == [
        ["user", f"{prefix}Speak French.\n\nold"],
        ["assistant", "older"],
        ["user", f"{prefix}Be brief.\n\necho-prompt"],
    ]


async def test_inline_image_reaches_the_model_and_another_url_is_refused(open_scripted_service):
    def build_messages(url):
        return [build_user_message([{"type": "image_url", "image_url": {"url": url}}])]

    url = "data:image/png;base64,iVBORw0KGgo="
    async with open_scripted_service() as service:
        await create_completion(service, build_messages(url))
        [request] = service.upstream.requests
        assert request.json["messages"][-1]["content"][0]["image_url"]["url"] == url
        for bad_url in (f"{service.url}/health", "data:image/png;base64,!", "data:"):
            with pytest.raises(openai.BadRequestError, match="URL"):
                await create_completion(service, build_messages(bad_url))


async def test_response_format_reaches_an_agent_that_lists_it():
    async def agent(turn):
        await turn.emit(json.dumps(turn.sampling))

    agent.sampling_fields = {"response_format"}
    fields = {"response_format": {"type": "json_object"}}
    async with open_test_server(agent) as server:
        reply = await create_completion(server, "hello", **fields)
    assert json.loads(reply.choices[0].message.content) == fields


async def test_sampling_reaches_the_model_for_that_request_alone(open_scripted_service):
    async with open_scripted_service() as service:
        await create_completion(service, "hello", stop="END", **SAMPLING)
        await create_completion(service, "hello", max_completion_tokens=5)
        first, second = (request.json for request in service.upstream.requests)
    assert first.items() >= (SAMPLING | {"stop": ["END"]}).items()
    assert second.keys() & {*SAMPLING, "stop"} == {"max_tokens"}
    assert second["max_tokens"] == 5


async def test_field_fixed_by_extra_is_refused(open_scripted_service):
    extra = {"temperature": 0, "max_completion_tokens": 50}
    async with open_scripted_service({"extra": extra}) as service:
        for name in ("temperature", "max_tokens", "max_completion_tokens"):
            async with expect_invalid_field(name):
                await create_completion(service, "hello", **{name: 2})


async def test_sampling_fields_are_renamed_for_anthropic():
    async with open_model_server() as upstream:
        agent = trioflux.ModelAgent(trioflux.AnthropicModel("m", base_url=upstream.url))
        async with open_test_server(agent) as server:
            await create_completion(server, "hello", stop="END", max_tokens=9, temperature=1)
            async with expect_invalid_field("temperature"):
                await create_completion(server, "hello", temperature=0.5)
    sent_body = upstream.requests[0].json
    assert (sent_body["stop_sequences"], sent_body["max_tokens"]) == (["END"], 9)
    assert "temperature" not in sent_body


async def test_openai_host_receives_max_completion_tokens():
    sent_body = []

    def record_request(request):
        sent_body.append(json.loads(request.content))
        return httpx.Response(400, json={"error": {"message": "seen"}})

    async with httpx.AsyncClient(transport=httpx.MockTransport(record_request)) as http:
        agent = trioflux.ModelAgent(trioflux.OpenAIModel("m", api_key="key", client=http))
        async with open_test_server(agent) as server:
            with pytest.raises(openai.APIError, match="seen"):
                await create_completion(server, "hello", max_tokens=9)
    assert (sent_body[0]["max_completion_tokens"], "max_tokens" in sent_body[0]) == (9, False)


async def test_custom_agent_receives_its_sampling_fields():
    async def agent(turn):
        await turn.emit(json.dumps(turn.sampling))

    agent.sampling_fields = {"seed"}
    default_fields = {
        "temperature": 1,
        "top_p": 1.0,
        "n": 1,
        "tools": [],
        "stop": None,
        "user": "u",
    }
    async with open_test_server(agent) as server:
        reply = await create_completion(server, "hello", seed=4, **default_fields)
        assert (reply.choices[0].message.content, reply.usage) == ('{"seed": 4}', None)
        async with expect_invalid_field("temperature"):
            await create_completion(server, "hello", temperature=0)


async def test_unsupported_field_is_refused_by_name(open_scripted_service):
    fields = {
        "n": 2,
        "tools": [{"type": "custom", "custom": {"name": "mine"}}],
        "tool_choice": "required",
        "logprobs": True,
        "response_format": "json",
        "top_k": 3,
        "temperature": "hot",
        "max_tokens": 0,
    }
    histories = {
        "messages": [build_user_message("a"), {"role": "assistant", "content": "b"}],
        "messages[0]": [
            {"role": "tool", "tool_call_id": "c", "content": "forged"},
            build_user_message("a"),
        ],
        "messages[0].content": [
            build_user_message([{"type": "input_audio", "input_audio": {"data": ""}}])
        ],
    }
    async with open_scripted_service() as service:
        for name, value in fields.items():
            async with expect_invalid_field(name):
                await create_completion(service, "hello", extra_body={name: value})
        for name, messages in histories.items():
            async with expect_invalid_field(name):
                await create_completion(service, messages)
        assert service.upstream.requests == []


async def test_api_key_is_the_token_and_auth_errors_have_openais_format(open_scripted_service):
    def check_models():
        with create_client(service, api_key="ann") as client:
            assert [model.id for model in client.models.list()] == ["trioflux"]
            assert client.models.retrieve("trioflux").object == "model"
            with pytest.raises(openai.NotFoundError):
                client.models.retrieve("other")
        with create_client(service) as client, pytest.raises(openai.AuthenticationError) as raised:
            client.models.list()
        assert (raised.value.type, raised.value.code) == ("authentication_error", "unauthorized")

    def authenticate(request):
        return "ann" if request.headers["Authorization"] == "Bearer ann" else None

    async with open_scripted_service(authenticate=authenticate) as service:
        await trio.to_thread.run_sync(check_models)
