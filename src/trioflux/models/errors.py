"""The errors that a model raises. Unless noted, they end a turn as `upstream_error`."""

from trioflux.core.errors import UpstreamError


class RetryableError(UpstreamError):
    """A transient failure. `retry_after` is the delay that the provider requested, if any."""


class Refused(UpstreamError):
    """The provider refused the content of a message, and would refuse it again."""


class ContextOverflow(Refused):
    """The prompt exceeds the model's context window."""


class RequestRejected(UpstreamError):
    """The provider rejected the request, and did not name a message's content as the cause."""


class UnexplainedRejection(RequestRejected):
    """A rejection with an unrecognised cause, which may be a message's content."""


class InvalidOutput(UpstreamError):
    """The reply does not match `output_type`, also after a retry."""


class TooManyCalls(UpstreamError):
    """The reply has more tool calls than `max_calls_per_step`: `turn_too_large`."""

    code, status = "turn_too_large", 500
