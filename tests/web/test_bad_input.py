import gzip
import itertools
import json
import random
import tracemalloc

import pytest
import trio
from quart_trio import QuartTrio

from support.agents import ControllableAgent, echo_agent
from support.bodies import VALID_BODY
from support.http_client import (
    create_session_path,
    open_http_client,
    open_socket,
    open_stream,
    parse_error,
    parse_frames,
)
from support.observation import get_payloads, get_terminal_reason
from support.server import open_test_server, serve_app
from trioflux.web import create_blueprint


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "missing required field `content`"),
        (b'{"content": ', "truncated"),
        (b"content=hi", "malformed"),
        (b"[]", "Expected `object`"),
        (b'{"content": 5}', "$.content"),
        (b'{"content": "\xff"}', "utf-8"),
        (gzip.compress(b'{"content": "a"}'), "gzip"),
        ('{"content": "a"}'.encode("utf-16"), "UTF-16"),
        ('{"content": "a"}'.encode("utf-16-be"), "UTF-16-BE"),
        (b'{"content": "a", "if_busy": "wait"}', "if_busy"),
        (b'{"content": "a", "detach_seconds": 1e999}', "detach_seconds"),
        (b'{"content": "a", "x": ' + b"[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_body_gets_an_error_that_names_the_cause(body, cause):
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        response = await client.post(f"{await create_session_path(client)}/stream", content=body)
        assert parse_error(response) == (400, "invalid_request")
        assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("encoding", "content_type"),
    [
        ("utf-8-sig", "application/json"),
        ("utf-8", "application/x-www-form-urlencoded"),
        ("utf-8", 'Application/JSON; Charset="UTF-8"'),
        ("utf-16", "application/json; charset=utf-16"),
        ("latin-1", "application/json; charset=ISO-8859-1"),
    ],
)
async def test_ordinary_variations_work_like_clean_input(encoding, content_type):
    body = '{\r\n"content": "é", "if_busy": "Queue", "turn_id": null}\r\n'.encode(encoding)
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        session_id = (await client.post("/sessions/", json={})).json()["id"]
        response = await client.post(
            f"/sessions/{session_id}/stream/", content=body, headers={"content-type": content_type}
        )
        assert get_payloads(parse_frames(response.content)) == ["é"]


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize("has_content_length", [False, True])
async def test_an_oversized_body_is_refused_and_disturbs_no_stream(http2, has_content_length):
    async def generate_chunks():
        for _ in range(30):
            yield b" " * 100_000

    async with (
        open_test_server(ControllableAgent(), max_body_bytes=10**6) as server,
        open_http_client(server, http2=http2) as client,
    ):
        path = await create_session_path(client)
        async with open_stream(
            client, "POST", f"{path}/stream", json={"content": "hang"}
        ) as stream:
            response = await client.post(
                "/chat", content=b" " * 3_000_000 if has_content_length else generate_chunks()
            )
            assert parse_error(response) == (413, "too_large")
            await client.post(f"{path}/stop")
            assert get_terminal_reason(await stream.read_remaining_frames()) == "stopped"


async def test_an_unbounded_body_is_refused_early_and_not_buffered():
    head = "%s HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunk = b"10000\r\n%b\r\n" % (b" " * 0x10000)
    async with open_test_server(ControllableAgent(), max_body_bytes=10**6) as server:
        async with await open_socket(server) as stream:
            await stream.send_all((head % "POST /chat").encode() + chunk * 20)
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 413")
        session = await server.runtime.create_session()
        async with session.stream("hang"), await open_socket(server) as stream:
            await stream.send_all((head % f"GET /sessions/{session.id}/stream").encode())
            tracemalloc.start()
            for _ in range(400):
                await stream.send_all(chunk)
            retained_bytes, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert retained_bytes < 5_000_000


async def test_unknown_routes_and_methods_are_typed():
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        assert parse_error(await client.get("/nowhere")) == (404, "not_found")
        response = await client.put("/sessions")
        assert (
            parse_error(response) == (405, "invalid_request")
            and "POST" in response.headers["allow"]
        )


@pytest.mark.parametrize("prefix", ["", "/agent"])
async def test_a_blueprints_routing_errors_are_typed_and_the_hosts_are_unchanged(prefix):
    app = QuartTrio(__name__)
    app.register_blueprint(create_blueprint(echo_agent, store="memory"), url_prefix=prefix or None)
    app.add_url_rule("/v1/host", "host", lambda: "host")
    for status in (404, 405):
        app.register_error_handler(status, lambda error: ("the host's page", error.code))
    async with serve_app(app) as server, open_http_client(server) as client:
        response = await client.put(f"{prefix}/sessions/x/stream")
        assert parse_error(response) == (405, "invalid_request")
        assert "POST" in response.headers["allow"]
        for path in ["/sessions/x/unknown", "/api/chat/x", *(["/unknown"] if prefix else [])]:
            assert parse_error(await client.get(prefix + path)) == (404, "not_found")
        for path, status in [
            ("/unknown", 404),
            ("/sessionsx", 404),
            ("/v1/x", 404),
            ("/v1/host", 405),
        ]:
            response = await client.put(path)
            assert (response.status_code, response.text) == (status, "the host's page")


