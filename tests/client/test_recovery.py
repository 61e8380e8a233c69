"""The Python client against scripted responses, on the mock clock."""

import json
from contextlib import asynccontextmanager
from itertools import pairwise

import httpx
import pytest
import trio

import trioflux
from trioflux.client import (
    MALFORMED,
    ConnectionLost,
    HistoryFrame,
    UnexpectedReply,
    classify_error,
    open_client,
)

SEND, ATTACH = "POST /sessions/s/stream", "GET /sessions/s/stream"
RESUME, STOP = "POST /sessions/s/resume", "POST /sessions/s/stop"
STATUS = "GET /sessions/s"
DISCONNECT, HANG = object(), float("inf")


def encode_frame(id, type, payload):
    data = json.dumps({"type": type, "event_id": str(id), "payload": payload}, ensure_ascii=False)
    return f"id: {id}\ndata: {data}\n\n".encode()


def encode_text(id, payload):
    return encode_frame(id, "content", payload)


def encode_done(id):
    return encode_frame(id, "done", {"reason": "complete"})


class ScriptedStream(httpx.AsyncByteStream):
    def __init__(self, steps):
        self.steps = iter(steps)

    def __aiter__(self):
        return self

    async def __anext__(self):
        await trio.lowlevel.checkpoint()
        for step in self.steps:
            if step is DISCONNECT:
                raise httpx.ReadError("")
            if isinstance(step, bytes):
                return step
            await trio.sleep(step)
        raise StopAsyncIteration


def respond_sse(*steps, headers=None):
    return lambda request: httpx.Response(200, headers=headers, stream=ScriptedStream(steps))


def respond_json(body=None, status=200, **headers):
    return lambda request: httpx.Response(status, json=body, headers=headers)


def respond_error(status, **headers):
    return respond_json({"error": {"code": "x", "message": "the cause"}}, status, **headers)


def fail_connection(request):
    raise httpx.ConnectError("refused")


class ScriptedServer:
    """Each route returns its responses in order, and repeats the last one."""

    def __init__(self, routes):
        self.routes, self.requests = routes, []

    def get_requests(self, route):
        return [request for request in self.requests if request.route == route]

    def get_intervals(self, route=None):
        return [
            later_request.time - request.time
            for request, later_request in pairwise(
                self.get_requests(route) if route else self.requests
            )
        ]

    async def handle_request(self, request):
        request.route = f"{request.method} {request.url.raw_path.decode()}"
        request.time, request.json = trio.current_time(), json.loads(request.content or "null")
        responses = self.routes.get(request.route, respond_error(404))
        responses = responses if isinstance(responses, list) else [responses]
        response = responses[min(len(self.get_requests(request.route)), len(responses) - 1)]
        self.requests.append(request)
        await trio.lowlevel.checkpoint()
        return await trio.sleep_forever() if response is HANG else response(request)


@asynccontextmanager
async def open_scripted_session(routes, **options):
    server = ScriptedServer(routes)
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(server.handle_request)) as http,
        open_client("server/#chat", http_client=http, **options) as client,
    ):
        yield client.session("s"), server


async def read_frames(stream_context):
    async with stream_context as frames:
        return [frame async for frame in frames]


def get_payloads(frames, type="content"):
    return [frame.payload for frame in frames if frame.type == type]


def join_text(frames):
    return "".join(get_payloads(frames))


async def test_disconnect_at_any_byte_loses_and_duplicates_nothing(autojump_clock):
    events = [encode_text(1, "第一"), encode_text(2, "😀\u2028"), encode_done(3)]
    body = b"".join(events)

    def respond_after_cursor(request):
        return respond_sse(*events[int(request.headers.get("Last-Event-ID", 0)) :])(request)

    for offset in range(len(body)):
        async with open_scripted_session(
            {
                SEND: [respond_sse(body[:offset], DISCONNECT), respond_after_cursor],
                ATTACH: respond_after_cursor,
            }
        ) as (session, _):
            frames = await read_frames(session.stream("hi"))
        assert [frame.event_id for frame in frames] == ["1", "2", "3"]
        assert frames[1] == trioflux.Frame("content", "2", "😀\u2028")


