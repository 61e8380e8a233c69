"""Classifying a provider's errors, and computing retry delays."""

import math
import random
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import attrs
import msgspec

from trioflux.core.encoding import replace_surrogates
from trioflux.core.errors import UpstreamError
from trioflux.models.errors import (
    ContextOverflow,
    Refused,
    RequestRejected,
    RetryableError,
    TooManyCalls,
    UnexplainedRejection,
)

_MAX_RETRY_AFTER_SECONDS = 120
_MAX_QUOTED_CHARACTERS = 500

# Statuses and error codes differ between providers, so the error text is matched too.
_INVALID_KEY_PATTERN = (
    r"(invalid|incorrect|valid|missing)[ _](x-)?api[ _-]?key|api[ _]key[ _](not valid|inv)"
)
_UNKNOWN_MODEL_PATTERN = (
    r"model_not_found|(invalid|unknown|no such|not a valid)[ _]model"
    r"|\bmodel\b.{0,120}(not (be )?found|not exist)"
)
_OVERFLOW_PATTERN = (
    r"context[ _-]?(length|window|size|limit)|(prompt|input) (is )?too long|reduce the length"
    r"|maximum (number of tokens|prompt length|model length)|too many (input )?tokens"
    r"|request_too_large|too_many_prompt_tokens|exceeded model token limit|string_above_max_length"
    r"|(prompt|input tokens) exceeds? max|input tokens exceed"
)
_FLAGGED_PATTERN = (
    r"moderation|flagged|content[ _](filter|policy|management|exists risk)|usage polic"
    r"|(inappropriate|sensitive|unsafe|prohibited)[ _]content|data_inspection_failed"
)
_SUSPENDED_PATTERN = (
    r"(account|organi[sz]ation|project|key) (has been|was|is) (flagged|suspend|disabled)"
)
_INVALID_IMAGE_PATTERN = (
    r"(invalid|unsupported|process|decode)[ _](the )?image|image_parse_error"
    r"|\.image\.source|image (input )?(is not supported|exceeds|is too large)"
)
# Local servers return HTTP 500 for input that their chat template or model does not support.
_UNSUPPORTED_INPUT_PATTERN = r"not supported|template|jinja"
_CONFLICTING_OPTIONS_PATTERN = r"cannot use both|(parse|invalid) grammar|schema conversion failed"
_QUOTA_EXHAUSTED_PATTERN = (
    r"insufficient[_ ](quota|balance)|enforced_spend_limit_reached|exceeded_current_quota"
)
# Rate limits and overloads, whose text often mentions tokens or the prompt's length.
_THROTTLED_PATTERN = (
    r"overloaded|rate.?limit|throttl|too many requests|resource_exhausted|tokens per min"
    r"|please wait|(server|service|model) is (too )?busy|(temporarily|service).unavailable"
)
_SERVER_FAILURE_PATTERN = (
    r"server.error|internal.error|\"api_error|unavailable|timed? ?out|try again|at capacity"
)
# These match an error's `code` or `type`, which outranks its wording.
_OVERFLOW_CODE_PATTERN = (
    r'"(code|type)": ?"(context_length_exceeded|exceed_context_size_error|too_many_prompt_tokens)"'
)
_OPTION_CODE_PATTERN = (
    r'"(code|type)": ?"((unsupported|unknown)_(parameter|value)|invalid_function_parameters'
    r'|invalid_json_schema|\w+_(below_min|above_max)_value)"'
)
_EVENT_STATUS_PATTERN = r'"(?:code|status|status_code|http_code)": ?"?([45]\d\d)\b'
# Causes that no change to the messages can remove.
_ACCOUNT_OR_OPTION_PATTERN = (
    r"credit|balance|billing|quota|payment|usage limit|spend|organi[sz]ation|account|location"
    r"|(unsupported|unknown|unrecognized)[ _](parameter|value|request argument)"
    r"|max_\w*tokens|temperature|top_[pk]|tool_choice|response_format|stream_options"
)


