"""Surrogate pairs that are split over events, and lone surrogates."""

import pytest

from support.turns import open_test_session
from support.upstream import Call, Think, encode_anthropic_event, encode_openai_chunk
from trioflux import OpenAIModel

FRAGMENTS = [
    (["a\ud83d", "\ude42b"], "a🙂b"),
    (["\ud83d", "\ude42\ud83d", "\ude42🙂"], "🙂🙂🙂"),
    (["a\ud83d", "b"], "a\ufffdb"),
    (["a", "\ude42"], "a\ufffd"),
    (["a\ud83d"], "a\ufffd"),
    (["\\ud83d \ud83d", "\ude42"], "\\ud83d 🙂"),
]


@pytest.mark.parametrize(("fragments", "expected"), FRAGMENTS)
async def test_text_and_reasoning(api, fragments, expected):
    async with open_test_session([*map(Think, fragments), *fragments], api=api) as harness:
        result = await harness.send_message()
        await harness.send_message()
    reasoning = "".join(result.payloads("reasoning"))
    assert (result.reason, result.text, reasoning) == ("complete", expected, expected)
    sent = harness.last_prompt_messages[1]["content"]
    texts = [sent] if api is OpenAIModel else [sent[0]["thinking"], sent[1]["text"]]
    assert set(texts) == {expected}


def encode_call(api, fragments):
    if api is OpenAIModel:
        functions = [{"name": "f", "arguments": fragment} for fragment in fragments]
        events = [
            encode_openai_chunk(tool_calls=[{"index": 0, "id": "c", "function": f}])
            for f in functions
        ]
        return [*events, encode_openai_chunk("tool_calls")]
    block = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    return [
        encode_anthropic_event("content_block_start", index=0, content_block=block),
        *(
            encode_anthropic_event("content_block_delta", index=0, delta={"partial_json": f})
            for f in fragments
        ),
        encode_anthropic_event("message_delta", delta={"stop_reason": "tool_use"}),
    ]


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [*FRAGMENTS[:5], (["\\ud83d", "\\ude42"], "🙂"), (["a\\uD83D"], "a\ufffd")],
)
async def test_tool_arguments(api, fragments, expected):
    async with open_test_session(
        encode_call(api, ['{"x":"', *fragments, '"}']), "ok", api=api
    ) as harness:
        result = await harness.send_message()
    assert result.payloads("turn.tool_call")[0]["arguments"] == {"x": expected}
    assert result.text == "ok"


async def test_arguments_that_are_cut_off_in_a_pair(api):
    async with open_test_session(Call("f", '{"x":"\ud83d'), "ok", api=api) as harness:
        result = await harness.send_message()
    assert result.messages[1].tool_calls[0].bad_arguments == '{"x":"\ufffd'