async def test_duplicate_frames_are_dropped_and_store_error_is_terminal(autojump_clock):
    failure = b'data: {"type":"error","event_id":null,"payload":{"code":"store_error"}}\n\n'
    routes = {
        SEND: respond_sse(encode_text(9, "a")),
        ATTACH: respond_sse(encode_text(9, "a"), encode_text(10, "b"), failure, HANG),
    }
    async with open_scripted_session(routes) as (session, _), session.stream("hi") as frames:
        assert [frame.payload async for frame in frames] == ["a", "b", {"code": "store_error"}]
        assert frames.last_event_id == "10"


async def test_disconnect_before_first_frame_repeats_the_same_request(autojump_clock):
    responses = [
        fail_connection,
        respond_sse(DISCONNECT),
        respond_error(503),
        HANG,
        respond_sse(encode_text(1, "a"), encode_done(2)),
    ]
    async with open_scripted_session({SEND: responses, RESUME: responses}) as (session, server):
        assert join_text(await read_frames(session.stream("hi"))) == "a"
        assert join_text(await read_frames(session.resume("i", "approve", {"n": 1}))) == "a"
    for route in (SEND, RESUME):
        assert [request.json for request in server.get_requests(route)] == [
            server.get_requests(route)[0].json
        ] * 5
    assert server.get_requests(SEND)[0].json["turn_id"]


@pytest.mark.parametrize("status", [respond_json({"id": "s", "status": "idle"}), fail_connection])
async def test_error_is_raised_after_seven_retries_with_back_off(autojump_clock, status):
    async with open_scripted_session(
        {SEND: respond_sse(encode_text(1, "a")), ATTACH: fail_connection, STATUS: status}
    ) as (session, server):
        with pytest.raises(ConnectionLost, match="cannot reach http://server: refused"):
            await read_frames(session.stream("hi"))
    assert server.get_intervals() == [0, 0.5, 1, 2, 4, 8, 16, 0]


async def test_running_turn_is_retried_beyond_the_limit(autojump_clock):
    routes = {
        SEND: respond_sse(encode_text(1, "a")),
        ATTACH: [*[respond_error(502)] * 9, respond_sse(encode_done(2))],
        STATUS: respond_json({"id": "s", "status": "running", "turn_id": "t"}),
    }
    async with open_scripted_session(routes) as (session, server):
        await read_frames(session.stream("hi", turn_id="t"))
    assert server.get_intervals(ATTACH)[5:] == [16, 30, 30, 30]


async def test_frame_or_heartbeat_resets_retry_count_but_preamble_does_not(autojump_clock):
    preamble = respond_sse(b"retry: 1\n\n")
    responses = [
        preamble,
        preamble,
        respond_sse(encode_text(2, "b")),
        fail_connection,
        respond_sse(15, b":\n\n"),
        respond_sse(encode_done(3)),
    ]
    async with open_scripted_session(
        {SEND: respond_sse(encode_text(1, "a")), ATTACH: responses}
    ) as (session, server):
        await read_frames(session.stream("hi"))
    assert server.get_intervals(ATTACH) == [0.5, 1, 0, 0.5, 15]


async def test_idle_timeout_triggers_reconnect(autojump_clock):
    first = respond_sse(
        encode_text(1, "a"), *[2, b":\n\n"] * 10, HANG, headers={"Trioflux-Heartbeat-Seconds": "2"}
    )
    async with open_scripted_session({SEND: first, ATTACH: respond_sse(encode_done(2))}) as (
        session,
        server,
    ):
        await read_frames(session.stream("hi"))
    assert server.get_intervals() == [25]


async def test_cancelled_iteration_step_loses_no_frame(autojump_clock):
    routes = {
        SEND: respond_sse(encode_text(1, "a"), HANG),
        ATTACH: respond_sse(encode_text(2, "b"), encode_done(3)),
    }
    async with open_scripted_session(routes) as (session, server), session.stream("hi") as frames:
        await anext(frames)
        with trio.move_on_after(1):
            await anext(frames)
        assert join_text([frame async for frame in frames]) == "b"
    assert not server.get_requests(STOP)


