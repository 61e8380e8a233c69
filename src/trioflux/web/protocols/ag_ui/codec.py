"""AG-UI 1.0: encodes a run's events."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from trioflux.core.encoding import encode_json
from trioflux.core.frames import CONTENT
from trioflux.web.protocols import interrupts
from trioflux.web.protocols.ag_ui.request import RunInput
from trioflux.web.protocols.translator import (
    CANCELLED_REASONS,
    Json,
    Translator,
    encode_event,
    format_result,
    split_text_template,
    sum_usage,
)

_DECISION_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}
_SERVER_RESULT_ID = re.compile(r"-result-\d+\Z")


def build_activity(data: Json) -> tuple[str | None, Json]:
    """Return the message id, if `data` has one, and the fields of its activity message."""
    name, value = data["name"], data["value"]
    id = None if data.get("id") is None else f"data-{name}-{data['id']}"
    content = value if isinstance(value, dict) else {"value": value}
    return id, {"activityType": name, "content": content}


class _AgentEncoder(Translator):
    """Encodes the messages of one agent, which is the run's own or a sub-agent."""

    def __init__(self, id_prefix: str, call_path: tuple[str, ...], owner_fields: Json) -> None:
        super().__init__()
        self._id_prefix, self._call_path, self._owner_fields = id_prefix, call_path, owner_fields
        self._message_counts = Counter[str]()
        self._text_id = ""
        # The assistant message to which this step's tool calls belong.
        self._parent_id: str | None = None
        self._open_calls: dict[str, Json] = {}
        self._children: dict[str, _SubagentEncoder] = {}
        # The calls whose results the client supplied, and so has already.
        self._client_result_ids: set[str] = set()

    def _append_event(self, **fields: Any) -> None:
        super()._append_event(**self._owner_fields, **fields)

    def _start_text(self, frame_type: str) -> tuple[bytes, bytes]:
        if frame_type == CONTENT:
            id = self._text_id = self._parent_id = self._generate_message_id("answer")
            self._append_event(type="TEXT_MESSAGE_START", messageId=id, role="assistant")
            event_type = "TEXT_MESSAGE_CONTENT"
        else:
            id = self._text_id = self._generate_message_id("reasoning")
            self._append_event(type="REASONING_START", messageId=id)
            self._append_event(type="REASONING_MESSAGE_START", messageId=id, role="reasoning")
            event_type = "REASONING_MESSAGE_CONTENT"
        return split_text_template(
            encode_event(type=event_type, **self._owner_fields, messageId=id, delta="")
        )

    def _end_text(self, frame_type: str) -> None:
        if frame_type == CONTENT:
            self._append_event(type="TEXT_MESSAGE_END", messageId=self._text_id)
        else:
            self._append_event(type="REASONING_MESSAGE_END", messageId=self._text_id)
            self._append_event(type="REASONING_END", messageId=self._text_id)

    def _encode_tool_call(self, call: Json) -> None:
        self._open_calls[call["id"]] = call
        id, arguments = self._qualify_call_id(call["id"]), encode_json(call["arguments"]).decode()
        self._client_result_ids.discard(id)
        parent = self._parent_id = self._parent_id or self._generate_message_id("answer")
        self._append_event(
            type="TOOL_CALL_START", toolCallId=id, toolCallName=call["name"], parentMessageId=parent
        )
        self._append_event(type="TOOL_CALL_ARGS", toolCallId=id, delta=arguments)
        self._append_event(type="TOOL_CALL_END", toolCallId=id)

    def _encode_tool_result(self, result: Json) -> None:
        self._parent_id, id = None, self._qualify_call_id(result["id"])
        self._open_calls.pop(result["id"], None)
        if child := self._children.pop(result["id"], None):
            child.close()
        message_id = self._generate_message_id("result")
        if id not in self._client_result_ids:
            self._append_event(
                type="TOOL_CALL_RESULT",
                messageId=message_id,
                toolCallId=id,
                role="tool",
                content=format_result(result["result"]),
                **({"metadata": {"is_error": True}} if result["is_error"] else {}),
            )

    def _encode_custom(self, payload: Any) -> None:
        self._append_event(type="CUSTOM", name="custom", value=payload)

    def _encode_data(self, data: Json) -> None:
        id, fields = build_activity(data)
        id = "/".join([*self._call_path, id]) if id else self._generate_message_id("activity")
        self._append_event(type="ACTIVITY_SNAPSHOT", messageId=id, **fields)

    def _encode_source(self, source: Json) -> None:
        self._encode_data({"name": "source", "value": source})

    def _encode_subagent(self, call_id: str, frame_type: str, payload: Any) -> None:
        if (child := self._children.get(call_id)) is None:
            run_id = self._generate_message_id("subagent")
            child = self._children[call_id] = _SubagentEncoder(
                run_id, (*self._call_path, call_id), {"subagentRunId": run_id}
            )
            child._events, child._client_result_ids = self._events, self._client_result_ids
            parent_run_id = self._owner_fields.get("subagentRunId")
            child._append_event(
                type="SUBAGENT_STARTED",
                name=self._open_calls.get(call_id, {}).get("name", "subagent"),
                parentToolCallId=self._qualify_call_id(call_id),
                **({"parentSubagentRunId": parent_run_id} if parent_run_id else {}),
            )
        child._encode_frame(frame_type, payload)

    def _close_children(self) -> None:
        while self._children:
            self._children.popitem()[1].close()

    def _qualify_call_id(self, call_id: str) -> str:
        return interrupts.join_call_ids(*self._call_path, call_id)

    def _generate_message_id(self, kind: str) -> str:
        self._message_counts[kind] += 1
        return f"{self._id_prefix}-{kind}-{self._message_counts[kind]}"


