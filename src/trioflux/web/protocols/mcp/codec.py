"""The MCP tool `chat`: its schema, progress, results and forms."""

from collections.abc import AsyncIterable
from typing import Any, Self

import attrs
import msgspec

from trioflux.core.encoding import encode_json
from trioflux.core.errors import InvalidRequest
from trioflux.core.frames import CONTENT, DONE, ERROR, Chunk, Frame
from trioflux.core.messages import Message
from trioflux.web.protocols import interrupts
from trioflux.web.protocols.interrupts import Answer
from trioflux.web.protocols.translator import CANCELLED_REASONS, Json

CHAT_TOOL: Json = {
    "name": "chat",
    "description": "Send a message to the agent, and get its answer.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "message": {"type": "string", "description": "What to say to the agent."},
            "session": {
                "type": "string",
                "description": "The session of an earlier result, to continue that conversation."
                " Leave it out to start a new one.",
            },
        },
        "required": ["message"],
        "additionalProperties": False,
    },
    "outputSchema": {
        "type": "object",
        "properties": {
            "session": {"type": "string"},
            "answer": {"type": "string"},
            "reason": {"type": "string"},
            "usage": {"type": "object"},
        },
    },
}


class ChatArguments(msgspec.Struct, forbid_unknown_fields=True):
    """Unknown fields are refused, so that a misspelled `session` starts no new conversation."""

    message: str
    session: str | None = None

    @classmethod
    def parse(cls, raw_arguments: Json | None) -> Self:
        """Validate a call's `raw_arguments`. Raises `InvalidRequest`."""
        try:
            arguments = msgspec.convert(raw_arguments or {}, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"chat takes message, and optionally session: {error}") from None
        if not arguments.message:
            raise InvalidRequest("message is empty")
        return arguments


class AnswerBuffer:
    """The text of a call, which may span several turns, and how much of it has been reported."""

    def __init__(self, initial_text: str = "") -> None:
        self.length = self.reported_length = len(initial_text)
        self.last_frame: Frame | None = None
        self._reported_texts = [initial_text]
        self._unreported_texts: list[str] = []

    @classmethod
    async def load_before_turn(cls, turn_id: str, pages: AsyncIterable[list[Message]]) -> Self:
        """Return a buffer with the answer so far: the text in `pages` up to the turn `turn_id`."""
        texts: list[str] = []
        async for page in pages:
            for message in page:
                if message.turn_id == turn_id:
                    return cls("".join(texts))
                if message.role == "user":
                    texts.clear()
                elif message.role == "assistant":
                    texts.append(message.content)
        return cls("".join(texts))

    @property
    def text(self) -> str:
        return "".join(self._reported_texts + self._unreported_texts)

    def add_chunk(self, chunk: Chunk) -> None:
        """Append the content in `chunk`, and record its last frame."""
        for frame in chunk.decode_frames():
            if frame.type == CONTENT:
                self._unreported_texts.append(frame.payload)
                self.length += len(frame.payload)
        self.last_frame = frame

    def take_progress(self, max_length: int) -> list[tuple[int, str]]:
        """Return the unreported text in parts of `max_length`, as (end offset, text) pairs."""
        text, start = "".join(self._unreported_texts), self.reported_length
        self._reported_texts.append(text)
        self._unreported_texts.clear()
        self.reported_length = self.length
        return [
            (min(start + offset + max_length, self.length), text[offset : offset + max_length])
            for offset in range(0, len(text), max_length)
        ]

    def build_result(self, session_id: str) -> Json:
        """Return the `CallToolResult` for a turn of `session_id` that has ended."""
        assert self.last_frame
        frame_type, payload, text = self.last_frame.type, self.last_frame.payload, self.text
        if frame_type == DONE and payload["reason"] not in CANCELLED_REASONS:
            fields = {"answer": text, "reason": payload["reason"], "usage": payload["usage"]}
            return _build_tool_result([text], session_id, fields)
        if frame_type == DONE:
            code, message = payload["reason"], "the turn ended before its answer was complete"
        elif frame_type == ERROR:
            code, message = payload["code"], payload["message"]
        else:
            code = "input_required" if interrupts.is_client_tool(payload) else "approval_required"
            message = format_unanswered(session_id, payload)
        return build_error_result(code, message, session_id, text)


