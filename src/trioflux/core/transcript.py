"""Numbers a turn's output, and accumulates it into the messages that the history keeps."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from trioflux.core import frames
from trioflux.core.encoding import encode_json, replace_surrogates
from trioflux.core.frames import CONTENT, REASONING, Payload
from trioflux.core.history import PART_MARKERS, build_result_payload
from trioflux.core.interrupts import Decision
from trioflux.core.journal.events import DEFAULT_SCOPE, JournalEvent
from trioflux.core.journal.state import EMPTY_STATE, compute_changes, get_visible_state
from trioflux.core.messages import RESULT_TEXTS, Message, ResultStatus, ToolCall, Usage
from trioflux.core.records import STATE_PREFIX, SessionControl, SessionRecord

ControlUpdate = Callable[[SessionControl], SessionControl]


@attrs.define(eq=False)
class Output:
    """Frames that belong to `scope`, and journal events to store no later than they are."""

    payloads: Sequence[Payload] = ()
    scope: str | None = None
    events: Sequence[JournalEvent] = ()

    @property
    def size(self) -> int:
        return sum(len(payload) for _, payload in self.payloads)


@attrs.define(eq=False, kw_only=True)
class Checkpoint(Output):
    """A point in the output that the agent waits to have stored.

    `message` is a finished step, a tool's result or a steering message, which `payloads` report.
    """

    message: Message | None = None
    # The JSON of `turn.state`, unless that is unchanged.
    state: bytes | None = None
    entries: Mapping[str, bytes | None] = attrs.Factory(dict)
    control_update: ControlUpdate | None = None
    # A tool may start once it is stored.
    is_durable: bool = False
    is_stored: bool = False


# What passes through the channel. A bare payload belongs to the default scope.
Entry = Payload | Output


@attrs.define
class UnsavedChanges:
    """What the next write of the session's record has to include."""

    events: list[JournalEvent] = attrs.Factory(list)
    entries: dict[str, bytes | None] = attrs.Factory(dict)
    control_updates: list[ControlUpdate] = attrs.Factory(list)
    is_durable: bool = False


