"""Parses an AG-UI run's input."""

from typing import Any, Literal

import msgspec

from trioflux.core.encoding import MAX_DEPTH, is_too_deep
from trioflux.core.errors import InvalidRequest
from trioflux.web.protocols.client_history import ClientFile, ClientMessage
from trioflux.web.protocols.interrupts import Answer, is_client_tool, parse_form_answer
from trioflux.web.protocols.translator import Json
from trioflux.web.protocols.turn_options import TurnOptions, parse_detach_seconds


class _Source(msgspec.Struct, rename="camel"):
    type: str = ""
    value: str = ""
    mime_type: str | None = None


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    source: _Source | None = None
    metadata: Any = None

    def to_file(self) -> ClientFile:
        source = self.source or _Source()
        name = self.metadata.get("filename") if isinstance(self.metadata, dict) else None
        url = f"data:;base64,{source.value}" if source.type == "data" else source.value
        return ClientFile(url, source.mime_type or "", name if isinstance(name, str) else "")


class _Call(msgspec.Struct):
    id: str = ""


class _Message(msgspec.Struct, rename="camel"):
    id: str
    role: Literal["user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""
    error: str | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part.text for part in self.content if part.type == "text")

    def to_client_message(self) -> ClientMessage:
        if self.role != "user":
            return ClientMessage("assistant", self.id, self.text)
        parts = self.content if isinstance(self.content, list) else []
        files = [part.to_file() for part in parts if part.type != "text"]
        return ClientMessage("user", self.id, self.text, files)


class ResumeEntry(msgspec.Struct, rename="camel"):
    """A client's response to the interrupt `interrupt_id`."""

    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    @property
    def is_approval(self) -> bool:
        """Whether it approves a call."""
        is_resolved = self.status == "resolved" and isinstance(self.payload, dict)
        return is_resolved and self.payload.get("approved") is True

    def parse_answer(self, interrupt: Json) -> Answer:
        """Return the answer to `interrupt`. Raises `InvalidRequest` if the payload is malformed."""
        if is_client_tool(interrupt):
            return parse_form_answer(self.payload if self.status == "resolved" else None)
        if self.status == "cancelled":
            return Answer(decision="reject")
        payload = self.payload if isinstance(self.payload, dict) else {}
        approved, edited_args = payload.get("approved"), payload.get("editedArgs")
        if not isinstance(approved, bool) or not isinstance(edited_args, dict | None):
            raise InvalidRequest("a resume's payload is {approved: boolean, editedArgs?: object}")
        return Answer(
            decision="approve" if approved else "reject",
            modified_args=edited_args,
            reason=payload.get("reason"),
        )


class RunInput(msgspec.Struct, rename="camel"):
    """The fields of `RunAgentInput` that the server reads."""

    thread_id: str
    run_id: str
    messages: list[Json]
    tools: list[Json] | None = None
    context: Any = None
    state: Any = None
    forwarded_props: Any = None
    resume: list[ResumeEntry] | None = None

    def __post_init__(self) -> None:
        if is_too_deep(self.messages):  # they may have to be encoded again
            raise ValueError(f"messages may nest at most {MAX_DEPTH} deep")

    def parse_options(self) -> TurnOptions:
        """Return the turn's options. It is not detached by default: an abort only disconnects."""
        props = self.forwarded_props
        seconds = props.get("detach_seconds") if isinstance(props, dict) else None
        return TurnOptions(
            detach_seconds=parse_detach_seconds("forwardedProps.detach_seconds", seconds, 0),
            context={"context": self.context or [], "state": self.state, "forwardedProps": props},
            client_tools=self.tools or [],
        )

    def parse_messages(self) -> list[ClientMessage]:
        """Return the user and assistant messages. Raises `InvalidRequest` if one is malformed."""
        messages = [message for message in self.messages if not message.get("subagentRunId")]
        return [each.to_client_message() for each in _parse_roles(messages, "user", "assistant")]

    def parse_results(self) -> dict[str, Answer]:
        """Return the results since the last user message by call id. Raises `InvalidRequest`."""
        results: dict[str, Answer] = {}
        for message in _parse_roles(self.messages, "user", "assistant", "tool"):
            if message.role == "user":
                results.clear()
            elif message.role == "tool":
                results[message.tool_call_id] = (
                    Answer(error=message.error) if message.error else Answer(result=message.text)
                )
            for call in message.tool_calls or ():  # some providers repeat an id in a later step
                results.pop(call.id, None)
        return results

    def parse_resume(self) -> ResumeEntry | None:
        """Return the entry in `resume`, or None. Raises `InvalidRequest` if there are several."""
        if self.resume and len(self.resume) > 1:
            raise InvalidRequest("resume takes one entry, as one interrupt is open at a time")
        return self.resume[0] if self.resume else None


def _parse_roles(messages: list[Json], *roles: str) -> list[_Message]:
    try:
        selected = [message for message in messages if message.get("role") in roles]
        return msgspec.convert(selected, list[_Message])
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"cannot read a message: {error}") from None