@attrs.frozen(repr=False)
class ErrorClassifier:
    """Builds one model's errors. They reach the log and anonymous clients, so contain no secret.

    Attributes:
        model: The model's name.
        url: The endpoint's URL, without credentials or a query.
        key_hint: The instruction to show if the API key is rejected.
        secrets: The strings to redact, longest first.
    """

    model: str
    url: str
    key_hint: str
    secrets: tuple[str, ...]

    def classify_response(
        self, status: int, headers: Mapping[str, str], body: bytes
    ) -> UpstreamError:
        """Return the error for a response whose `status` is not 200."""
        text = body.decode(errors="replace")
        message = self._extract_message(text)
        text = _strip_urls(text)
        detail = f"(HTTP {status}): {message}" if message else f"(HTTP {status})"
        if status == 401 or (status in (400, 403) and _matches_pattern(_INVALID_KEY_PATTERN, text)):
            # Providers quote parts of the key here, so their text is omitted.
            return UpstreamError(
                f"the model's server rejected the API key (HTTP {status}): {self.key_hint}"
            )
        if (status in (400, 404, 422) and _matches_pattern(_UNKNOWN_MODEL_PATTERN, text)) or (
            status == 404 and self.model in message and _matches_pattern(r"\bmodel\b", message)
        ):
            return UpstreamError(f"the model name {self.model!r} is unknown to its server {detail}")
        if status in (404, 405, 501) or 300 <= status < 400:
            return self.build_url_error(f"it does not serve this API {detail}")
        should_retry = headers.get("x-should-retry")
        if _is_overflow(status, text):
            return ContextOverflow(f"the message does not fit in the model's context {detail}")
        is_throttled = status in (400, 422, 500) and _is_throttled(text)
        if should_retry != "true" and not is_throttled:
            if (status in (400, 403, 422, 451) and _is_content_flagged(text)) or (
                status in (400, 422, 500) and _matches_pattern(_INVALID_IMAGE_PATTERN, text)
            ):
                return Refused(f"the model's provider refused the content {detail}")
            if status == 500 and _matches_pattern(_CONFLICTING_OPTIONS_PATTERN, text):
                return RequestRejected(f"the model rejected the request {detail}")
            if status in (400, 422, 451) or (
                status == 500 and _matches_pattern(_UNSUPPORTED_INPUT_PATTERN, text)
            ):
                return _get_rejection_class(text)(f"the model rejected the request {detail}")
        if status == 403:
            return UpstreamError(f"the API key has no access to the model {detail}")
        is_transient = (is_throttled or _is_transient_status(status)) and not _matches_pattern(
            _QUOTA_EXHAUSTED_PATTERN, text
        )
        error_class = (
            RetryableError
            if should_retry == "true" or (is_transient and should_retry != "false")
            else UpstreamError
        )
        return error_class(
            f"the model's server failed {detail}", retry_after=_parse_retry_after(headers)
        )

    def classify_event(self, data: bytes, *, after_output: bool) -> UpstreamError:
        """Return the error for an error event. An overflow `after_output` is a plain error."""
        text = data.decode(errors="replace")
        message, text = self._extract_message(text), _strip_urls(text)
        status_match = re.search(_EVENT_STATUS_PATTERN, text)
        status = int(status_match[1]) if status_match else None
        is_invalid_request = status in (400, 422) or "invalid_request_error" in text
        error_class = UpstreamError
        if _matches_pattern(_QUOTA_EXHAUSTED_PATTERN, text):
            pass
        elif _is_overflow(status or 400, text):
            error_class = UpstreamError if after_output else ContextOverflow
        elif _is_throttled(text):
            error_class = RetryableError
        elif _is_content_flagged(text):
            error_class = Refused
        elif is_invalid_request:
            error_class = UpstreamError if after_output else _get_rejection_class(text)
        elif (
            _is_transient_status(status)
            if status
            else _matches_pattern(_SERVER_FAILURE_PATTERN, text)
        ):
            error_class = RetryableError
        return error_class(f"the model reported an error: {message}")

    def build_url_error(
        self, cause: str, error_class: type[UpstreamError] = UpstreamError
    ) -> UpstreamError:
        """Return an `error_class` that names `cause` and suggests checking the base URL."""
        return error_class(
            f"no model API at {self.url}: {cause}. Check the base URL; most end in /v1"
        )

    def sanitize_text(self, text: str) -> str:
        """Return the untrusted `text` truncated, on one line and with `secrets` redacted."""
        for secret in self.secrets:
            text = text.replace(secret, "[hidden]")
        return replace_surrogates(" ".join(text[:_MAX_QUOTED_CHARACTERS].split()))

    def describe_exception(self, error: Exception) -> str:
        """Return the sanitized message of `error`, or its type name if it has none."""
        return self.sanitize_text(str(error) or type(error).__name__)

    def _extract_message(self, text: str) -> str:
        try:
            value: Any = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return "an HTML page" if text.lstrip().startswith("<") else self.sanitize_text(text)
        raw_cause = None
        while isinstance(value, dict | list) and value:
            if isinstance(value, list):
                value = value[0]
                continue
            # OpenRouter's own message is generic, and this field has the provider's.
            if isinstance(metadata := value.get("metadata"), dict):
                raw_cause = metadata.get("raw")
            value = value.get("error") or value.get("message") or value.get("detail")
        if not isinstance(value, str):
            return self.sanitize_text(text)
        return self.sanitize_text(f"{value}: {raw_cause}" if raw_cause else value)


