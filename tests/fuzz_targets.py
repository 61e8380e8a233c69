"""Targets of `tests/fuzz`. An input that raises, takes 10 s or uses 1 GiB is saved in .cache."""

import json
import logging
import re
import sys
from contextlib import ExitStack, suppress

import atheris
import httpx

with atheris.instrument_imports(include=["trioflux", "markdown_it"]):
    from support.agents import approval_agent
    from support.bodies import VALID_BODY
    from support.decoding import decode_pieces
    from support.environment import ROOT
    from support.server import open_test_server
    from support.threaded_server import enter_in_thread
    from support.upstream import encode_anthropic_event, encode_openai_chunk
    from trioflux import TooLarge
    from trioflux.core import sse
    from trioflux.models.anthropic.codec import AnthropicDecoder
    from trioflux.models.openai.decoder import OpenAIDecoder
    from trioflux.web.page.markdown_blocks import render

CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"x": 1}'}}
STREAMS = [
    encode_openai_chunk(content="a", reasoning_content="b")
    + encode_openai_chunk("stop")
    + b"id: 1\r\ndata: [DONE]\r\n\r\n",
    encode_openai_chunk(tool_calls=[CALL], reasoning_details=[{"type": "t", "text": "a"}])
    + encode_openai_chunk("tool_calls"),
    encode_anthropic_event("message_start", message={"usage": {"input_tokens": 3}})
    + encode_anthropic_event(
        "content_block_start", index=0, content_block={"type": "tool_use", "name": "f"}
    )
    + encode_anthropic_event(
        "content_block_delta", index=0, delta={"type": "input_json_delta", "partial_json": "{"}
    )
    + encode_anthropic_event(
        "content_block_start", index=1, content_block={"type": "thinking", "thinking": "a"}
    )
    + encode_anthropic_event("message_delta", delta={"stop_reason": "tool_use"})
    + encode_anthropic_event("message_stop"),
]
BODY = VALID_BODY | {"text": "a", "turn_id": "t", "stream": True}
BODY |= {"jsonrpc": "2.0", "method": "tools/list"}


def fuzz_parsers(data):
    """Check that parsers and decoders give the same result however the stream is split."""
    unsplit, split = [data], [data[start : start + 7] for start in range(0, len(data), 7)]
    assert parse_events(unsplit) == parse_events(split)
    for decoder_class in (OpenAIDecoder, AnthropicDecoder):
        assert decode_pieces(unsplit, decoder_class) == decode_pieces(split, decoder_class)


def parse_events(chunks):
    parser = sse.Parser()
    return [event for chunk in chunks for event in parser.feed(chunk)]


def fuzz_markdown(data):
    with suppress(TooLarge):
        blocks = render(data.decode(errors="replace"), final=len(data) % 2 == 0)
        html = blocks.settled + blocks.open
        assert not re.search(r'<(script|img|iframe)|href="\s*javascript:', html, re.I)


def create_routes_target(stack):
    """Return a target for every route of a real server, and one seed per route."""
    server = stack.enter_context(
        enter_in_thread(open_test_server(approval_agent, replay_seconds=1))
    )
    client = stack.enter_context(httpx.Client(base_url=server.url, trust_env=False))
    rules = server.app.url_map.iter_rules()
    routes = sorted((rule.rule, method) for rule in rules for method in rule.methods)
    routes = [(path, method) for path, method in routes if method not in ("HEAD", "OPTIONS")]
    errors = []
    logging.getLogger("trioflux").addFilter(
        lambda record: record.levelno >= logging.ERROR and errors.append(record)
    )

    def target(data):
        path, method = routes[data[0] % len(routes) if data else 0]
        query, _, body = data[1:].partition(b"\n")
        if "<" in path:
            path = re.sub("<.*?>", client.post("/sessions").json()["id"], path)
        params = [pair.partition("=")[::2] for pair in query.decode("latin-1").split("&")]
        response = client.request(method, path, params=params, content=body)
        assert response.status_code < 500 and not errors, (method, path, response.text, errors)

    seed = b"after=0&limit=1&last=1\n" + json.dumps(BODY).encode()
    return target, [bytes([index]) + seed for index in range(len(routes))]


def main(name="", seconds="300"):
    targets = {
        "parsers": lambda _: (fuzz_parsers, STREAMS),
        "markdown": lambda _: (
            fuzz_markdown,
            [b"# a\n[b](c) ![d](e) <f>\n```g\nh\n```\n|i|\n|-|\n"],
        ),
        "routes": create_routes_target,
    }
    if name not in targets:
        sys.exit(f"Usage: tests/fuzz {'|'.join(targets)} [SECONDS]")
    corpus = ROOT / ".cache" / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        target, seeds = targets[name](stack)
        for index, seed in enumerate(seeds):
            (corpus / f"seed-{index}").write_bytes(seed)
        options = f"-max_total_time={seconds} -timeout=10 -rss_limit_mb=1024 -seed=1".split()
        atheris.Setup([name, str(corpus), f"-artifact_prefix={corpus}-", *options], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
