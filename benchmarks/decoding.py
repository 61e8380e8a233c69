"""Compares the CPU time per token of the Responses and Chat Completions decoders.

Run it with `python benchmarks/decoding.py`. It exits with 1 if the ratio exceeds `MAX_RATIO`.
"""

import json
import sys
import time

from trioflux import Limits, Usage
from trioflux.models.error_classification import ErrorClassifier
from trioflux.models.openai.decoder import OpenAIDecoder
from trioflux.models.responses.decoder import ResponsesDecoder

MAX_RATIO = 1.5
TOKEN_COUNT = 10_000
ROUND_COUNT = 15

# One token, with the fields that OpenAI sends in each API.
CHAT_EVENT = {
    "id": "chatcmpl-" + "x" * 29,
    "object": "chat.completion.chunk",
    "created": 1800000000,
    "model": "gpt-6-luna",
    "service_tier": "default",
    "system_fingerprint": "fp_0123456789",
    "choices": [
        {"index": 0, "delta": {"content": " token"}, "logprobs": None, "finish_reason": None}
    ],
    "usage": None,
    "obfuscation": "x" * 10,
}
RESPONSES_EVENT = {
    "type": "response.output_text.delta",
    "content_index": 0,
    "delta": " token",
    "item_id": "msg_" + "x" * 50,
    "logprobs": [],
    "obfuscation": "x" * 10,
    "output_index": 0,
    "sequence_number": 1234,
}


def encode_event(event):
    """Return `event` as SSE bytes, with an `event` line if it has a type."""
    event_line = f"event: {event['type']}\n" if "type" in event else ""
    return f"{event_line}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


def measure_token_microseconds(decoder_class, event, tokens_per_read):
    """Return the process CPU time that `decoder_class` takes to decode one `event`."""
    decoder = decoder_class(Usage(), Limits(), ErrorClassifier("m", "", "", ()))
    data = encode_event(event) * tokens_per_read
    delta_count = 0
    start = time.process_time()
    for _ in range(TOKEN_COUNT // tokens_per_read):
        delta_count += len(decoder.feed(data))
    seconds = time.process_time() - start
    assert delta_count == TOKEN_COUNT
    return seconds / TOKEN_COUNT * 1e6


def main():
    """Print each decoder's best round, and return the exit status."""
    ratios = []
    for tokens_per_read in (1, 20):
        rounds = [
            (
                measure_token_microseconds(OpenAIDecoder, CHAT_EVENT, tokens_per_read),
                measure_token_microseconds(ResponsesDecoder, RESPONSES_EVENT, tokens_per_read),
            )
            for _ in range(ROUND_COUNT)
        ]
        chat, responses = map(min, zip(*rounds, strict=True))
        ratios.append(responses / chat)
        print(
            f"{tokens_per_read:2} tokens per read: Chat Completions {chat:.2f} µs, "
            f"Responses {responses:.2f} µs, ratio {ratios[-1]:.2f}"
        )
    return int(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
