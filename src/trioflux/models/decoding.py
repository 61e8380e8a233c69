"""The base class of the providers' stream decoders, which do no I/O."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from trioflux.core.encoding import is_too_deep
from trioflux.core.errors import TooLarge, UpstreamError
from trioflux.core.limits import Limits
from trioflux.core.messages import ToolCall, Usage
from trioflux.core.sse import Event, Parser
from trioflux.models.error_classification import ErrorClassifier
from trioflux.models.errors import Refused, RetryableError, TooManyCalls
from trioflux.models.prompt import Delta, Finish, Reply
from trioflux.models.surrogates import SurrogateJoiner, mask_surrogates, unmask_text, unmask_value

T = TypeVar("T")


_FINISH_BY_REASON: dict[str, Finish] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token", "end"), "complete"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "complete", "completed"), "complete"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), "length"),
    "model_context_window_exceeded": "length",
    "pause_turn": "paused",
}
_REFUSAL_PREFIXES = ("content_filter", "refusal", "safety", "sensitive", "prohibited_content")
_TEMPORARY_FINISH_REASONS = ("insufficient_system_resource", "network_error")
_MAX_BODY_PREFIX_BYTES = 4096
KEEP_ALIVE_EVENT_TYPES = ("ping", "keepalive", "keep-alive", "heartbeat")
# The approximate memory overhead of a retained block or citation, beyond its JSON.
OBJECT_OVERHEAD_BYTES = 512


class StreamDecodeError(Exception):
    """The stream contains unsupported or ambiguous data."""


class ProviderErrorEvent(Exception):
    """The provider sent an error event. The argument is the event's data."""


