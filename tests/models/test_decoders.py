"""Provider stream variants, split at every byte. Each is decoded correctly or is an error."""

import json
import random

import pytest

from support.decoding import decode_pieces
from support.upstream import encode_anthropic_event, encode_event, encode_openai_chunk
from trioflux import ToolCall, Usage
from trioflux.models.anthropic.codec import AnthropicDecoder
from trioflux.models.openai.decoder import OpenAIDecoder

DONE = b"data: [DONE]\n\n"
STOP = encode_openai_chunk("stop") + DONE
START = encode_anthropic_event(
    "message_start", message={"usage": {"input_tokens": 3, "output_tokens": 1}}
)


def decode_body(body, decoder_class=OpenAIDecoder):
    result = decode_pieces([body], decoder_class)
    assert decode_pieces([body[i : i + 1] for i in range(len(body))], decoder_class) == result
    return result


def encode_call(name=None, arguments=None, **fields):
    return encode_openai_chunk(
        tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}]
    )


def encode_block(index, *deltas, **fields):
    start = encode_anthropic_event("content_block_start", index=index, content_block=fields)
    return start + b"".join(
        encode_anthropic_event("content_block_delta", index=index, delta=d) for d in deltas
    )


def encode_message_end(reason="end_turn", **usage):
    return encode_anthropic_event(
        "message_delta", delta={"stop_reason": reason}, usage=usage
    ) + encode_anthropic_event("message_stop")


TEXTS = {
    "empty choices first": encode_event({"choices": []}) + encode_openai_chunk(content="a") + STOP,
    "refusal": encode_openai_chunk(content=None, refusal="a") + STOP,
    "a list of parts": encode_openai_chunk(content=[{"type": "text", "text": "a"}]) + STOP,
    "no finish reason": encode_openai_chunk(content="a") + DONE,
    "no [DONE]": encode_openai_chunk("stop", content="a"),
    "no last blank line": encode_openai_chunk(content="a") + b"data: [DONE]",
    "cut in the usage": encode_openai_chunk("stop", content="a") + b'data: {"usa',
    "BOM and CRLF": b"\xef\xbb\xbf"
    + (encode_openai_chunk(content="a") + STOP).replace(b"\n", b"\r\n"),
    "pings": b": hi\n\nevent: ping\ndata: hi\n\ndata:\n\n"
    + encode_openai_chunk(content="a")
    + STOP,
    "events after [DONE]": encode_openai_chunk(content="a")
    + DONE
    + encode_openai_chunk(content="b"),
    "a finish reason in capitals": encode_openai_chunk("STOP", content="a"),
    "null fields": encode_openai_chunk(content="a", tool_calls=None, function_call=None, audio=None)
    + STOP,
}


@pytest.mark.parametrize("name", TEXTS)
def test_text(name):
    output, reply, _ = decode_body(TEXTS[name])
    assert (output, reply.text, reply.finish) == ([(False, "a")], "a", "complete")


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning_content": "r"},
        {"reasoning": "r"},
        {"reasoning": "r", "reasoning_content": "r"},
        {"reasoning": "r", "reasoning_details": [{"type": "reasoning.text", "text": "r"}]},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "r"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "r"}]}]},
        {"content": [{"type": "thinking", "thinking": "r"}]},
    ],
)
def test_reasoning(delta):
    output, reply, _ = decode_body(
        encode_openai_chunk(**delta) + encode_openai_chunk(content="a") + STOP
    )
    assert (output, reply.text) == ([(True, "r"), (False, "a")], "a")


TWO_CALLS = {
    "interleaved from index 1": encode_call("f", '{"x"', index=1, id="a")
    + encode_call("g", "", index=2, id="b")
    + encode_call(None, ":1}", index=1),
    "id and name repeated": encode_call("f", '{"x"', index=0, id="a")
    + encode_call("f", ":1}", index=0, id="a")
    + encode_call("g", "null", index=1, id="b"),
    "no index": encode_call("f", '{"x"', id="a")
    + encode_call(None, ":1}")
    + encode_call("g", "{}", id="b"),
    "one index for all": encode_call("f", '{"x":1}', index=0, id="a")
    + encode_call("g", "{}", index=0, id="b"),
    "arguments as an object": encode_call("f", {"x": 1}, index=0, id="a")
    + encode_call("g", {}, index=1, id="b"),
    "a new id on each fragment": encode_call("f", '{"x"', index=0, id="a")
    + encode_call("", ":1}", index=0, id="z")
    + encode_call("g", None, index=1, id="b"),
}


