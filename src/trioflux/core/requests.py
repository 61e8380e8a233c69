"""A validated request for a turn."""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, get_args

import attrs
import msgspec

from trioflux.core.encoding import copy_json, encode_json, replace_surrogates
from trioflux.core.errors import Conflict, InvalidRequest, TooLarge
from trioflux.core.files import is_file_id
from trioflux.core.history import validate_history
from trioflux.core.interrupts import ClientTool
from trioflux.core.limits import MAX_ID_LENGTH, Limits
from trioflux.core.messages import DecisionType, Message

IfBusy = Literal["reject", "replace", "queue", "steer"]

# The default of `result`, which may be None.
NO_RESULT: Any = msgspec.UNSET
MAX_TITLE_LENGTH = 1000

# JSON has no infinity, so a stored duration or deadline is at most this many seconds.
MAX_STORED_SECONDS = 1e15

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def generate_id() -> str:
    return secrets.token_hex(12)


def is_valid_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_ID_LENGTH and value.isprintable()


def validate_id(name: str, value: str) -> str:
    """Return `value` as a plain `str`. Raises `InvalidRequest`, which names `name`."""
    if not is_valid_id(value):
        raise InvalidRequest(f"{name} must be 1 to {MAX_ID_LENGTH} printable characters")
    return str.__str__(value)  # the JSON encoder refuses a subclass


def validate_user(user: object) -> str | None:
    """Return `user` as a plain `str` or None. Raises `InvalidRequest` for anything else."""
    if user is None:
        return None
    if not isinstance(user, str) or not user or replace_surrogates(user) != user:
        raise InvalidRequest(f"user must be a non-empty Unicode string or None, not {user!r:.80}")
    return str.__str__(user)


@attrs.frozen(kw_only=True)
class TurnRequest:
    """A message or a decision. It is JSON, so that a queued turn can be stored."""

    turn_id: str
    # Distinguishes a repeat of this request from another request with the same `turn_id`.
    digest: str
    if_busy: IfBusy = "reject"
    detach_seconds: float | None = None
    sampling: dict[str, Any] = attrs.Factory(dict)
    context: Any = None
    claims: dict[str, Any] = attrs.Factory(dict)
    client_tools: tuple[ClientTool, ...] = ()

    content: str = ""
    attachment_ids: tuple[str, ...] = ()
    message_id: str | None = None
    rewind_to: str | None = None
    continue_from: str | None = None
    history: tuple[Message, ...] = ()

    interrupt_id: str | None = None
    decision: DecisionType | None = None
    modified_args: dict[str, Any] | None = None
    reason: str | None = None
    result: Any = None
    error: str | None = None

    @property
    def is_decision(self) -> bool:
        return self.interrupt_id is not None

    @property
    def file_ids(self) -> list[str]:
        """The uploaded files that the message, or the history that it brings, refers to."""
        ids = [id for message in self.history for id in message.attachment_ids]
        return list(dict.fromkeys(filter(is_file_id, [*self.attachment_ids, *ids])))

    @classmethod
    def from_message(
        cls,
        content: str,
        attachment_ids: Sequence[str],
        *,
        turn_id: str | None = None,
        if_busy: IfBusy = "reject",
        message_id: str | None = None,
        rewind_to: str | None = None,
        continue_from: str | None = None,
        history: Sequence[Message] = (),
        sampling: Mapping[str, Any] | None = None,
        may_be_empty: bool = False,
    ) -> Self:
        """Validate a message. Raises `InvalidRequest`."""
        if not isinstance(content, str) or not (content or attachment_ids or may_be_empty):
            raise InvalidRequest("content must be text, and may be empty only with attachments")
        if isinstance(attachment_ids, str) or not all(isinstance(a, str) for a in attachment_ids):
            raise InvalidRequest("attachment_ids must be a list of strings")
        if if_busy not in get_args(IfBusy):
            raise InvalidRequest(f"if_busy must be one of {', '.join(get_args(IfBusy))}")
        if (rewind_to is not None) + (continue_from is not None) + (if_busy == "steer") > 1:
            raise InvalidRequest("give at most one of rewind_to, continue_from and if_busy steer")
        content = replace_surrogates(content)
        attachments = tuple(map(replace_surrogates, attachment_ids))
        return cls(
            turn_id=generate_id() if turn_id is None else validate_id("turn_id", turn_id),
            digest=_compute_digest(content, attachments),
            if_busy=if_busy,
            sampling=validate_json("sampling", dict(sampling)) if sampling else {},
            content=content,
            attachment_ids=attachments,
            message_id=None if message_id is None else validate_id("message_id", message_id),
            rewind_to=_validate_text("rewind_to", rewind_to),
            continue_from=_validate_text("continue_from", continue_from),
            history=tuple(validate_history(history)),
        )

    @classmethod
    def from_decision(
        cls,
        interrupt_id: str,
        decision: DecisionType | None,
        modified_args: dict[str, Any] | None,
        *,
        turn_id: str | None,
        reason: str | None,
        result: Any,
        error: str | None,
        limits: Limits,
    ) -> Self:
        """Validate an answer to an interrupt. Raises `InvalidRequest` or `TooLarge`."""
        if decision not in (None, *get_args(DecisionType)):
            raise InvalidRequest("decision must be approve or reject")
        if (decision is not None) + (result is not NO_RESULT) + (error is not None) != 1:
            raise InvalidRequest("give exactly one of decision, result and error")
        if modified_args is not None and not isinstance(modified_args, dict):
            raise InvalidRequest("modified_args must be an object")
        modified_args = validate_json("modified_args", modified_args)
        modified_args = modified_args if decision == "approve" else None
        reason = _validate_text("reason", reason) if decision == "reject" else None
        error = _validate_text("error", error)
        result = None if result is NO_RESULT else validate_json("result", result)
        require_size(
            "a result, error or reason", [result, error, reason], limits, "max_client_result_bytes"
        )
        interrupt_id = validate_id("interrupt_id", interrupt_id)
        answer = (decision, modified_args) if decision else (None, result, error)
        return cls(
            turn_id=interrupt_id if turn_id is None else validate_id("turn_id", turn_id),
            digest=_compute_digest(interrupt_id, *answer),
            interrupt_id=interrupt_id,
            decision=decision,
            modified_args=modified_args,
            reason=reason,
            result=result,
            error=error,
        )

    def with_options(
        self,
        limits: Limits,
        detach_seconds: float | None,
        context: Any,
        claims: Mapping[str, Any] | None,
        client_tools: Sequence[ClientTool | Mapping[str, Any]],
    ) -> Self:
        """Add what a message and a decision both take. Raises `InvalidRequest` or `TooLarge`."""
        if detach_seconds is None and context is None and not (claims or client_tools):
            return self
        fields = {"context": context, "claims": dict(claims or {}), "client_tools": client_tools}
        for name, value in fields.items():
            fields[name] = validate_json(name, value)
            require_size(name, fields[name], limits, "max_context_bytes")
        fields["client_tools"] = _validate_client_tools(fields["client_tools"] or [])
        return attrs.evolve(self, detach_seconds=_validate_detach_seconds(detach_seconds), **fields)

    def to_message(self) -> Message:
        id = self.message_id or f"{self.turn_id}-0"
        return Message("user", self.content, id, self.turn_id, None, self.attachment_ids)

    def require_same_digest(self, digest: str) -> None:
        """Raise `Conflict` if an earlier request with this `turn_id` had another `digest`."""
        if digest != self.digest:
            raise Conflict(
                "this interrupt already has another decision"
                if self.is_decision
                else "this turn_id was already used with other content"
            )