async def test_malformed_frame_is_reported_and_later_frames_are_intact(autojump_clock):
    raw_texts, malformed_events = [], b"id: 2\ndata: {oops\n\ndata: null\n\ndata: \xff\n\n"
    async with open_scripted_session(
        {
            SEND: respond_sse(
                encode_text(1, "a") + malformed_events + encode_text(3, "b"), encode_done(4)
            )
        }
    ) as (session, _):
        frames = await read_frames(session.stream("hi", on_parse_error=raw_texts.append))
    assert raw_texts == get_payloads(frames, MALFORMED) == ["{oops", "null", "\ufffd"]
    assert join_text(frames) == "ab"


CALLS = [{"id": id, "name": "look", "arguments": {}} for id in "ab"]
RESULTS = [
    {"id": id, "name": "look", "result": "found", "is_error": False, "status": "ok"} for id in "ab"
]
TURN_FRAMES = [
    {"type": type, "event_id": str(event_id), "payload": payload}
    for event_id, (type, payload) in enumerate(
        [
            *[("reasoning", "hm")] * 2,
            *[("content", token) for token in ("😀 ha", " ha")],
            *[("turn.tool_call", call) for call in CALLS],
            *[("turn.tool_result", result) for result in RESULTS],
            *[("content", token) for token in (" ha", " 第二", " end")],
            ("done", {"reason": "length"}),
        ],
        3,
    )
]
ENDING = TURN_FRAMES[-1]
ENCODED_FRAMES = [
    encode_frame(item["event_id"], item["type"], item["payload"]) for item in TURN_FRAMES[:-1]
]
FULL_TEXT, LAST_MESSAGE = "😀 ha ha ha 第二 end", " ha 第二 end"
MESSAGES = [
    {"turn_id": "t", "role": role, "content": content, "event_id": event_id, **fields}
    for role, content, event_id, fields in [
        ("user", "hi", None, {}),
        ("assistant", "😀 ha ha", "8", {"reasoning": "hmhm", "tool_calls": CALLS}),
        ("tool", "found", "9", {"name": "look", "tool_call_id": "a", "status": "ok"}),
        ("tool", "found", "10", {"name": "look", "tool_call_id": "b", "status": "ok"}),
        ("assistant", LAST_MESSAGE, "13", {}),
    ]
]
ENDED_ROUTES = {
    ATTACH: respond_error(410),
    STATUS: respond_json({"id": "s", "status": "done", "turn_id": "t", "ending": ENDING}),
    **{
        f"GET /sessions/s/turn?{query}after={cursor}": respond_json(
            {"ending": ENDING, "messages": MESSAGES, "frames": TURN_FRAMES[max(cursor - 2, 0) :]}
        )
        for query in ("", "turn_id=t&")
        for cursor in range(15)
    },
}


@pytest.mark.parametrize("status, latest_id", [("done", "t"), ("running", "later")])
async def test_410_after_any_frame_completes_the_turn(autojump_clock, status, latest_id):
    routes = ENDED_ROUTES | {
        STATUS: respond_json({"id": "s", "status": status, "turn_id": latest_id})
    }
    for count in range(len(ENCODED_FRAMES) + 1):
        async with open_scripted_session(
            routes | {SEND: [respond_sse(*ENCODED_FRAMES[:count]), respond_error(410)]}
        ) as (session, _):
            frames = await read_frames(session.stream("hi", turn_id="t"))
        assert [(frame.type, frame.event_id, frame.payload) for frame in frames] == [
            tuple(expected.values()) for expected in TURN_FRAMES
        ]
        assert all(
            isinstance(frame, HistoryFrame) and not frame.replaces for frame in frames[count:]
        )


async def test_ended_turn_is_completed_after_seven_failed_retries(autojump_clock):
    async with open_scripted_session(
        ENDED_ROUTES | {SEND: respond_sse(*ENCODED_FRAMES[:3]), ATTACH: fail_connection}
    ) as (session, server):
        assert join_text(await read_frames(session.stream("hi", turn_id="t"))) == FULL_TEXT
    assert len(server.get_requests(ATTACH)) == 7


async def test_undelivered_send_does_not_return_another_turn(autojump_clock):
    async with open_scripted_session(ENDED_ROUTES | {SEND: fail_connection}) as (session, _):
        with pytest.raises(ConnectionLost):
            await read_frames(session.stream("hi"))