def build_error_result(
    code: str, message: str, session_id: str | None = None, text: str = ""
) -> Json:
    """Return a `CallToolResult` with the error `code` and `message`, and the partial `text`."""
    fields = {"answer": text, "error": {"code": code, "message": message}}
    texts = [f"{code}: {message}", *([f"The answer so far: {text}"] if text else [])]
    return _build_tool_result(texts, session_id, fields) | {"isError": True}


def _build_tool_result(texts: list[str], session_id: str | None, fields: Json) -> Json:
    # Some clients show their model only the content, and others only the structured content.
    session_field = {"session": session_id} if session_id else {}
    texts += [encode_json(session_field).decode()] if session_field else []
    content = [{"type": "text", "text": text} for text in texts]
    return {"content": content, "structuredContent": session_field | fields}


@attrs.frozen
class TurnReference:
    """Identifies a turn, or the interrupt whose id the next turn will have.

    It needs no signature, because the store has its owner and whether it has been used.
    """

    session_id: str
    turn_id: str

    def __str__(self) -> str:
        return f"{self.session_id}:{self.turn_id}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the reference whose string form is `text`. The ids are not validated."""
        session_id, _, turn_id = text.rpartition(":")
        return cls(session_id, turn_id)


def has_form(interrupt: Json) -> bool:
    """Return whether a form can answer `interrupt`. An MCP client runs no other client tool."""
    return interrupts.is_question(interrupt) or not interrupts.is_client_tool(interrupt)


def build_form(interrupt: Json) -> Json:
    """Return the `elicitation/create` request for the payload of an `interrupt` frame."""
    if interrupts.is_question(interrupt):
        message, choices = interrupts.parse_question(interrupt)
        schema = interrupts.build_answer_schema(choices)
    else:
        call = interrupt["tool_call"]
        arguments = encode_json(call["arguments"]).decode()
        message = f"The agent wants to run {call['name']} with {arguments}"
        approve = {"type": "boolean", "title": "Run it", "default": True}
        schema = {"type": "object", "properties": {"approve": approve}}
    return {
        "method": "elicitation/create",
        "params": {"mode": "form", "message": message, "requestedSchema": schema},
    }


def supports_forms(capabilities: Any) -> bool:
    """Return whether a client's `capabilities` include form elicitation."""
    modes = capabilities.get("elicitation") if isinstance(capabilities, dict) else None
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


def parse_answer(interrupt: Json, response: Any) -> Answer:
    """Return the answer to `interrupt` in a form's `response`.

    An approval needs a response that accepts the form, and whose `approve` is true or absent.
    """
    is_accepted = isinstance(response, dict) and response.get("action") == "accept"
    form = response.get("content") if is_accepted else None
    if interrupts.is_client_tool(interrupt):
        return interrupts.parse_form_answer(form)
    is_unchecked = isinstance(form, dict) and form.get("approve", True) is not True
    return Answer(decision="approve" if is_accepted and not is_unchecked else "reject")


def format_unanswered(session_id: str, interrupt: Json) -> str:
    """Return the error message for an `interrupt` that the client did not get an answer for."""
    name = interrupt["tool_call"]["name"]
    if interrupts.is_question(interrupt):
        question, choices = interrupts.parse_question(interrupt)
        listed_choices = f" ({', '.join(choices)})" if choices else ""
        return f"the agent asks: {question}{listed_choices} Answer in session {session_id}"
    if interrupts.is_client_tool(interrupt):
        return f"the client tool {name!r} needs a result: send it to session {session_id} over HTTP"
    return (
        f"the tool {name!r} needs an approval that this client did not"
        f" ask its user for: decide it in session {session_id}, on the chat page or over HTTP"
    )
