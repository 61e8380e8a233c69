"""Parses the body that the AI SDK's `DefaultChatTransport` posts."""

import json
from typing import Any, Self

import attrs
import msgspec

from trioflux.core.encoding import encode_json, is_too_deep
from trioflux.core.errors import Conflict, InvalidRequest
from trioflux.web.protocols.client_history import ClientFile, ClientMessage
from trioflux.web.protocols.interrupts import Answer, get_displayed_call, is_client_tool
from trioflux.web.protocols.translator import Json


class _ApprovalResponse(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str | None = None
    url: str | None = None
    media_type: str | None = None
    filename: str | None = None
    state: str | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    input: Any = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: _ApprovalResponse | None = None

    def parse_answer(self) -> Answer | None:
        if self.state == "approval-responded" and self.approval:
            if self.approval.approved is None:
                return None
            return Answer(
                decision="approve" if self.approval.approved else "reject",
                reason=self.approval.reason,
            )
        if self.state == "output-available" and not self.provider_executed:
            return Answer(result=self.output)
        if self.state == "output-error" and not self.provider_executed:
            return Answer(error=self.error_text or "The tool failed.")
        return None


class _UIMessage(msgspec.Struct):
    role: str
    parts: list[_Part]
    id: str = ""

    def to_client_message(self) -> ClientMessage:
        text = "\n".join(part.text for part in self.parts if part.type == "text" and part.text)
        if self.role != "user":
            return ClientMessage("assistant", self.id, text)
        files = [
            ClientFile(part.url or "", part.media_type or "", part.filename or "")
            for part in self.parts
            if part.type == "file"
        ]
        return ClientMessage("user", self.id, text, files)


@attrs.frozen
class ToolResponse:
    """A decision or a client tool's result, in a part of the message `message_id`."""

    message_id: str
    displayed_call_ids: list[str]
    answer: Answer
    _part: _Part

    def is_for_interrupt(self, interrupt: Json) -> bool:
        """Return whether this answers `interrupt`, and is of the kind that it asks for."""
        if "decision" in self.answer:
            assert self._part.approval
            is_same = self._part.approval.id == interrupt["interrupt_id"]
            return is_same and not is_client_tool(interrupt)
        is_same = self._part.tool_call_id == get_displayed_call(interrupt)["id"]
        return is_same and is_client_tool(interrupt)

    def require_matching_call(self, interrupt: Json) -> None:
        """Raise `Conflict` unless the call that the client displayed is that of `interrupt`."""
        part = self._part
        name = part.tool_name or part.type.removeprefix("tool-")
        call = {"id": part.tool_call_id, "name": name, "arguments": part.input}
        if (isinstance(part.input, dict | list) and is_too_deep(part.input)) or (
            _round_integers(call) != _round_integers(get_displayed_call(interrupt))
        ):
            raise Conflict("the tool call's id, name or input differs from the interrupt's")


class ChatRequest(msgspec.Struct, rename="camel"):
    """The request's known fields. `context` holds all the others."""

    id: str
    messages: list[_UIMessage] = []
    # The SDK documents sending only the last message to a server that stores the history.
    message: _UIMessage | None = None
    trigger: str | None = None
    message_id: str | None = None
    detach_seconds: Any = msgspec.field(default=None, name="detach_seconds")
    client_tools: list[Json] = msgspec.field(default_factory=list, name="client_tools")
    context: Any = None

    @classmethod
    def parse(cls, body: Json) -> Self:
        """Validate the JSON `body`. Raises `InvalidRequest`."""
        try:
            request = msgspec.convert(body, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"cannot read the body: {error}") from None
        known_names = set(cls.__struct_encode_fields__) - {"context"}
        request.context = {name: body[name] for name in body if name not in known_names} or None
        if request.message:
            request.messages = [request.message]
        return request

    @property
    def is_regenerate_or_edit(self) -> bool:
        """Whether the request replaces an answer, instead of sending or resending a message."""
        return self.trigger == "regenerate-message" or self.message_id is not None

    def parse_messages(self) -> list[ClientMessage]:
        """Return the user and assistant messages."""
        return [
            message.to_client_message()
            for message in self.messages
            if message.role in ("user", "assistant")
        ]

    def parse_responses(self) -> list[ToolResponse]:
        """Return the decisions and results in the message to be continued, the latest first."""
        matching_messages = [message for message in self.messages if message.id == self.message_id]
        if not (candidates := matching_messages or self.messages):
            return []
        message = candidates[-1]
        call_ids = [part.tool_call_id for part in message.parts if part.tool_call_id]
        return [
            ToolResponse(message.id, call_ids, answer, part)
            for part in reversed(message.parts)
            if (answer := part.parse_answer())
        ]


def _round_integers(value: Any) -> Any:
    """Return `value` with every number as a float, as a JavaScript client returns it."""
    return json.loads(encode_json(value), parse_int=float)
