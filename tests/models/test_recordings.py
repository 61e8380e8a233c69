"""Public recordings of real providers, replayed through the running server."""

import json
import random
import ssl

import httpx
import pytest

from support.requirements import get_fixture_path
from support.server import open_test_server
from support.upstream import open_model_server
from trioflux import ModelAgent
from trioflux.core.sse import Parser
from trioflux.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel

NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # spares each client the loading of certificates
MODEL_CLASSES = {
    "openai": OpenAIModel,
    "anthropic": AnthropicModel,
    "responses": OpenAIResponsesModel,
}
SPLITS = {
    "whole": lambda rng, size: size,
    "random": lambda rng, size: rng.randint(1, max(size // 50, 2)),
    # Long recordings get longer pieces, to keep the test quick. The next test has every byte.
    "tiny": lambda rng, size: 1 + size // 500,
}


def load_recordings():
    paths = sorted(get_fixture_path("provider-streams").rglob("*.sse"))
    assert len(paths) == 53
    return [(p.stem, p.read_bytes(), json.loads(p.with_suffix(".json").read_text())) for p in paths]


def iter_chunks(body, get_chunk_size):
    rng, offset = random.Random(len(body)), 0
    while offset < len(body):
        yield body[offset : (offset := offset + get_chunk_size(rng, len(body)))]
        yield 0


async def run_recorded_turn(api, base_url, client=None):
    model = MODEL_CLASSES[api]("m", base_url=base_url, client=client, max_retries=0)
    agent = ModelAgent(model, max_steps=1)
    async with (
        open_test_server(agent) as server,
        httpx.AsyncClient(base_url=server.url, verify=NO_TLS) as http,
    ):
        session = (await http.post("/sessions")).json()["id"]
        response = await http.post(f"/sessions/{session}/stream", json={"content": "hi"})
        history = await server.runtime.session(session).messages()
    return [json.loads(event.data) for event in Parser().feed(response.content)], history


def assert_matches_recording(name, expected, frames, history):
    def get_payloads(expected_type):
        return [frame["payload"] for frame in frames if frame["type"] == expected_type]

    assert "".join(get_payloads("content")) == expected["text"] + expected.get("refusal", ""), name
    assert "".join(get_payloads("reasoning")) == expected["reasoning"], name
    calls = [
        {"id": call["id"], "name": call["name"], "arguments": call["arguments"] or {}}
        for call in expected["tool_calls"]
    ]
    assert get_payloads("turn.tool_call") == calls, name
    expected_invalid = [
        call.get("arguments_raw") not in (None, "null") for call in expected["tool_calls"]
    ]
    marked = [call.bad_arguments is not None for m in history for call in m.tool_calls]
    assert marked == expected_invalid, name
    for signature in expected.get("signatures", ()):
        assert signature in json.dumps(history[1].provider_state), name

    ending = frames[-1]["payload"]
    if error := expected["error"]:
        assert ending["code"] == "upstream_error", name
        assert error["message"] in ending["message"], name
        return
    counts = expected["usage"] or {"input": None, "output": None}
    usage = ending["usage"]
    if expected["api"] == "anthropic" and usage["input_tokens"]:  # expected without cache reads
        usage["input_tokens"] -= usage.get("cached_input_tokens", 0)
    assert (usage["input_tokens"], usage["output_tokens"]) == (counts["input"], counts["output"]), (
        name
    )
    assert usage["complete"] == bool(expected["usage"]), name
    assert len(get_payloads("source")) == (name == "responses-web-search-citations"), name
    # With one step allowed, an answer that calls tools ends at that limit.
    is_truncated = expected["finish"] == "length" or calls
    assert ending["reason"] == ("length" if is_truncated else "complete"), name


@pytest.mark.parametrize("split_mode", SPLITS)
async def test_over_a_socket(split_mode):
    for name, body, expected in load_recordings():
        async with open_model_server(iter_chunks(body, SPLITS[split_mode])) as upstream:
            assert_matches_recording(
                name, expected, *await run_recorded_turn(expected["api"], upstream.url)
            )


async def test_a_byte_at_a_time():
    class Bytewise(httpx.AsyncByteStream):
        def __init__(self, body):
            self.remaining = iter(body)

        def __aiter__(self):
            return self

        async def __anext__(self):
            if (byte := next(self.remaining, None)) is None:
                raise StopAsyncIteration
            return bytes([byte])

    for name, body, expected in load_recordings():
        transport = httpx.MockTransport(lambda _, b=body: httpx.Response(200, stream=Bytewise(b)))
        async with httpx.AsyncClient(transport=transport) as client:
            received = await run_recorded_turn(expected["api"], "http://model.invalid", client)
        assert_matches_recording(name, expected, *received)
