"""The classifier on recorded error replies, and on errors inside a stream."""

import json

import pytest

from support.requirements import get_fixture_path
from trioflux import UpstreamError
from trioflux.models.error_classification import ErrorClassifier
from trioflux.models.errors import ContextOverflow, Refused, RequestRejected, RetryableError

CLASSIFIER = ErrorClassifier("m", "http://model.invalid/v1", "", ())
EXPECTED_CLASSES = {
    "context_overflow": {ContextOverflow},
    "content_refused": {Refused},
    "retryable": {RetryableError},
    "account": {UpstreamError, RequestRejected},
    "request": {UpstreamError, RequestRejected},
}


def test_recorded_errors():
    path = get_fixture_path("provider-streams").parent / "provider-errors.json"
    replies = json.loads(path.read_text())
    assert len(replies) == 46
    for reply in replies:
        error = CLASSIFIER.classify_response(reply["status"], {}, reply["body"].encode())
        assert type(error) in EXPECTED_CLASSES[reply["expected"]], reply["name"]


@pytest.mark.parametrize("status", [400, 429, 500, 503])
def test_throttling_is_not_an_overflow(status):
    body = b'{"message": "Too many tokens, please wait before trying again."}'
    assert type(CLASSIFIER.classify_response(status, {}, body)) is RetryableError


@pytest.mark.parametrize(
    ("fields", "expected_class"),
    [
        ({"type": "overloaded_error"}, RetryableError),
        ({"code": "server_error"}, RetryableError),
        ({"code": 502}, RetryableError),
        ({"code": 429, "message": "too many tokens"}, RetryableError),
        ({"code": "context_length_exceeded"}, ContextOverflow),
        ({"code": "insufficient_quota", "message": "try again"}, UpstreamError),
        ({"code": 401, "message": "try again"}, UpstreamError),
    ],
)
def test_error_events(fields, expected_class):
    data = json.dumps({"error": fields}).encode()
    assert type(CLASSIFIER.classify_event(data, after_output=False)) is expected_class


def test_openrouters_raw_cause_is_in_the_message():
    body = b'{"error": {"message": "Provider returned error", "metadata": {"raw": "disk full"}}}'
    assert "disk full" in CLASSIFIER.classify_response(502, {}, body).message
    assert "disk full" in CLASSIFIER.classify_event(body, after_output=True).message
