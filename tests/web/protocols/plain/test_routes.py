"""`POST /chat`."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.agents import ControllableAgent, approval_agent, echo_agent
from support.http_client import open_http_client, parse_error, send_raw_request
from support.observation import wait_until
from support.server import open_test_server
from trioflux.core.encoding import encode_json
from trioflux.core.frames import Chunk
from trioflux.web.protocols.plain.codec import PlainTextEncoder


def parse_event_data(text):
    """Return each event's data, parsed as the HTML standard specifies."""
    blocks = [re.split("\r\n|\r|\n", block) for block in text.split("\n\n")[:-1]]
    return ["\n".join(line[5:].removeprefix(" ") for line in block) for block in blocks]


async def test_stream_has_one_event_per_token():
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        response = await client.post("/chat", json={"message": "Hello| world"})
        assert response.text == "data: Hello\n\ndata:  world\n\ndata: [DONE]\n\n"


async def test_json_response_has_the_exact_text_and_keeps_no_session():
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        response = await client.post("/chat", json={"message": "a\r| b", "stream": False})
        usage = {"input_tokens": None, "output_tokens": None, "complete": False}
        assert response.json() == {"content": "a\r b", "usage": usage}
        assert (await client.get("/sessions")).json()["sessions"] == []


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(["[DONE]", "\n", "\r", " ", "data:", "é", ":"])).map("".join))
)
def test_a_standard_parser_rebuilds_the_text(tokens):
    encoder = PlainTextEncoder()
    entries = [*(("content", encode_json(token)) for token in tokens), ("done", b"{}")]
    stream = b"".join(encoder.translate(Chunk.encode(1, [entry])) for entry in entries)
    *texts, last = parse_event_data(stream.decode())
    assert "".join(texts) == re.sub("\r\n?", "\n", "".join(tokens))
    assert last == "[DONE]" and stream.count(b"[DONE]") == 1


async def test_a_failure_is_an_error_event_or_a_typed_error():
    async with open_test_server(approval_agent) as server, open_http_client(server) as client:
        text = (await client.post("/chat", json={"message": "go"})).text
        assert text.startswith('data: Checking.\n\nevent: error\ndata: {"code":"approval_required"')
        assert "[DONE]" not in text
        response = await client.post("/chat", json={"message": "go", "stream": False})
        assert parse_error(response) == (409, "approval_required")


@pytest.mark.parametrize("stream", [True, False])
async def test_disconnect_stops_the_turn(stream):
    agent = ControllableAgent()
    async with open_test_server(agent) as server:
        async with await send_raw_request(
            server, "POST", "/chat", {"message": "hang", "stream": stream}
        ):
            await wait_until(lambda: agent.running)
        await wait_until(lambda: not server.runtime.statistics().live_turns)
        assert not agent.running