class _SubagentEncoder(_AgentEncoder):
    _has_ended = False

    def close(self) -> None:
        """End a sub-agent that was cancelled, and so sent no terminal frame."""
        self._close_text()
        self._encode_error("cancelled", "the sub-agent was cancelled")

    def _encode_interrupt(self, interrupt: Json) -> None:
        self._end_subagent(type="SUBAGENT_FINISHED", outcome={"type": "suspended"})

    def _encode_done(self, reason: str, usage: Json) -> None:
        self._end_subagent(type="SUBAGENT_FINISHED", outcome={"type": "success"})

    def _encode_error(self, code: str, message: str) -> None:
        self._end_subagent(type="SUBAGENT_ERROR", code=code, message=message)

    def _end_subagent(self, **event: Any) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._close_children()
            self._append_event(**event)


class RunEncoder(_AgentEncoder):
    """Encodes one `run`, which continues from `open_calls`.

    Message ids derive from the turn's id, so a replay repeats them.
    """

    def __init__(self, run: RunInput, open_calls: Iterable[Json] = ()) -> None:
        super().__init__("", (), {})
        self.answered_interrupt: Json | None = None
        """The interrupt that the turn ended with, if the run has its answer and so continues."""
        self._run_fields = {"threadId": run.thread_id, "runId": run.run_id}
        self._client_messages = run.messages
        self._client_tool_names = [tool.get("name") for tool in run.tools or ()]
        self._open_calls = {call["id"]: call for call in open_calls}
        self._answered_call_ids: Collection[str] = ()
        self._replaced_call_id: str | None = None
        self._client_result_ids = {
            str(message.get("toolCallId")) for message in run.messages if _is_client_result(message)
        }

    def start_turn(self, turn_id: str, answered_call_ids: Collection[str] = ()) -> None:
        """Begin the turn `turn_id`. An interrupt for one of `answered_call_ids` is not sent."""
        self._id_prefix, self._answered_call_ids = turn_id, answered_call_ids
        self._message_counts.clear()
        self.answered_interrupt = None

    def replace_result(self, call_id: str) -> None:
        """Replace the client's result for `call_id`. CopilotKit adds its decision as one."""
        self._replaced_call_id = call_id
        self._client_result_ids.discard(call_id)

    def encode_start(self) -> bytes:
        """Return `RUN_STARTED`, and a snapshot if the client's messages need a correction.

        The client appends deltas to a message that it has, so the snapshot clears this turn's text.
        """
        messages, self._client_messages = self._client_messages, []
        is_turn_message_id = re.compile(
            re.escape(self._id_prefix) + r"(-subagent-\d+)*-(answer|reasoning)-\d+"
        ).fullmatch
        corrected_messages = [
            message | {"content": ""} if is_turn_message_id(str(message.get("id"))) else message
            for message in messages
            if not _is_client_result(message) or message.get("toolCallId") != self._replaced_call_id
        ]
        return self.encode_snapshots(None if corrected_messages == messages else corrected_messages)

    def encode_snapshots(self, messages: list[Json] | None, state: Json | None = None) -> bytes:
        """Return `RUN_STARTED`, and the snapshots of `messages` and `state` unless None."""
        events = encode_event(type="RUN_STARTED", **self._run_fields)
        if messages is not None:
            events += encode_event(type="MESSAGES_SNAPSHOT", messages=messages)
        if state is not None:
            events += encode_event(type="STATE_SNAPSHOT", snapshot=state)
        return events

    def encode_refusal(self, code: str, message: str) -> bytes:
        """Return a whole run that fails at once with the error `code` and `message`."""
        self._encode_error(code, message)
        return self.encode_snapshots(None) + self._take_events()

    def _encode_state(self, state: Json) -> None:
        self._append_event(type="STATE_SNAPSHOT", snapshot=state)

    def _encode_steering_message(self, message: Json) -> None:
        self._parent_id, id = None, message["id"]
        self._append_event(type="TEXT_MESSAGE_START", messageId=id, role="user")
        self._append_event(type="TEXT_MESSAGE_CONTENT", messageId=id, delta=message["content"])
        self._append_event(type="TEXT_MESSAGE_END", messageId=id)

    def _encode_interrupt(self, interrupt: Json) -> None:
        self._close_children()
        call, usage = interrupts.get_displayed_call(interrupt), interrupt.get("usage") or {}
        entry = {"id": interrupt["interrupt_id"], "toolCallId": call["id"]}
        if not interrupts.is_client_tool(interrupt):
            message = f"Approve the call to {call['name']}?"
            entry |= {"reason": "tool_call", "message": message, "responseSchema": _DECISION_SCHEMA}
        elif call["id"] in self._answered_call_ids:
            self.answered_interrupt = interrupt
            return
        elif interrupts.is_question(interrupt) and call["name"] not in self._client_tool_names:
            question, choices = interrupts.parse_question(interrupt)
            schema = interrupts.build_answer_schema(choices)
            entry |= {"reason": "input_required", "message": question, "responseSchema": schema}
        else:
            pending_ids = [call["id"]] + [
                id
                for id, other in self._open_calls.items()
                if other["name"] in (call["name"], *self._client_tool_names) and id != call["id"]
            ]
            return self._finish_run({"type": "success", "pendingToolCallIds": pending_ids}, usage)
        self._finish_run({"type": "interrupt", "interrupts": [entry]}, usage)

    def _encode_done(self, reason: str, usage: Json) -> None:
        self._close_children()
        outcome = {"type": "cancelled" if reason in CANCELLED_REASONS else "success"}
        self._finish_run(outcome, usage, metadata={"reason": reason})

    def _encode_error(self, code: str, message: str) -> None:
        self._close_children()
        self._append_event(type="RUN_ERROR", code=code, message=message)

    def _finish_run(self, outcome: Json, usage: Json, **fields: Any) -> None:
        if counts := sum_usage([usage]):
            fields["usage"] = [counts]
        self._append_event(type="RUN_FINISHED", **self._run_fields, outcome=outcome, **fields)


def _is_client_result(message: Json) -> bool:
    return message.get("role") == "tool" and not _SERVER_RESULT_ID.search(str(message.get("id")))
