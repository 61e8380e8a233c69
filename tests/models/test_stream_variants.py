"""Think tags, metadata, call boundaries and usage in Chat Completions streams."""

import pytest

from support.decoding import decode_pieces
from support.upstream import encode_event, encode_openai_chunk
from trioflux.models.openai.decoder import OpenAIDecoder

STOP = encode_openai_chunk("stop")


def decode_deltas(*deltas):
    chunks = [encode_openai_chunk(**delta) for delta in deltas]
    output, reply, _ = decode_pieces([*chunks, STOP], OpenAIDecoder)
    assert reply.text == "".join(text for is_reasoning, text in output if not is_reasoning)
    return "".join(text for is_reasoning, text in output if is_reasoning), reply


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("<think>Add them.</think>Four.", ("Add them.", "Four.")),
        ("\n<think>\n1 < 2 </th </think>\n\nA </think>", ("1 < 2 </th ", "A </think>")),
        ("<think>\n\n</think>\n\nFour.", ("", "Four.")),
        ("<thought>a</thought>b", ("a", "b")),
        ("<think>truncated </thi", ("truncated </thi", "")),
        ("Use <think>a</think>", ("", "Use <think>a</think>")),
        (" <thin", ("", " <thin")),
        ("[1, 2]", ("", "[1, 2]")),
    ],
)
def test_think_tags_at_any_split(content, expected):
    splits = [[content[:index], content[index:]] for index in range(len(content))]
    for fragments in [*splits, list(content)]:
        reasoning, reply = decode_deltas(*({"content": fragment} for fragment in fragments))
        assert (reasoning, reply.text) == expected


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning_text": "r"},
        {"thinking": "r"},
        {"reasoning": {"content": "r"}},
        {"thinking_blocks": [{"type": "thinking", "thinking": "r"}]},
        {"content": [{"type": "reasoning", "text": "r"}]},
        {"reasoning": "r", "content": [{"type": "reference", "reference_ids": [0]}]},
        {"reasoning": "r", "annotations": 5, "extra_content": [], "reasoning_details": "x"},
    ],
)
def test_reasoning_is_kept_and_metadata_is_ignored(delta):
    reasoning, reply = decode_deltas(delta, {"content": "a"})
    assert (reasoning, reply.text) == ("r", "a")


@pytest.mark.parametrize("last_text", ["", "ab"])
def test_thinking_blocks_are_joined(last_text):
    parts = [{"thinking": "a"}, {"thinking": "b"}, {"thinking": last_text, "signature": "s"}]
    deltas = [{"thinking_blocks": [{"type": "thinking", **part}]} for part in parts]
    reasoning, reply = decode_deltas(*deltas, {"content": "c"})
    expected_block = {"type": "thinking", "thinking": "ab", "signature": "s"}
    assert (reasoning, reply.provider_state) == ("ab", {"thinking_blocks": [expected_block]})


X1, X2 = '{"x": 1}', '{"x": 2}'


@pytest.mark.parametrize(
    ("fragments", "expected_values"),
    [
        ([(0, "a", "f", "{}"), (0, None, None, X1)], [1]),
        ([(0, "a", "f", "{}"), (0, "a", "f", '{"x"'), (0, "a", "f", ": 1}")], [1]),
        ([(0, "a", "f", X1), (0, None, None, "{}")], [1]),
        ([(0, "a", "f", X1), (0, "a", "f", X1)], [1]),
        ([(0, "a", "f", X1), (0, "a", "f", "")], [1]),
        ([(0, "a", "f", '{"x"'), (1, None, None, ": 1}")], [1]),
        ([(None, "a", "f", '{"x"'), (None, "z", None, ": 1}")], [1]),
        ([(0, "a", "f", '{"x":'), (0, None, None, "{}"), (0, None, None, "}")], [{}]),
        ([(0, "", "f", X1), (0, "", "f", X2)], [1, 2]),
        ([(0, "a", "f", X1), (0, "a", "f", X2)], [1, 2]),
        ([(None, None, "f", X1), (None, None, "f", X1)], [1, 1]),
        ([(0, "", "f", X1), (0, "", "f", ""), (0, "", "", '{"x"'), (0, "", "", ":2}")], [1, 2]),
        ([(0, "a", "f", ""), (0, "b", "f", ""), (0, "a", "", X1), (0, "b", "", X2)], [1, 2]),
    ],
)
def test_call_boundaries(fragments, expected_values):
    deltas = [
        {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": text}}]}
        for index, id, name, text in fragments
    ]
    calls = decode_deltas(*deltas)[1].calls
    assert [(call.name, call.arguments) for call in calls] == [
        ("f", {"x": value}) for value in expected_values
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"total_tokens": 15, "completion_tokens_details": {"reasoning_tokens": 3}}, (5, None, 3)),
        ({"total_tokens": 18, "completion_tokens_details": {"reasoning_tokens": 3}}, (8, None, 3)),
        ({"total_tokens": 35}, (25, None, 20)),
        ({"reasoning_tokens": 20}, (25, None, 20)),
        ({"total_tokens": 15, "prompt_cache_hit_tokens": 4}, (5, 4, None)),
        ({"total_tokens": "?", "prompt_tokens_details": []}, (5, None, None)),
    ],
)
def test_reasoning_tokens_are_counted_once(fields, expected):
    event = encode_event({"usage": {"prompt_tokens": 10, "completion_tokens": 5, **fields}})
    usage = decode_pieces([STOP, event], OpenAIDecoder)[2]
    assert (usage.output_tokens, usage.cached_input_tokens, usage.reasoning_tokens) == expected
    assert usage.input_tokens == 10