class Decoder(ABC):
    """Decodes one response within `limits`, and writes its token counts to `usage`."""

    def __init__(self, usage: Usage, limits: Limits, classifier: ErrorClassifier) -> None:
        self.event_count = 0
        """The number of events decoded, excluding keep-alives."""
        self.is_finished = False
        """True once the reply is complete or has failed. The caller then stops reading."""
        self.finish_reason: str | None = None
        self.sources: list[tuple[str, str | None]] = []
        """The URL and title of each new citation. The caller removes those that it emits."""
        self._source_urls: set[str] | None = None
        self._usage = usage
        self._classifier = classifier
        self._parser = Parser(limits.max_event_bytes, error_lines=True)
        self._remaining_bytes = limits.max_turn_bytes
        self._body_prefix = b""
        self._text = bytearray()  # far smaller than a list of tokens
        self._error: UpstreamError | None = None
        self._has_output = False
        self._has_decode_error = False
        self._max_calls = limits.max_calls_per_step
        self._call_count = 0
        # Keyed by `is_reasoning`. Empty until an event contains a lone surrogate.
        self._joiners: dict[bool, SurrogateJoiner] = {}

    def feed(self, data: bytes, is_last: bool = False) -> list[Delta]:
        """Return the deltas in `data`. Errors are deferred to `get_reply`, so no delta is lost."""
        deltas: list[Delta] = []
        if not self.event_count:
            self._body_prefix += data[: _MAX_BODY_PREFIX_BYTES - len(self._body_prefix)]
        try:
            self._decode_events(self._parser.feed(data), deltas)
        except ProviderErrorEvent as error_event:
            after_output = self._has_output or bool(deltas)
            self._set_error(
                self._classifier.classify_event(error_event.args[0], after_output=after_output)
            )
        except TooManyCalls as error:
            self._set_error(error)
        except TooLarge as error:
            self._set_error(UpstreamError(f"the model's output exceeds a limit: {error}"))
        except (StreamDecodeError, ValueError, RecursionError) as error:
            self._has_decode_error = True
            cause = self._classifier.sanitize_text(str(error))
            self._set_error(UpstreamError(f"the model's stream could not be decoded: {cause}"))
        if self.is_finished or is_last:
            self._flush_text(deltas)
        if self._joiners:
            deltas = [
                (is_reasoning, joined)
                for is_reasoning, text in deltas
                if (joined := self._joiners[is_reasoning].feed(text))
            ]
            deltas += self._flush_joiners() if self.is_finished else []
        if deltas:
            self._has_output = True
        return deltas

    def close(self) -> list[Delta]:
        """Return the deltas that remain at the end of the body, which may lack a blank line."""
        deltas = self.feed(b"\n\n", is_last=True)
        if self._has_decode_error:  # the last event was truncated
            self._error, self.is_finished = None, False
        return deltas + self._flush_joiners()

    def get_reply(self) -> Reply:
        """Return the reply, after the last `feed` or `close`. Raises `UpstreamError`."""
        if self._error:
            raise self._error
        if not self.event_count:
            raise self._build_no_events_error()
        if not (self.finish_reason or self.is_finished):
            raise RetryableError("the model's stream ended prematurely, with no finish reason")
        self._usage.complete = None not in (self._usage.input_tokens, self._usage.output_tokens)
        reason = (self.finish_reason or "stop").lower()
        if reason not in _FINISH_BY_REASON:
            error_class = Refused if reason.startswith(_REFUSAL_PREFIXES) else UpstreamError
            if reason in _TEMPORARY_FINISH_REASONS:
                error_class = RetryableError
            quoted_reason = self._classifier.sanitize_text(reason)
            raise error_class(f"the model's reply ended with the finish reason {quoted_reason}")
        reply = self._build_reply(self._text.decode(), _FINISH_BY_REASON[reason])
        if reason.startswith("tool_") and not reply.calls:
            raise UpstreamError(
                "the model's finish reason is a tool call, but it sent no tool call"
            )
        return unmask_value(reply) if self._joiners else reply

    @abstractmethod
    def _decode_events(self, events: list[Event], deltas: list[Delta]) -> None: ...

    @abstractmethod
    def _build_reply(self, text: str, finish: Finish) -> Reply: ...

    def _flush_text(self, deltas: list[Delta]) -> None:  # noqa: B027
        """Append any buffered text to `deltas`, at the end of the stream."""

    def _add_source(self, citation: Any) -> None:
        """Add `citation` to `sources` if it is an object with a new HTTP or HTTPS `url`."""
        url = citation.get("url") if isinstance(citation, dict) else None
        if not isinstance(url, str) or not url.lower().startswith(("http://", "https://")):
            return
        self._source_urls = self._source_urls or set()
        if url not in self._source_urls:
            self._count_buffered_bytes(OBJECT_OVERHEAD_BYTES + len(url))
            self._source_urls.add(url)
            title = citation.get("title")
            self.sources.append((url, unmask_text(title) if isinstance(title, str) else None))

    def _decode_masked(self, decode: Callable[[bytes], T], data: bytes) -> T:
        """Retry `decode`, which has failed on `data`, with the surrogates masked."""
        event = decode(mask_surrogates(data))
        self._joiners = self._joiners or {True: SurrogateJoiner(), False: SurrogateJoiner()}
        return event

    def _flush_joiners(self) -> list[Delta]:
        return [
            (is_reasoning, text)
            for is_reasoning, joiner in self._joiners.items()
            if (text := joiner.flush())
        ]

    def _count_tool_call(self) -> None:
        self._call_count += 1
        if self._call_count > self._max_calls:
            raise TooManyCalls(
                f"the model's tool calls exceed max_calls_per_step ({self._max_calls})"
            )

    def _count_buffered_bytes(self, size: int) -> None:
        """Count `size` bytes that are buffered but not emitted, so the turn does not count them."""
        self._remaining_bytes -= size
        if self._remaining_bytes < 0:
            raise TooLarge("the reply is larger than max_turn_bytes")

    def _set_error(self, error: UpstreamError) -> None:
        self._error, self.is_finished = error, True

    def _build_no_events_error(self) -> UpstreamError:
        if re.match(rb'\s*\[?\s*\{\s*"error"', self._body_prefix):
            return self._classifier.classify_event(self._body_prefix, after_output=False)
        if re.fullmatch(rb"(\s|:.*\n|data: ?\[DONE\])*", self._body_prefix):
            return RetryableError("the model's stream ended with no events")
        return self._classifier.build_url_error("the response is not an event stream of this API")


def parse_tool_call(id: str, name: str, text: str, *, is_truncated: bool) -> ToolCall:
    """Return the call whose JSON arguments are `text`. Invalid ones become `bad_arguments`.

    `is_truncated` is true if the token limit was reached in this call. Empty `text` is then
    invalid.
    """
    if not text.strip() and not is_truncated:
        return ToolCall(id, name)
    try:
        arguments = _decode_arguments(text)
    except (msgspec.DecodeError, RecursionError):
        return ToolCall(id, name, bad_arguments=text)
    if arguments is None:
        return ToolCall(id, name)
    if isinstance(arguments, dict) and not is_too_deep(arguments):
        return ToolCall(id, name, arguments)
    return ToolCall(id, name, bad_arguments=text)


def _decode_arguments(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return unmask_value(msgspec.json.decode(mask_surrogates(text.encode())))


def sanitize_name(name: str) -> str:
    """Return the model-generated `name` with only the characters and length providers accept."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"