async def test_a_trailing_slash_changes_no_routes_status():
    values = {"<name>": "index.html", "<path:name>": "trioflux"}
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        for rule in server.app.url_map.iter_rules():
            for method in rule.methods if not rule.rule.endswith("/") else ():
                statuses = []
                for suffix in ("", "/"):
                    session_id = (await create_session_path(client)).rpartition("/")[2]
                    parts = [values.get(part, part) for part in rule.rule.split("/")]
                    path = "/".join(session_id if "<" in part else part for part in parts)
                    statuses.append((await client.request(method, path + suffix)).status_code)
                assert statuses[0] == statuses[1], (method, rule)


async def test_only_lone_surrogate_escapes_are_replaced():
    atoms = [r"\ud83d", r"\uDE42", r"\\", "ud83d", r"\n"]
    escaped = " ".join(map("".join, itertools.product(atoms, repeat=4)))
    decoded = json.loads(f'"{escaped}"')
    expected = "".join("\ufffd" if 0xD800 <= ord(char) <= 0xDFFF else char for char in decoded)
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        body = f'{{"stream": false, "message": "{escaped}"}}'
        assert (await client.post("/chat", content=body)).json()["content"] == expected


async def test_every_route_with_text_accepts_a_lone_surrogate():
    text = "cut \ud83d"
    message = {
        "id": "m",
        "role": "user",
        "content": text,
        "parts": [{"type": "text", "text": text}],
    }
    arguments = {"name": "chat", "arguments": {"message": text}}
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    async with (
        open_test_server(echo_agent) as server,
        open_http_client(server, headers=headers) as client,
    ):
        for path, body in {
            f"{await create_session_path(client)}/stream": {"content": text},
            "/sessions": {"history": [message]},
            "/chat": {"message": text},
            "/markdown": {"text": text},
            "/v1/chat/completions": {"messages": [message]},
            "/api/chat": {"id": "c", "messages": [message]},
            "/ag-ui": {"threadId": "t", "runId": "r", "messages": [message]},
            "/mcp": {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": arguments},
        }.items():
            response = await client.post(path, content=json.dumps(body))
            assert response.is_success and "cut \ufffd" in response.text, path


FIELD_NAMES = """content message stream turn_id if_busy detach_seconds attachment_ids
history role id
interrupt_id decision modified_args rewind_to message_id messages parts type text trigger
messageId threadId runId resume forwardedProps model tools jsonrpc method params name arguments
blocks"""
FIELDS = FIELD_NAMES.split()
SCALARS = [
    None,
    True,
    -1,
    2**70,
    1.5,
    "",
    "a",
    "user",
    "text",
    "approve",
    "\0",
    "\ud800",
    "é" * 300,
]
QUERIES = ["", "after=", "after=%ff", "limit=0", "limit=9" + "9" * 30, "cursor=nan_x", "cursor=%00"]
QUERIES += ["last=-1", "last=" + "9" * 30, "turn_id=%0a", "%ff=%ff"]
HEADERS = [
    {},
    {"last-event-id": b"\xff"},
    {"content-type": "application/json; charset=hex"},
    {"content-type": "application/json; charset=punycode"},
    {"content-type": 'multipart/form-data; charset="\\"'},
    {"origin": "null"},
    {"host": "[::1"},
]


def generate_json(rng, depth=0):
    shape = rng.random() if depth else 0
    if depth > 3 or shape > 0.4:
        return rng.choice(SCALARS)
    if shape > 0.2:
        return [generate_json(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {rng.choice(FIELDS): generate_json(rng, depth + 1) for _ in range(rng.randrange(12))}


def mutate_json(rng, value):
    """Return `value` with one mutation, which passes more validation than random data."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        name = rng.choice([*value, *value, rng.choice(FIELDS)])
        return value | {name: mutate_json(rng, value.get(name))}
    if isinstance(value, list) and value and rng.random() < 0.8:
        return [*value[:-1], mutate_json(rng, value[-1])]
    return generate_json(rng, 1)


@pytest.mark.parametrize("seed", range(3))
async def test_no_input_to_any_route_gives_a_500_or_a_hang(seed, tmp_path, caplog):
    rng = random.Random(seed)
    async with (
        open_test_server(echo_agent, store=tmp_path / "db") as server,
        open_http_client(server) as client,
    ):
        rules = [
            (rule, method) for rule in server.app.url_map.iter_rules() for method in rule.methods
        ]
        rules.sort(key=lambda pair: (pair[0].rule, pair[1]))
        for rule, method in rules * 8:
            existing_id = (await create_session_path(client)).rpartition("/")[2]
            session_id = rng.choice([existing_id] * 5 + ["%00", "%ff", "x" * 3000])
            path = "/".join(session_id if "<" in part else part for part in rule.rule.split("/"))
            value = rng.choice(
                [generate_json(rng), mutate_json(rng, VALID_BODY), mutate_json(rng, VALID_BODY)]
            )
            body = json.dumps(value).encode()
            with trio.fail_after(30):
                response = await client.request(
                    method,
                    f"{path}?{rng.choice(QUERIES + [''] * 10)}",
                    content=rng.choice([body] * 8 + [body[:-2], rng.randbytes(20)]),
                    headers=rng.choice(HEADERS + [{}] * 20),
                )
            assert response.status_code < 500, (response.request.url, body, caplog.text)
    assert "ERROR" not in caplog.text
