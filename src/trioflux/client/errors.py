"""The client's errors, their classification, and the retry policy."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from typing import TypeVar

import attrs
import httpx
import trio

from trioflux.core import errors
from trioflux.core.errors import TriofluxError

T = TypeVar("T")

MAX_RETRIES = 7
_MAX_DELAY_SECONDS = 30
_ERROR_CLASS_BY_STATUS = {
    error_class.status: error_class
    for error_class in (
        errors.InvalidRequest,
        errors.Unauthorized,
        errors.Forbidden,
        errors.NotFound,
        errors.Conflict,
        errors.Gone,
        errors.TooLarge,
        errors.RateLimited,
        errors.Unavailable,
    )
}


class ConnectionLost(TriofluxError):
    """The server was unreachable, or the connection timed out."""

    code, status = "connection_lost", 0


class UnexpectedReply(TriofluxError):
    """A response whose `status` has no error class of its own, such as a proxy's 502."""

    code = "unexpected_reply"

    def __init__(self, message: str, status: int, *, retry_after: float | None = None) -> None:
        super().__init__(message, retry_after=retry_after)
        self.status = status  # type: ignore[misc]


@attrs.frozen
class ErrorClassification:
    """The result of `classify_error`.

    Attributes:
        kind: `abort`, `offline`, `rate_limited`, `unavailable`, `server`, `unauthorized`, `refused`
            or `unknown`.
        message: The text to display, or None for a cancellation.
        retry_after: Seconds to wait before a retry, or None if a retry would not help.
    """

    kind: str
    message: str | None
    retry_after: float | None = None


def classify_error(error: BaseException) -> ErrorClassification:
    """Return the kind of `error`, a message to display, and the delay before a retry."""
    if isinstance(error, trio.Cancelled | KeyboardInterrupt):
        return ErrorClassification("abort", None)
    if not isinstance(error, TriofluxError):
        return ErrorClassification("unknown", str(error))
    defaults_by_status = {0: ("offline", 3), 429: ("rate_limited", 15), 503: ("unavailable", 60)}
    if error.status in defaults_by_status or error.status >= 500:
        kind, default_seconds = defaults_by_status.get(error.status, ("server", 10))
        retry_after = error.retry_after
        return ErrorClassification(
            kind, error.message, default_seconds if retry_after is None else retry_after
        )
    return ErrorClassification("unauthorized" if error.status == 401 else "refused", error.message)


def is_retryable(error: TriofluxError) -> bool:
    """Return whether `error` is transient: a lost connection, 408, 429 or 5xx."""
    return error.status in (0, 408, 429) or error.status >= 500


def is_resend_requested(error: TriofluxError) -> bool:
    """Return whether `error` is a 503 whose `Retry-After` is at most `_MAX_DELAY_SECONDS`.

    A draining or full node sends this response, and another node may accept the same request.
    """
    delay = error.retry_after
    return error.status == 503 and delay is not None and delay <= _MAX_DELAY_SECONDS


async def call_with_retries(
    request: Callable[[], Awaitable[T]], should_retry: Callable[[TriofluxError], bool]
) -> T:
    """Return the result of `request`, retried at most `MAX_RETRIES` times while `should_retry`."""
    for retry_count in range(MAX_RETRIES):
        try:
            return await request()
        except TriofluxError as error:
            if not should_retry(error):
                raise
            await wait_before_retry(retry_count, error)
    return await request()


async def wait_before_retry(retry_count: int, error: TriofluxError) -> None:
    """Sleep for 0, 0.5, 1, 2 s and so on by `retry_count`, or `error.retry_after` if longer."""
    delay_seconds = retry_count and 0.25 * 2 ** min(retry_count, 16)
    await trio.sleep(min(max(delay_seconds, error.retry_after or 0), _MAX_DELAY_SECONDS))


def build_http_error(response: httpx.Response) -> TriofluxError:
    """Return the exception for a non-2xx `response`, of the class that the server raised."""
    status = response.status_code
    message = f"the server returned {status} {response.reason_phrase}".strip()
    with contextlib.suppress(ValueError, LookupError, TypeError):
        message = str(response.json()["error"]["message"])
    retry_after = _parse_retry_after(response.headers.get("Retry-After", ""))
    if status in _ERROR_CLASS_BY_STATUS:
        return _ERROR_CLASS_BY_STATUS[status](message, retry_after=retry_after)
    return UnexpectedReply(message, status, retry_after=retry_after)


def _parse_retry_after(retry_after: str) -> float | None:
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
