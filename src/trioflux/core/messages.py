"""A session's history: messages, tool calls and token usage."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import attrs

Role = Literal["user", "assistant", "tool"]
ResultStatus = Literal["ok", "error", "rejected", "not_run", "unknown"]
DecisionType = Literal["approve", "reject"]

# What the model is told about a call that has no result of its own.
RESULT_TEXTS: dict[ResultStatus, str] = {
    "rejected": "The user rejected this call, so it was not run.",
    "not_run": "The turn ended before this call, so it was not run.",
    "unknown": "outcome unknown: the turn ended while this call was running.",
}

# The largest integer that a JavaScript client reads exactly.
_MAX_TOKEN_COUNT = 2**53 - 1


@attrs.frozen
class ToolCall:
    """A model's request to run the tool `name` with `arguments`.

    `id` is unique within a step. `bad_arguments` is the model's own text if that was not a JSON
    object; such a call is never run. A call in `turn.open_calls` has an `idempotency_key`, which
    is globally unique and the same in every attempt.
    """

    id: str
    name: str
    arguments: dict[str, Any] = attrs.Factory(dict)
    bad_arguments: str | None = None
    idempotency_key: str = attrs.field(default="", eq=False, repr=False, kw_only=True)

    def to_json(self) -> dict[str, Any]:
        """Return the payload of the call's `turn.tool_call` frame."""
        return {"id": self.id, "name": self.name, "arguments": self.arguments}


def _convert_token_count(count: Any) -> int | None:
    if count is None:
        return None
    if isinstance(count, Real) and 0 <= float(count) <= _MAX_TOKEN_COUNT and not count % 1:
        return int(float(count))
    raise ValueError(f"a token count must be a non-negative integer or None, not {count!r}")


@attrs.define
class Usage:
    """Token counts. None means not reported, and `complete` is false if any part was not.

    `cached_input_tokens` and `reasoning_tokens` are parts of the input and of the output.
    Setting a count to anything but a non-negative integer or None raises `ValueError`.
    """

    input_tokens: int | None = attrs.field(default=None, converter=_convert_token_count)
    output_tokens: int | None = attrs.field(default=None, converter=_convert_token_count)
    complete: bool = attrs.field(default=False, converter=bool)
    cached_input_tokens: int | None = attrs.field(default=None, converter=_convert_token_count)
    reasoning_tokens: int | None = attrs.field(default=None, converter=_convert_token_count)

    @classmethod
    def total(cls, parts: "Sequence[Usage]") -> "Usage":
        """Return the sum of `parts`."""
        return cls(
            _sum_counts([part.input_tokens for part in parts]),
            _sum_counts([part.output_tokens for part in parts]),
            bool(parts) and all(part.complete for part in parts),
            _sum_counts([part.cached_input_tokens for part in parts]),
            _sum_counts([part.reasoning_tokens for part in parts]),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the `usage` field of a terminal frame."""
        fields = {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "complete": self.complete,
        }
        if self.cached_input_tokens is not None:
            fields["cached_input_tokens"] = self.cached_input_tokens
        if self.reasoning_tokens is not None:
            fields["reasoning_tokens"] = self.reasoning_tokens
        return fields


def _sum_counts(counts: list[int | None]) -> int | None:
    reported = [count for count in counts if count is not None]
    return min(sum(reported), _MAX_TOKEN_COUNT) if reported else None


@attrs.frozen
class Message:
    """One entry of a history. `content` is always text.

    A user message may have `attachment_ids`, and an assistant message `reasoning`, `tool_calls`,
    `data` and `sources`.
    A tool message is the result of the call `tool_call_id`, and has a `status`.
    The last message of a turn has the turn's `reason` and `usage`.
    """

    role: Role
    content: str
    id: str = ""
    turn_id: str | None = None
    # The last frame that the message covers.
    event_id: str | None = None

    attachment_ids: tuple[str, ...] = ()

    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reason: str | None = None
    usage: Usage | None = None
    # What the model's provider needs back, such as signatures. Clients never see it.
    provider_state: dict[str, Any] | None = None

    tool_call_id: str | None = None
    name: str | None = None
    is_error: bool = False
    # What a person decided about the call, and the arguments that replaced the model's.
    decision: DecisionType | None = None
    modified_args: dict[str, Any] | None = None
    status: ResultStatus | None = None
    # Whether `content` is the JSON encoding of a result that was not a string.
    is_json: bool = False

    # The payloads of an assistant message's `data` and `source` frames.
    data: tuple[dict[str, Any], ...] = ()
    sources: tuple[dict[str, Any], ...] = ()
    # Whether a rewind has replaced it. This is set when it is read, and is not stored.
    superseded: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        fields = {
            name: value for name, default in _DEFAULTS if (value := getattr(self, name)) != default
        }
        if self.tool_calls:  # without their idempotency keys
            fields["tool_calls"] = [
                call.to_json() | {"bad_arguments": call.bad_arguments} for call in self.tool_calls
            ]
        if self.usage:
            fields["usage"] = self.usage.to_json()
        return fields


_DEFAULTS = [(field.name, field.default) for field in attrs.fields(Message)]
