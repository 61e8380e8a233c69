"""Retries, and the error messages for model failures."""

import logging
import time
from email.utils import formatdate
from itertools import pairwise

import httpx
import pytest
import trio

from support.turns import open_test_session, run_single_turn
from support.upstream import (
    Disconnect,
    Error,
    Headers,
    HttpResponse,
    ThreadSafeEvent,
    encode_openai_chunk,
    reserve_closed_url,
)
from trioflux.agents import ModelAgent
from trioflux.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel

KEY = "sk-very-secret-key"
RETRY_IMMEDIATELY = {"retry-after-ms": "0"}


async def measure_retry_delays(status, headers=None, text="busy", **options):
    """Return the delays between requests to a server that always returns `status`."""
    times = []

    def handle_request(request):
        times.append(trio.current_time())
        return httpx.Response(status, headers=headers, text=text)

    async with httpx.AsyncClient(transport=httpx.MockTransport(handle_request)) as client:
        model = OpenAIModel("m", base_url="http://model.invalid", client=client, **options)
        assert (await run_single_turn(ModelAgent(model))).reason == "upstream_error"
    return [later - earlier for earlier, later in pairwise(times)]


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503, 529])
async def test_temporary_failures_are_retried_twice(autojump_clock, status):
    first, second = await measure_retry_delays(status)
    assert (0.375 <= first <= 0.5, 0.75 <= second <= 1) == (True, True)


async def test_backoff_doubles_up_to_eight_seconds(autojump_clock):
    assert [6 <= delay <= 8 for delay in await measure_retry_delays(500, max_retries=6)] == [
        False
    ] * 4 + [True] * 2


@pytest.mark.parametrize(
    ("status", "headers", "text", "expected"),
    [
        (429, {"retry-after": "2.5"}, "", [2.5, 2.5]),
        (429, {"retry-after": "9", "retry-after-ms": "250"}, "", [0.25, 0.25]),
        (429, {"retry-after": "121"}, "", []),
        (429, {}, '{"error": {"code": "insufficient_quota"}}', []),
        (429, {}, "enforced_spend_limit_reached", []),
        (500, {"x-should-retry": "false"}, "", []),
        (400, {"x-should-retry": "true", "retry-after": "1"}, "", [1, 1]),
        *[(status, {}, "", []) for status in (400, 401, 402, 403, 404, 422)],
    ],
)
async def test_retry_headers_and_quota_errors(autojump_clock, status, headers, text, expected):
    assert await measure_retry_delays(status, headers, text) == pytest.approx(expected)


async def test_retry_after_as_date_or_invalid_value(autojump_clock):
    date = formatdate(time.time() + 100, usegmt=True)
    assert 60 < (await measure_retry_delays(503, {"retry-after": date}))[0] <= 100
    for invalid_value in ("soon", "nan", "-1"):
        assert (await measure_retry_delays(503, {"retry-after": invalid_value}))[0] <= 0.5


@pytest.mark.parametrize(
    "failure",
    [
        HttpResponse(503, headers=RETRY_IMMEDIATELY),
        Disconnect(),
        [encode_openai_chunk(role="assistant"), Disconnect()],
        [Headers(), ThreadSafeEvent()],
    ],
    ids=["503", "cut", "cut before output", "silence"],
)
async def test_a_failure_before_the_first_output_is_retried(failure):
    async with open_test_session(failure, "ok", model={"idle_seconds": 0.4}) as harness:
        result = await harness.send_message()
    assert (result.text, result.ending.payload["usage"]["complete"]) == ("ok", True)


@pytest.mark.parametrize("api", [OpenAIModel, AnthropicModel, OpenAIResponsesModel])
async def test_an_overload_in_the_stream_is_retried(api):
    async with open_test_session(Error("Overloaded"), "ok", api=api) as harness:
        assert (await harness.send_message()).text == "ok"


async def test_an_unknown_error_event_is_not_retried():
    async with open_test_session(Error("boom"), "ok") as harness:
        assert (await harness.send_message()).reason == "upstream_error"


@pytest.mark.parametrize(
    ("error_response", "expected_text"),
    [
        (HttpResponse(401, f"Incorrect API key provided: {KEY[:9]}***"), "rejected the API key"),
        (
            HttpResponse(400, "API key not valid. Please pass a valid API key."),
            "rejected the API key",
        ),
        (HttpResponse(404, "The model `m` does not exist"), "model name 'm'"),
        (
            HttpResponse(404, {"error": {"type": "not_found_error", "message": "model: m"}}),
            "name 'm'",
        ),
        (HttpResponse(400, "Model Not Exist"), "model name 'm'"),
        (HttpResponse(404, {"detail": "Not Found"}), "base URL"),
        (HttpResponse(404, b"404 page not found"), "base URL"),
        (HttpResponse(308, b"", {"location": "/elsewhere"}), "base URL"),
        (HttpResponse(200, b"<html>Welcome</html>"), "base URL"),
        (HttpResponse(402, "Insufficient Balance"), "Insufficient Balance"),
        (HttpResponse(400, f"bad header {KEY} or other-secret"), "bad header [hidden] or [hidden]"),
        (HttpResponse(502, f"{'x' * 495}{KEY}".encode(), RETRY_IMMEDIATELY), "HTTP 502"),
        (Error(f"no {KEY}"), "no [hidden]"),
    ],
)
async def test_the_message_names_the_cause_and_no_secret(
    api, caplog, error_response, expected_text
):
    caplog.set_level(logging.DEBUG)
    model = {"api_key": KEY, "headers": {"Proxy-Token": "other-secret"}}
    async with open_test_session(error_response, api=api, model=model) as harness:
        result = await harness.send_message()
    assert (result.reason, expected_text in result.ending.payload["message"]) == (
        "upstream_error",
        True,
    )
    visible_text = f"{result} {caplog.text} {vars(api('m', **model))}"
    assert (KEY[:5] in visible_text, "other-secret" in visible_text) == (False, False)


async def test_missing_key_error_names_variable():
    async with open_test_session(HttpResponse(401)) as harness:
        assert "none was sent, so set TRIOFLUX_MODEL_KEY" in str(
            (await harness.send_message()).ending
        )


async def test_connection_refused_error_has_no_secret():
    with reserve_closed_url() as url:
        with_secrets = url.replace("//", "//user:hunter2@") + "?key=hunter3"
        result = await run_single_turn(
            ModelAgent(OpenAIModel("m", base_url=with_secrets, max_retries=0))
        )
    message = result.ending.payload["message"]
    assert f"no model API at {url}/chat/completions" in message
    assert ("refused" in message, "hunter" in message) == (True, False)