@pytest.mark.parametrize("cursor, expected", [(None, FULL_TEXT), (2, FULL_TEXT), (11, " 第二 end")])
async def test_attach_returns_the_text_after_its_cursor(autojump_clock, cursor, expected):
    async with open_scripted_session(ENDED_ROUTES) as (session, _):
        assert join_text(await read_frames(session.attach(cursor))) == expected


@pytest.mark.parametrize(
    "cursor, expected_text, replaced, event_ids",
    [
        (5, FULL_TEXT, ["hmhm", "😀 ha ha"], ["7", "8", "9", "10", "14"]),
        (8, LAST_MESSAGE, [], ["9", "10", "14"]),
        (10, LAST_MESSAGE, [], ["14"]),
        (11, LAST_MESSAGE, [LAST_MESSAGE], ["14"]),
    ],
)
async def test_turn_stored_by_0_1_0_replaces_only_the_message_containing_the_cursor(
    autojump_clock, cursor, expected_text, replaced, event_ids
):
    turn = respond_json({"ending": ENDING, "messages": MESSAGES, "frames": None})
    async with open_scripted_session(
        ENDED_ROUTES | {f"GET /sessions/s/turn?after={cursor}": turn}
    ) as (session, _):
        frames = await read_frames(session.attach(cursor))
    assert join_text(frames) == expected_text
    assert [frame.payload for frame in frames if frame.replaces] == replaced
    assert [frame.event_id for frame in frames if frame.event_id] == event_ids


@pytest.mark.parametrize(
    "next_response",
    [
        respond_json(status=204),
        respond_sse(encode_text(15, "other"), headers={"Trioflux-Turn-Id": "next"}),
    ],
)
async def test_malformed_terminal_frame_is_fetched_from_history(autojump_clock, next_response):
    first = respond_sse(*ENCODED_FRAMES, b"id: 14\ndata: {\n\n", headers={"Trioflux-Turn-Id": "t"})
    async with open_scripted_session(ENDED_ROUTES | {SEND: first, ATTACH: next_response}) as (
        session,
        _,
    ):
        frames = await read_frames(session.stream("hi", turn_id="t"))
    assert (join_text(frames), frames[-1].type) == (FULL_TEXT, "done")


@pytest.mark.parametrize("first", [HANG, respond_sse(encode_text(1, "a"), HANG), fail_connection])
async def test_a_cancellation_in_any_phase_stops_that_turn(autojump_clock, first):
    async with open_scripted_session(
        {SEND: first, STOP: [fail_connection, respond_json({"stopped": True})]}
    ) as (session, server):
        with trio.move_on_after(2):
            await read_frames(session.stream("hi", turn_id="t"))
    assert [request.json for request in server.get_requests(STOP)] == [{"turn_id": "t"}] * 2


async def test_unanswered_stop_delays_cancellation_by_five_seconds(autojump_clock):
    async with open_scripted_session({SEND: HANG, STOP: HANG}) as (session, _):
        with trio.move_on_after(1):
            await read_frames(session.stream("hi"))
    assert trio.current_time() == 6


async def test_cancelled_attach_and_early_exit_send_no_stop(autojump_clock):
    live = respond_sse(encode_text(1, "a"), HANG)
    async with open_scripted_session({SEND: live, ATTACH: live}) as (session, server):
        with trio.move_on_after(1):
            await read_frames(session.attach())
        async with session.stream("hi") as frames:
            await anext(frames)
    assert not server.get_requests(STOP)


async def test_stop_without_turn_id_is_not_retried(autojump_clock):
    async with open_scripted_session({STOP: fail_connection}) as (session, server):
        with pytest.raises(ConnectionLost):
            await session.stop()
    assert len(server.get_requests(STOP)) == 1


async def test_concurrent_401s_share_one_token_refresh(autojump_clock):
    refreshes = []

    async def refresh():
        refreshes.append(await trio.sleep(1))
        return "new"

    def require_new_token(request):
        allowed = request.headers["Authorization"] == "Bearer new"
        return (respond_sse(encode_done(1)) if allowed else respond_error(401))(request)

    async with open_scripted_session(
        {SEND: require_new_token}, token="old", refresh_token=refresh
    ) as (session, server):
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(read_frames, session.stream("hi"))
        await read_frames(session.stream("hi"))
    assert (len(refreshes), len(server.requests)) == (1, 7)