@pytest.mark.parametrize("name", TWO_CALLS)
def test_tool_calls(name):
    _, reply, _ = decode_body(TWO_CALLS[name] + STOP)
    assert reply.calls == (ToolCall("a", "f", {"x": 1}), ToolCall("b", "g"))


@pytest.mark.parametrize(
    "text", ['{"x": ', "", "[1]", "{}{}", '{"x":' + "[" * 100 + "]" * 100 + "}"]
)
def test_truncated_or_non_object_arguments_are_marked(text):
    _, reply, _ = decode_body(
        encode_call("f", "", index=0, id="a")
        + encode_call("g", text, index=1)
        + encode_openai_chunk("length")
    )
    assert [call.bad_arguments for call in reply.calls] == [None, text]


def test_usage_is_cumulative():
    counts = [(5, 1), (5, 2), (5, 2), (0, 0)]
    usages = [
        encode_event({"usage": {"prompt_tokens": i, "completion_tokens": o}}) for i, o in counts
    ]
    assert decode_body(encode_openai_chunk("stop") + b"".join(usages) + DONE)[2] == Usage(
        5, 2, True
    )


FAILURES = {
    "an error object": (encode_event({"error": {"message": "boom"}}), "boom"),
    "an error string": (encode_event({"error": "boom"}), "boom"),
    "an error event": (b"event: error\ndata: boom\n\n", "boom"),
    "an error line": (b'error: {"error": {"message": "boom"}}\n\n', "boom"),
    "a bare error": (encode_event({"object": "error", "message": "boom"}), "boom"),
    "an error in a choice": (encode_event({"choices": [{"error": {"message": "boom"}}]}), "boom"),
    "an error after the finish": (
        encode_openai_chunk("length") + encode_event({"error": {"message": "boom"}}),
        "boom",
    ),
    "a content filter": (encode_openai_chunk("content_filter"), "content_filter"),
    "an unknown finish": (
        encode_openai_chunk("insufficient_system_resource"),
        "insufficient_system_resource",
    ),
    "calls in an unknown field": (
        encode_openai_chunk("tool_calls", toolCalls=[{"name": "f"}]),
        "sent no tool call",
    ),
    "not JSON": (b"data: {oops\n\n", "could not be decoded"),
    "deep nesting": (b'data: {"error":' + b"[" * 3000 + b"\n\n", "could not be decoded"),
    "invalid UTF-8": (
        encode_openai_chunk(content="@").replace(b"@", b"\xff"),
        "could not be decoded",
    ),
    "content of another type": (encode_openai_chunk(content=5), "could not be decoded"),
    "a media part": (encode_openai_chunk(content=[{"type": "video"}]), "video"),
    "images": (encode_openai_chunk(images=[{"url": "x"}]), "images"),
    "the old function_call": (encode_openai_chunk(function_call={"name": "f"}), "function_call"),
    "the completions API": (encode_event({"choices": [{"text": "b"}]}), "outside `delta`"),
    "a second answer": (
        encode_event({"choices": [{"index": 1, "delta": {"content": "b"}}]}),
        "more than",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_errors_name_cause_and_keep_earlier_output(name):
    failure, expected_text = FAILURES[name]
    output, message, usage = decode_body(encode_openai_chunk(content="a") + failure + DONE)
    assert (output, usage.complete) == ([(False, "a")], False)
    assert expected_text in message


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b"", "no events"),
        (b": hi\n\n" + DONE, "no events"),
        (encode_openai_chunk(content="a") + b'data: {"choi', "ended prematurely"),
        (b"<html>Welcome</html>", "base URL"),
        (b'{"choices": [{"message": {"content": "a"}}]}', "not an event stream"),
        (b'{"error": {"message": "boom"}}', "boom"),
        (
            START + encode_block(0, {"text": "a"}, type="text") + encode_message_end() + DONE,
            "of this API",
        ),
    ],
)
def test_incomplete_or_non_stream_body(body, expected_text):
    assert expected_text in decode_body(body)[1]