class Transcript:
    def __init__(
        self,
        record: SessionRecord,
        saved_messages: Sequence[Message] = (),
        decision: Decision | None = None,
        saved_state: bytes = EMPTY_STATE,
    ) -> None:
        """Continue the active turn of `record`, whose message log ends in `saved_messages`."""
        assert record.turn
        self.last_id = record.last_id
        self.text_after = record.text_after
        self.message_count = record.message_count
        self.messages = list(saved_messages)
        self.open_calls = {call.id: call for call in record.open_calls}
        self.started_call_ids: set[str] = set()
        self.deferred_call_ids = set(record.deferred_call_ids)
        self.idempotent_call_ids = set(record.idempotent_call_ids)
        self.waiting_calls = dict(record.waiting_calls)
        self.state_key = record.turn.state_key
        self.is_journaled = record.turn.is_resumable
        # For each frame, the bytes of escaped text that it adds: negative for reasoning, and 0 or
        # a marker for others. They locate a cursor in the history once the frames have expired.
        self.text_sizes = array("q")
        self.unsaved = UnsavedChanges()
        self.needs_record_write = False
        self.scope = DEFAULT_SCOPE
        self._turn = record.turn
        self._decision = None if decision and decision.subagent_call_ids else decision
        self._saved_state = saved_state
        self._saved_count = len(saved_messages)
        self._pending_results: dict[str, Checkpoint] = {}
        # The bodies of JSON strings concatenate, and take less memory than a list of tokens.
        self._content, self._reasoning = bytearray(), bytearray()
        self._data: dict[object, dict[str, Any]] = {}
        self._sources: list[dict[str, Any]] = []

    def has_result(self, call: ToolCall) -> bool:
        return call.id in self._pending_results or call.id not in self.open_calls

    def record_tool_result(self, call: ToolCall, result: Any, status: ResultStatus) -> Checkpoint:
        """Take a call's first result, which then reaches the history however the turn ends."""
        if call.id not in self.open_calls:
            raise ValueError(f"tool call {call.id!r} is not open: it has a result, or no end_step")
        is_json = not isinstance(result, str)
        message = Message(
            "tool",
            encode_json(result).decode() if is_json else replace_surrogates(result),
            tool_call_id=call.id,
            name=self.open_calls[call.id].name,
            is_error=status != "ok",
            status=status,
            is_json=is_json,
        )
        payload = encode_json(build_result_payload(message))
        if (decision := self._decision) and decision.call.id == call.id:
            self._decision = None  # a later step may reuse the id
            if decision.kind == "approval" or not decision.approved:
                message = attrs.evolve(
                    message,
                    decision="approve" if decision.approved else "reject",
                    modified_args=decision.modified_args,
                )
        checkpoint = Checkpoint([(frames.TOOL_RESULT, payload)], message=message)
        return self._pending_results.setdefault(call.id, checkpoint)

    def record_decision_result(self) -> Checkpoint | None:
        """Record the result that the turn's decision brings: a rejection, or a client's answer."""
        decision = self._decision
        if decision is None or (decision.approved and decision.kind == "approval"):
            return None
        if not decision.approved:
            reason = f" Their reason: {decision.reason}" if decision.reason else ""
            text = RESULT_TEXTS["rejected"] + reason
            return self.record_tool_result(decision.call, text, "rejected")
        if decision.error is not None:
            return self.record_tool_result(decision.call, decision.error, "error")
        return self.record_tool_result(decision.call, decision.result, "ok")

    def apply_entries(self, entries: Iterable[Entry]) -> list[Payload]:
        """Take the next entries from the channel, and return the frames that they produce."""
        payloads: list[Payload] = []
        for entry in entries:
            if isinstance(entry, tuple):
                if self.scope != DEFAULT_SCOPE:
                    self._switch_scope(DEFAULT_SCOPE)
                self._add_frame(entry)
                payloads.append(entry)
            elif isinstance(entry, Checkpoint):
                payloads += self._apply_checkpoint(entry)
            else:
                payloads += self._apply_output(entry)
        return payloads

    def apply_state(self, encoded: bytes | None) -> list[Payload]:
        """Take the JSON of `turn.state`, and return its frame if the visible part has changed."""
        if encoded is None or encoded == self._saved_state:
            return []
        state = msgspec.json.decode(encoded)
        updated, deleted_keys = compute_changes(msgspec.json.decode(self._saved_state), state)
        self._saved_state, self.state_key = encoded, STATE_PREFIX + self._turn.id
        self.unsaved.entries[self.state_key] = encoded
        self._add_event(JournalEvent("state", value=[updated, deleted_keys]))
        self.needs_record_write = True
        if all(key.startswith("_") for key in [*updated, *deleted_keys]):
            return []
        return self._apply_output(Output([(frames.STATE, encode_json(get_visible_state(state)))]))

    def restore_frame(self, payload: Payload, event_id: int) -> None:
        """Account for a frame that is already stored."""
        self._add_frame(payload)
        self.last_id -= 1
        if event_id <= self.text_after:  # it is in a saved message
            self._clear_step()

    def flush_results(self) -> list[Payload]:
        """Take the results whose senders were cancelled before the channel had them."""
        return self.apply_entries(list(self._pending_results.values()))

    def close_calls(self, *, keep_unstarted: bool = False) -> list[Payload]:
        """Give open calls their results, so that the next request to a model is valid."""
        for call in self.open_calls.values():
            has_run = call.id in self.waiting_calls and not keep_unstarted
            if has_run or call.id in self.started_call_ids:
                self.record_tool_result(call, RESULT_TEXTS["unknown"], "unknown")
            elif not keep_unstarted:
                self.record_tool_result(call, RESULT_TEXTS["not_run"], "not_run")
        return self.flush_results()

    def take_unsaved_messages(self) -> list[Message]:
        unsaved, self._saved_count = self.messages[self._saved_count :], len(self.messages)
        return unsaved

    def take_unsaved_changes(self) -> UnsavedChanges:
        unsaved, self.unsaved, self.needs_record_write = self.unsaved, UnsavedChanges(), False
        return unsaved

    def build_final_messages(self, reason: str, usage: Usage) -> list[Message]:
        """Return the unsaved messages, with the turn's `reason` and `usage` on the last one."""
        self._add_step(Message("assistant", ""))
        unsaved = self.messages[self._saved_count :]
        if not unsaved:  # the last message was saved with its calls, so it is written again
            unsaved = [message for message in self.messages[-1:] if message.role != "user"]
        return unsaved and [*unsaved[:-1], attrs.evolve(unsaved[-1], reason=reason, usage=usage)]

    def _apply_output(self, output: Output) -> list[Payload]:
        if output.payloads and output.scope is not None and output.scope != self.scope:
            self._switch_scope(output.scope)
        for event in output.events:
            self._add_event(event)
        for payload in output.payloads:
            self._add_frame(payload)
        return list(output.payloads)

    def _apply_checkpoint(self, checkpoint: Checkpoint) -> list[Payload]:
        message, unsaved = checkpoint.message, self.unsaved
        call_id = message.tool_call_id if message else None
        if call_id is not None and self._pending_results.pop(call_id, None) is not checkpoint:
            return []  # sent again after a cancelled wait
        payloads = self.apply_state(checkpoint.state)
        if message and message.role == "user":
            self._add_step(Message("assistant", ""))
        payloads += self._apply_output(checkpoint)
        unsaved.entries.update(checkpoint.entries)
        unsaved.is_durable |= checkpoint.is_durable
        if checkpoint.control_update:
            unsaved.control_updates.append(checkpoint.control_update)
        # A step that is only text can wait, since recovery would find that in the frames.
        self.needs_record_write |= bool(payloads) or message is None
        if message:
            self._apply_message(message)
        return payloads

    def _apply_message(self, message: Message) -> None:
        if message.role == "assistant":
            self._add_step(message)
            self._add_event(JournalEvent("step", position=len(self.messages)))
        elif (call_id := message.tool_call_id) is None:
            self._add_message(message)
            self._add_event(JournalEvent("steering", position=len(self.messages)))
        else:
            del self.open_calls[call_id]
            self.waiting_calls.pop(call_id, None)
            for ids in (self.started_call_ids, self.deferred_call_ids, self.idempotent_call_ids):
                ids.discard(call_id)
            self._add_message(message)
            self._add_event(JournalEvent("tool_result", position=len(self.messages)))

    def _switch_scope(self, scope: str) -> None:
        self.scope = scope
        self._add_event(JournalEvent("scope", scope, self.last_id + 1))

    def _add_event(self, event: JournalEvent) -> None:
        if self.is_journaled:
            self.unsaved.events.append(event)
            self.needs_record_write = True

    def _add_frame(self, frame: Payload) -> None:
        frame_type, payload = frame
        self.last_id += 1
        if frame_type == CONTENT:
            self._content += payload[1:-1]
            self.text_sizes.append(len(payload) - 2)
        elif frame_type == REASONING:
            self._reasoning += payload[1:-1]
            self.text_sizes.append(2 - len(payload))
        else:
            self.text_sizes.append(self._add_part(frame_type, payload))

    def _add_part(self, frame_type: str, payload: bytes) -> int:
        """Keep data and sources, also a sub-agent's. Returns the entry for `text_sizes`."""
        while frame_type == frames.SUBAGENT:
            frame_type, payload = frames.unwrap_subagent_payload(payload)
        if frame_type not in PART_MARKERS:
            return 0
        part = msgspec.json.decode(payload)
        if frame_type == frames.SOURCE:
            self._sources.append(part)
        elif part["id"] is None:
            self._data[len(self._data)] = part
        else:
            self._data[part["name"], part["id"]] = part
            return 0
        return PART_MARKERS[frame_type]

    def _add_step(self, step: Message) -> None:
        self.text_after = self.last_id
        self.open_calls.update((call.id, call) for call in step.tool_calls)
        has_output = self._content or self._reasoning or self._data or self._sources
        if has_output or step.tool_calls or step.provider_state:
            self._add_message(
                step,
                content=msgspec.json.decode(b'"' + self._content + b'"'),
                reasoning=msgspec.json.decode(b'"' + self._reasoning + b'"'),
                data=tuple(self._data.values()),
                sources=tuple(self._sources),
            )
        self._clear_step()

    def _clear_step(self) -> None:
        for container in (self._content, self._reasoning, self._data, self._sources):
            container.clear()

    def _add_message(self, message: Message, **fields: Any) -> None:
        turn = self._turn
        id = message.id or f"{turn.id}-{self.message_count - turn.first_message}"
        self.message_count += 1
        self.messages.append(
            attrs.evolve(message, id=id, turn_id=turn.id, event_id=str(self.last_id), **fields)
        )
