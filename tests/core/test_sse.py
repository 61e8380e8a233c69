import json
import tracemalloc

import pytest

from support.requirements import get_fixture_path
from trioflux.core.errors import TooLarge
from trioflux.core.sse import Parser

CASES = {
    "one leading BOM is dropped": (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", ["a"]),
    "CR, LF and CRLF end a line": (b"data: a\r\rdata: b\r\n\r\ndata: c\n\r", ["a", "b", "c"]),
    "data lines are joined": (b"data: a\r\ndata\ndata:  b\n\n", ["a\n\n b"]),
    "comments and other fields": (b": hi\nfoo: 1\nerror: x\n\ndata:a\n\n", ["a"]),
    "Unicode separators are data": ("data: 一\u2028\x85二\n\n".encode(), ["一\u2028\x85二"]),
    "invalid UTF-8": (b"data: a\xff\n\n", ["a\ufffd"]),
    "an unfinished event is dropped": (b"data: a\n\ndata: b\n", ["a"]),
}


def iter_splits(body):
    yield [body[i : i + 1] for i in range(len(body))]
    for index in range(len(body) + 1):
        yield [body[:index], b"", body[index:]]


def parse_events(chunks, **options):
    parser = Parser(**options)
    return [event for chunk in chunks for event in parser.feed(chunk)]


@pytest.mark.parametrize("name", CASES)
def test_parses_at_every_split(name):
    body, expected = CASES[name]
    for chunks in iter_splits(body):
        assert [event.text for event in parse_events(chunks)] == expected


def test_public_vectors_at_every_split():
    vectors = json.loads(get_fixture_path("sse-vectors.json").read_text())
    assert len(vectors) == 40
    for case in vectors:
        body = case["input"].encode() if "input" in case else bytes.fromhex(case["input_hex"])
        for chunks in iter_splits(body):
            actual = [{"event": e.type, "data": e.text, "id": e.id} for e in parse_events(chunks)]
            assert actual == case["events"], case["name"]


def test_type_resets_and_id_is_inherited():
    parser = Parser()
    events = parser.feed(b"retry: 250\n\nevent: a\nid: 1\ndata: x\n\ndata: y\n\nid: 2\ndata: z\n")
    assert [(e.type, e.id, e.data) for e in events] == [("a", "1", b"x"), ("message", "1", b"y")]


def test_error_lines_option_yields_error_events():
    for chunks in iter_splits(b'data: a\n\nerror: {"message":"no"}\n'):
        events = parse_events(chunks, error_lines=True)
        assert [(e.type, e.data) for e in events][1:] == [("error", b'{"message":"no"}')]


@pytest.mark.parametrize(
    "body", [b"data: " + b"x" * 200 + b"\n\n", b"x" * 200, b"data\n" * 200], ids=len
)
def test_oversized_event_raises_too_large(body):
    for chunks in iter_splits(body):
        with pytest.raises(TooLarge, match="100 bytes"):
            parse_events(chunks, max_event_bytes=100)


def test_size_limit_is_per_event():
    assert (
        len(parse_events([b"data: " + b"x" * 90 + b"\n\n: ping\n"] * 50, max_event_bytes=100)) == 50
    )


def test_large_event_is_not_copied_per_chunk():
    parser = Parser()
    parser.feed(b"data: " + b"x" * 10_000_000)
    parser.feed(b"x")
    tracemalloc.start()
    for _ in range(1000):
        parser.feed(b"x" * 100)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
    assert len(parser.feed(b"\n\n")[0].data) == 10_100_001