def test_openrouters_reasoning_details_are_joined():
    parts = [{"text": "a"}, {"text": "b"}, {"signature": "s"}]
    parts = [{"type": "reasoning.text", "index": 0, **part} for part in parts]
    encrypted = {"type": "reasoning.encrypted", "index": 0, "data": "x"}
    body = b"".join(
        encode_openai_chunk(reasoning_details=[part]) for part in [*parts, encrypted, encrypted]
    )
    joined = {"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}
    state = decode_body(body + encode_openai_chunk("stop", content="a"))[1].provider_state
    assert state == {"reasoning_details": [joined, encrypted, encrypted]}


ANTHROPIC = (
    START
    + encode_block(0, {"signature": "s"}, type="thinking", thinking="r", signature="")
    + encode_anthropic_event("ping")
    + encode_anthropic_event("a_new_event", delta="of another shape")
    + encode_block(1, type="redacted_thinking", data="x")
    + encode_block(2, {"text": "a"}, {"type": "a_new_delta"}, type="text", text="")
    + encode_block(
        3, {"partial_json": '{"q":1}'}, type="server_tool_use", id="s", name="web", input={}
    )
    + encode_block(4, {"partial_json": ""}, type="tool_use", id="t", name="f", input={})
    + encode_message_end("tool_use", output_tokens=9, cache_read_input_tokens=100)
)


def test_anthropics_blocks():
    output, reply, usage = decode_body(ANTHROPIC, AnthropicDecoder)
    assert output == [(True, "r"), (False, "a")]
    assert (reply.calls, usage) == (
        (ToolCall("t", "f"),),
        Usage(103, 9, True, cached_input_tokens=100),
    )
    assert reply.provider_state["blocks"] == [
        {"type": "thinking", "thinking": "r", "signature": "s"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": "a"},
        {"type": "server_tool_use", "id": "s", "name": "web", "input": {"q": 1}},
        {"type": "tool_use", "id": "t", "name": "f", "input": {}},
    ]


def test_anthropic_cut_off_before_a_signature_or_any_arguments():
    thinking = encode_block(0, {"thinking": "r"}, type="thinking", thinking="")
    reply = decode_body(START + thinking + encode_message_end("max_tokens"), AnthropicDecoder)[1]
    assert (reply.finish, reply.provider_state) == ("length", None)
    use = encode_block(0, type="tool_use", id="t", name="f", input={})
    reply = decode_body(START + use + encode_message_end("max_tokens"), AnthropicDecoder)[1]
    assert reply.calls[0].bad_arguments == ""


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (START + encode_message_end("refusal"), "refusal"),
        (
            START + encode_anthropic_event("content_block_delta", index=7, delta={"text": "a"}),
            "precedes its content_block_start",
        ),
        (START + encode_block(0, type="tool_use"), "lacks"),
        (START + encode_block(0, type="text", text="a"), "ended prematurely"),
        (encode_openai_chunk(content="a") + STOP, "of this API"),
    ],
)
def test_anthropics_failures(body, expected_text):
    assert expected_text in decode_body(body, AnthropicDecoder)[1]


def mutate_json(value, rng):
    if rng.random() < 0.05:
        return rng.choice([None, 0, "x", [], {}, [None], {"type": []}, True, [{"text": 1}]])
    if isinstance(value, dict):
        return {key: mutate_json(inner, rng) for key, inner in value.items() if rng.random() > 0.03}
    return [mutate_json(inner, rng) for inner in value] if isinstance(value, list) else value


@pytest.mark.parametrize("decoder_class", [OpenAIDecoder, AnthropicDecoder])
def test_mutated_events_yield_reply_or_upstream_error(decoder_class):
    details = encode_openai_chunk(reasoning_details=[{"type": "t", "text": "a", "index": 0}]) * 3
    body = (
        details
        + encode_openai_chunk(content="a")
        + TWO_CALLS["no index"]
        + encode_openai_chunk("stop")
    )
    lines = (ANTHROPIC if decoder_class is AnthropicDecoder else body).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data")]
    rng, outcomes = random.Random(1), set()
    for _ in range(1500):
        chunks = [
            encode_event(mutate_json(event, rng) if rng.random() < 0.4 else event)
            for event in events
        ]
        outcomes.add(type(decode_pieces(chunks, decoder_class)[1]).__name__)
    assert outcomes == {"Reply", "str"}