@pytest.mark.parametrize(
    "refresh, request_count", [(lambda: "bad", 2), (lambda: 1 / 0, 1), (None, 1)]
)
async def test_a_second_401_or_a_failed_refresh_is_reported(autojump_clock, refresh, request_count):
    async with open_scripted_session({SEND: respond_error(401)}, refresh_token=refresh) as (
        session,
        server,
    ):
        with pytest.raises(trioflux.Unauthorized):
            await read_frames(session.stream("hi"))
    assert len(server.requests) == request_count


@pytest.mark.parametrize(
    "response, error_class, kind, retry_after",
    [
        (respond_error(409), trioflux.Conflict, "refused", None),
        (respond_error(401), trioflux.Unauthorized, "unauthorized", None),
        (respond_error(429), trioflux.RateLimited, "rate_limited", 15),
        (respond_error(429, **{"Retry-After": "2"}), trioflux.RateLimited, "rate_limited", 2),
        (respond_error(503), trioflux.Unavailable, "unavailable", 60),
        (respond_json("<html>", 502), UnexpectedReply, "server", 10),
        (fail_connection, ConnectionLost, "offline", 3),
    ],
)
async def test_errors_have_the_server_class_and_a_classification(
    autojump_clock, response, error_class, kind, retry_after
):
    async with open_scripted_session({SEND: response, STATUS: fail_connection}) as (session, _):
        with pytest.raises(error_class) as caught:
            await read_frames(session.stream("hi"))
    classification = classify_error(caught.value)
    assert (classification.kind, classification.retry_after) == (kind, retry_after)
    assert classify_error(KeyboardInterrupt()).message is None


async def test_foreign_response_raises_unexpected_reply(autojump_clock):
    async with open_scripted_session({STATUS: respond_json("a web page")}) as (session, _):
        with pytest.raises(UnexpectedReply, match="did not return a trioflux response"):
            await session.info()


async def test_unserializable_body_raises_invalid_request(autojump_clock):
    async with open_scripted_session({}) as (session, _):
        with pytest.raises(trioflux.InvalidRequest, match="JSON"):
            await read_frames(session.resume("i", "approve", {"n": object()}))


async def test_non_http_url_raises_config_error():
    with pytest.raises(trioflux.ConfigError, match="not an http"):
        async with open_client("ftp://server"):
            pass


def respond_503(seconds):
    return respond_error(503, **{"Retry-After": str(seconds)})


async def test_a_503_is_resent_after_retry_after_at_most_seven_times(autojump_clock):
    async with open_scripted_session({SEND: respond_503(3)}) as (session, server):
        with pytest.raises(trioflux.Unavailable):
            await read_frames(session.stream("hi"))
    assert server.get_intervals() == [3, 3, 3, 3, 4, 8, 16]
    assert len({request.json["turn_id"] for request in server.requests}) == 1


async def test_a_resend_continues_after_the_draining_node_has_exited(autojump_clock):
    async with open_scripted_session(
        {SEND: [respond_503(1), respond_error(502), fail_connection, respond_sse(encode_done(1))]}
    ) as (session, _):
        assert [frame.type for frame in await read_frames(session.stream("hi"))] == ["done"]


async def test_a_retry_after_above_the_longest_back_off_is_raised(autojump_clock):
    async with open_scripted_session({SEND: respond_503(31)}) as (session, server):
        with pytest.raises(trioflux.Unavailable):
            await read_frames(session.stream("hi"))
    assert len(server.requests) == 1


async def test_session_creation_is_retried_only_after_503_with_retry_after(autojump_clock):
    server = ScriptedServer(
        {"POST /sessions": [respond_503(2), respond_json({"id": "s"}), fail_connection]}
    )
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(server.handle_request)) as http,
        open_client("server", http_client=http) as client,
    ):
        assert (await client.create_session()).id == "s"
        with pytest.raises(ConnectionLost):
            await client.create_session()
    assert server.get_intervals() == [2, 0]
