"""Every error that trioflux raises, with its wire code and HTTP status.

TriofluxError
├─ InvalidRequest 400, Unauthorized 401, Forbidden 403, NotFound 404
├─ Conflict 409, Gone 410, TooLarge 413, RateLimited 429
├─ Unavailable 503
│  └─ StoreError, HandedOver
├─ ConfigError             at start-up
└─ TurnError               raised in an agent; its message reaches the client in an error frame
   └─ UpstreamError
"""

from collections.abc import Mapping
from typing import Any, ClassVar


class TriofluxError(Exception):
    """The base of every trioflux error. The message is safe to show to the caller."""

    code: str = "internal"
    status: ClassVar[int] = 500

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.retry_after = retry_after


class InvalidRequest(TriofluxError):
    """An argument or a request body is invalid."""

    code, status = "invalid_request", 400


class Unauthorized(TriofluxError):
    """The request has no valid credentials."""

    code, status = "unauthorized", 401


class Forbidden(TriofluxError):
    """The caller may not make this request."""

    code, status = "forbidden", 403


class NotFound(TriofluxError):
    """The session, turn or file does not exist, or belongs to another user."""

    code, status = "not_found", 404


class Conflict(TriofluxError):
    """The request conflicts with the session's state."""

    code, status = "conflict", 409


class Gone(TriofluxError):
    """The requested frames have expired or were lost."""

    code, status = "gone", 410


class TooLarge(TriofluxError):
    """A size limit or a quota would be exceeded."""

    code, status = "too_large", 413


class RateLimited(TriofluxError):
    """The user is over a rate limit. `retry_after` is the seconds to wait."""

    code, status = "rate_limited", 429


class Unavailable(TriofluxError):
    """The service cannot take the request now. It may succeed later."""

    code, status = "unavailable", 503


class StoreError(Unavailable):
    """The store failed. A write that raises this may or may not have been applied."""


class HandedOver(Unavailable):
    """This process has stopped serving a turn that continues. Attach again after the cursor."""


class ConfigError(TriofluxError):
    """An option, file or server that trioflux cannot start with."""


class TurnError(TriofluxError):
    """Ends the turn with an error frame that shows this message, unlike any other exception.

    `code` replaces the frame's `agent_error`, `retry_after` tells the client how many seconds to
    wait, and `details` holds more JSON fields for the frame's payload.
    """

    code, status = "agent_error", 500

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        retry_after: float | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message, retry_after=retry_after)
        self.details = dict(details or {})
        if code is not None:
            self.code = code


class UpstreamError(TurnError):
    """The model's provider failed or refused the request."""

    code, status = "upstream_error", 502


def format_missing_extra(extra: str) -> str:
    """Return the part of an error message that says how to install the optional `extra`."""
    return f'needs the {extra} extra: run `pip install ".[{extra}]"` in a clone of trioflux'


# The HTTP status of each error frame's code, for replies that are not streams.
ENDING_STATUS = {
    "agent_error": 500,
    "upstream_error": 502,
    "wall_clock": 504,
    "turn_too_large": 500,
    "store_error": 503,
    "server_shutdown": 503,
    "server_lost": 503,
    "approval_required": 409,
}
