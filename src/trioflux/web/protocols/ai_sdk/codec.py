"""The Vercel AI SDK's UI message stream, limited to what versions 6 and 7 have in common."""

from collections.abc import Sequence
from typing import Any

import attrs

from trioflux.core.frames import CONTENT, SUBAGENT, TOOL_RESULT, Chunk, Frame
from trioflux.core.messages import Message
from trioflux.web.protocols.interrupts import get_displayed_call, is_client_tool, join_call_ids
from trioflux.web.protocols.translator import (
    CANCELLED_REASONS,
    Json,
    Translator,
    encode_event,
    format_result,
    split_text_template,
    sum_usage,
)

_DONE_EVENT = b"data: [DONE]\n\n"
# A preliminary output repeats all earlier text. Waiting for this growth keeps the total linear.
_PRELIMINARY_GROWTH = 1.05


def derive_message_id(first_turn_id: str) -> str:
    """Return the id of the assistant message that starts in the turn `first_turn_id`."""
    return f"{first_turn_id}-1"


def build_data_part(data: Json) -> Json:
    """Return the part, which is also the chunk, for the payload of a `data` frame."""
    id_field = {} if data.get("id") is None else {"id": str(data["id"])}
    return {"type": f"data-{data['name']}", **id_field, "data": data["value"]}


def build_source_part(source: Json) -> Json:
    """Return the part, which is also the chunk, for the payload of a `source` frame."""
    title_field = {"title": source["title"]} if source.get("title") else {}
    return {"type": "source-url", "sourceId": source["url"], "url": source["url"], **title_field}


@attrs.define
class _SubagentText:
    pieces: list[str] = attrs.Factory(list)
    length: int = 0
    sent_length: int = -1