def redact_error(error: UpstreamError) -> UpstreamError:
    """Return an error of the same type without the model's URL or the provider's text."""
    match error:
        case TooManyCalls():
            return error
        case ContextOverflow():
            message = "the message does not fit in the model's context"
        case Refused():
            message = "the model's provider refused the content"
        case RetryableError():
            message = "the model is temporarily unavailable"
        case _:
            message = "the request to the model failed; see the server's log"
    return type(error)(message, retry_after=error.retry_after)


def get_backoff_seconds(error: RetryableError, retry_count: int) -> float | None:
    """Return the delay after `retry_count` retries, or None if `error.retry_after` is too long."""
    if error.retry_after is None:
        return min(0.5 * 2.0 ** min(retry_count, 4), 8) * random.uniform(0.75, 1)
    return error.retry_after if error.retry_after <= _MAX_RETRY_AFTER_SECONDS else None


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        value = headers.get(name, "")
        try:
            seconds = float(value) * unit
        except ValueError:
            date = parsedate_tz(value)
            seconds = mktime_tz(date) - time.time() if date and date[0] < 10000 else math.nan
        if seconds >= 0:
            return seconds
    return None


def _is_transient_status(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _is_throttled(text: str) -> bool:
    return _matches_pattern(_THROTTLED_PATTERN, text) and not _matches_pattern(
        _OPTION_CODE_PATTERN, text
    )


def _is_overflow(status: int, text: str) -> bool:
    # With 429, the request alone exceeds the limit on tokens per minute, so no retry can succeed.
    if status == 413 or (status == 429 and _matches_pattern("request too large", text)):
        return True
    if status not in (400, 422, 500) or _matches_pattern(_OPTION_CODE_PATTERN, text):
        return False
    return _matches_pattern(_OVERFLOW_CODE_PATTERN, text) or (
        _matches_pattern(_OVERFLOW_PATTERN, text) and not _is_throttled(text)
    )


def _get_rejection_class(text: str) -> type[RequestRejected]:
    is_explained = _matches_pattern(f"{_OPTION_CODE_PATTERN}|{_ACCOUNT_OR_OPTION_PATTERN}", text)
    return RequestRejected if is_explained else UnexplainedRejection


def _is_content_flagged(text: str) -> bool:
    return _matches_pattern(_FLAGGED_PATTERN, text) and not _matches_pattern(
        _SUSPENDED_PATTERN, text
    )


def _strip_urls(text: str) -> str:
    """Remove links to documentation, whose paths name topics such as the context window."""
    return re.sub(r"https?://[^\s\"]+", "", text)


def _matches_pattern(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None