def require_size(name: str, value: Any, limits: Limits, limit_name: str) -> None:
    """Raise `TooLarge` if the JSON of `value` is larger than the limit `limit_name`."""
    if len(encode_json(value)) > (limit := getattr(limits, limit_name)):
        raise TooLarge(f"{name} is larger than {limit_name} ({limit})")


def validate_title(title: str) -> str:
    if not isinstance(title, str) or len(title) > MAX_TITLE_LENGTH:
        raise InvalidRequest(f"title must be text of at most {MAX_TITLE_LENGTH} characters")
    return " ".join(replace_surrogates(title).split())


def _validate_text(name: str, text: str | None) -> str | None:
    if text is not None and not isinstance(text, str):
        raise InvalidRequest(f"{name} must be text")
    return text and replace_surrogates(text)


def _validate_client_tools(given: Any) -> tuple[ClientTool, ...]:
    try:
        present = [
            {key: value for key, value in tool.items() if value is not None} for tool in given
        ]
        tools = msgspec.convert(present, tuple[ClientTool, ...])
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise InvalidRequest(
            f"client_tools must be a list of {{name, description, parameters}}: {error}"
        ) from None
    for tool in tools:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool.name):
            raise InvalidRequest(
                "a name in client_tools must be 1 to 64 letters, digits, _ or -,"
                f" not {tool.name!r:.80}"
            )
    if len({tool.name for tool in tools}) < len(tools):
        raise InvalidRequest("client_tools has two tools with the same name")
    return tools


def _validate_detach_seconds(seconds: float | None) -> float | None:
    if seconds is None:
        return None
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise InvalidRequest("detach_seconds must be a number, 0 or more")
    return float(min(seconds, MAX_STORED_SECONDS))


def validate_json(name: str, value: Any) -> Any:
    try:
        return copy_json(name, value)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(_encode_sorted(parts)).hexdigest()[:32]