class UIMessageEncoder(Translator):
    """Encodes one assistant message, which spans several turns if it has interrupts."""

    def __init__(self) -> None:
        super().__init__()
        self._part_count = 0
        self._in_step = False
        self._step_has_results = False
        # The client sends a decision only when every other call that it displays has a result, and
        # an interrupt covers one call. So a call is announced once those before it have results.
        self._pending_calls: dict[str, Json] = {}
        self._announced_call_ids: set[str] = set()
        # Interrupt ids by call id, for the decided calls of a rebuilt message.
        self._approval_ids: dict[str, str] = {}
        self._subagent_texts: dict[str, _SubagentText] = {}
        self._usages: list[Json] = []

    def translate(self, chunk: Chunk) -> bytes:
        """Return the SSE events for the frames in `chunk`."""
        events = super().translate(chunk)
        if not self._subagent_texts:
            return events
        for call_id, text in self._subagent_texts.items():
            if text.length > text.sent_length * _PRELIMINARY_GROWTH:
                self._encode_subagent_output(call_id, text)
        return events + self._take_events()

    def encode_start(
        self,
        message_id: str,
        earlier_turns: Sequence[tuple[list[Message], Frame]] = (),
        *,
        displayed_call_ids: Sequence[str] | None = None,
    ) -> bytes:
        """Return the events that start the message.

        Args:
            message_id: The message's id, or an empty string to let the client choose one.
            earlier_turns: The messages and the interrupt frame of each turn before this one.
            displayed_call_ids: The calls in the client's message, if it has those turns already.
                With None, their events are included.
        """
        replayed_events, rebuild = [], displayed_call_ids is None
        for index, (messages, interrupt) in enumerate(earlier_turns, 1):
            replayed_events.append(self.encode_history(messages, None))
            self._close_text()
            self._usages.append(interrupt.payload.get("usage") or {})
            if index < len(earlier_turns) and "subagent_call_ids" in interrupt.payload:
                continue  # the history does not have the result of a sub-agent's call
            call_id = self._announce_asked_call(interrupt.payload)
            if rebuild and not is_client_tool(interrupt.payload):
                self._approval_ids[call_id] = interrupt.payload["interrupt_id"]
        replayed_events.append(self._take_events())
        self._in_step &= rebuild
        if displayed_call_ids is not None:  # announcing one again in a later step duplicates it
            self._announced_call_ids = self._pending_calls.keys() & displayed_call_ids
        start_event = encode_event(
            type="start", **({"messageId": message_id} if message_id else {})
        )
        return start_event + b"".join(replayed_events) if rebuild else start_event

    def _start_text(self, frame_type: str) -> tuple[bytes, bytes]:
        self._start_step()
        self._part_count += 1
        self._append_event(type=f"{_get_part_type(frame_type)}-start", id=str(self._part_count))
        return split_text_template(
            encode_event(
                type=f"{_get_part_type(frame_type)}-delta", id=str(self._part_count), delta=""
            )
        )

    def _end_text(self, frame_type: str) -> None:
        self._append_event(type=f"{_get_part_type(frame_type)}-end", id=str(self._part_count))

    def _encode_tool_call(self, call: Json) -> None:
        self._start_step()
        self._pending_calls[call["id"]] = call
        self._announce_call(next(iter(self._pending_calls)))

    def _encode_tool_result(self, result: Json) -> None:
        id, output = result["id"], result["result"]
        self._announce_call(id)
        approval_id = self._approval_ids.pop(id, None)
        self._subagent_texts.pop(id, None)
        # Once the server has a client tool's result, the client must not send it again.
        fields = {"toolCallId": id, "providerExecuted": True}
        if not result["is_error"]:
            self._append_event(type="tool-output-available", **fields, output=output)
        elif result.get("status") == "rejected":  # frames stored by 0.1.0 have no status
            if approval_id:  # clients expect a denied part to have an approval
                self._append_event(
                    type="tool-approval-request", approvalId=approval_id, toolCallId=id
                )
            self._append_event(type="tool-output-denied", toolCallId=id)
        else:
            self._append_event(type="tool-output-error", **fields, errorText=format_result(output))
        self._step_has_results = True
        self._pending_calls.pop(id, None)
        self._announced_call_ids.discard(id)
        if self._pending_calls:
            self._announce_call(next(iter(self._pending_calls)))

    def _encode_custom(self, payload: Any) -> None:
        self._append_event(type="data-custom", data=payload)

    def _encode_data(self, data: Json) -> None:
        self._append_event(**build_data_part(data))

    def _encode_source(self, source: Json) -> None:
        self._append_event(**build_source_part(source))

    def _encode_state(self, state: Json) -> None:
        self._append_event(type="data-state", data=state, transient=True)

    def _encode_subagent(self, call_id: str, frame_type: str, payload: Any) -> None:
        text, call_path = self._subagent_texts.setdefault(call_id, _SubagentText()), [call_id]
        if frame_type == CONTENT:
            text.pieces.append(payload)
            text.length += len(payload)
        while frame_type == SUBAGENT:
            call_path.append(payload["call_id"])
            frame_type, payload = payload["type"], payload["payload"]
        if frame_type == TOOL_RESULT:
            id = join_call_ids(*call_path, payload["id"])
            if id in self._announced_call_ids:  # the user was asked about it
                self._encode_tool_result(payload | {"id": id})

    def _encode_subagent_output(
        self, call_id: str, text: _SubagentText, *, is_preliminary: bool = True
    ) -> None:
        self._announce_call(call_id)
        text.pieces, text.sent_length = ["".join(text.pieces)], text.length
        self._append_event(
            type="tool-output-available",
            toolCallId=call_id,
            output=text.pieces[0],
            preliminary=is_preliminary,
        )

    def _encode_interrupt(self, interrupt: Json) -> None:
        call_id = self._announce_asked_call(interrupt)
        if is_client_tool(interrupt):  # only now is it known who runs the call
            self._encode_tool_input(self._pending_calls[call_id], is_server_tool=False)
        else:
            self._append_event(
                type="tool-approval-request",
                approvalId=interrupt["interrupt_id"],
                toolCallId=call_id,
            )
        self._encode_usage(interrupt.get("usage") or {})
        self._end_message(type="finish", finishReason="tool-calls")

    def _announce_asked_call(self, interrupt: Json) -> str:
        call = get_displayed_call(interrupt)
        parent_ids = interrupt.get("subagent_call_ids")
        for call_id, text in self._subagent_texts.items():
            # Version 7 sends no answer while a call in the same step has a preliminary output.
            self._encode_subagent_output(call_id, text, is_preliminary=bool(parent_ids))
        if parent_ids:
            self._announce_call(parent_ids[0])
            # The client checks only the last step for unfinished calls, such as the parent.
            self._step_has_results = True
            self._start_step()
        self._pending_calls.setdefault(call["id"], call)
        self._announce_call(call["id"])
        return str(call["id"])

    def _encode_usage(self, usage: Json) -> None:
        if counts := sum_usage([*self._usages, usage]):
            self._append_event(type="message-metadata", messageMetadata={"usage": counts})

    def _encode_done(self, reason: str, usage: Json) -> None:
        self._encode_usage(usage)
        if reason in CANCELLED_REASONS:
            self._end_message(type="abort", reason=reason)
        else:
            self._end_message(
                type="finish", finishReason="length" if reason == "length" else "stop"
            )

    def _encode_error(self, code: str, message: str) -> None:
        self._end_message(type="error", errorText=f"{code}: {message}")

    def _announce_call(self, call_id: str) -> None:
        if call_id not in self._announced_call_ids and (call := self._pending_calls.get(call_id)):
            self._announced_call_ids.add(call_id)
            self._encode_tool_input(call, is_server_tool=True)

    def _encode_tool_input(self, call: Json, *, is_server_tool: bool) -> None:
        self._append_event(
            type="tool-input-available",
            toolCallId=call["id"],
            toolName=call["name"],
            input=call["arguments"],
            providerExecuted=is_server_tool,  # if false, the client runs the tool
        )

    def _start_step(self) -> None:
        if self._step_has_results or not self._in_step:
            self._finish_step()
            self._append_event(type="start-step")
            self._in_step, self._step_has_results = True, False

    def _finish_step(self) -> None:
        if self._in_step:
            self._append_event(type="finish-step")
            self._in_step = False

    def _end_message(self, **final_event: Any) -> None:
        self._subagent_texts.clear()
        self._finish_step()
        self._append_event(**final_event)
        self._events.append(_DONE_EVENT)


def _get_part_type(frame_type: str) -> str:
    return "text" if frame_type == CONTENT else "reasoning"
