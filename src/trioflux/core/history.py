"""Pure functions on a history: validating it, ordering it, and converting it back to frames."""

import secrets
from collections.abc import Iterable, Sequence

import attrs
import msgspec

from trioflux.core.encoding import encode_json, is_too_deep
from trioflux.core.errors import InvalidRequest
from trioflux.core.frames import (
    CONTENT,
    DATA,
    MESSAGE,
    REASONING,
    SOURCE,
    TOOL_CALL,
    TOOL_RESULT,
    Frame,
)
from trioflux.core.messages import Message, ToolCall

# In `Transcript.text_sizes`, these stand for a source, and for data that has no id.
PART_MARKERS = {SOURCE: 2**62, DATA: 2**62 + 1}


def validate_history(history: Sequence[Message]) -> list[Message]:
    """Return a copy of a caller's `history`, with ids and statuses filled in.

    Raises `InvalidRequest` if it is not a list of messages that a model would accept.
    """
    if history in ((), []):
        return []
    try:
        messages = msgspec.json.decode(encode_json(history), type=list[Message])
    except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"history must be a list of messages: {error}") from None
    open_ids: set[str | None] = set()
    for message in [*messages, Message("user", "")]:
        if message.role == "tool" and message.tool_call_id in open_ids:
            open_ids.remove(message.tool_call_id)
        elif message.role == "tool" or open_ids:
            raise InvalidRequest("in a history, each tool call is followed by its one result")
        elif any(is_too_deep(call.arguments) for call in message.tool_calls):
            raise InvalidRequest("a tool call in the history has arguments that nest too deeply")
        else:
            open_ids = {call.id for call in message.tool_calls}
    return [_fill_defaults(message) for message in messages]


def list_open_calls(history: Sequence[Message]) -> list[ToolCall]:
    """Return the calls of the history's last step that have no result."""
    answered_ids = set()
    for message in reversed(history):
        if message.tool_calls or message.role == "user":
            return [call for call in message.tool_calls if call.id not in answered_ids]
        answered_ids.add(message.tool_call_id)
    return []


def _fill_defaults(message: Message) -> Message:
    if message.role == "tool" and message.status is None:
        message = attrs.evolve(message, status="error" if message.is_error else "ok")
    return message if message.id else attrs.evolve(message, id=secrets.token_hex(12))


# A tool can emit text in a turn that ends in an interrupt. That text is stored before the result
# of the interrupted call, where no provider accepts it. The next two definitions repair the order.


class ResultOrderer:
    """Moves text that lies between calls and their results to after the results, page by page."""

    def __init__(self) -> None:
        self._open_call_ids: set[str | None] = set()
        self._delayed: list[Message] = []

    def order_page(self, page: Iterable[Message]) -> list[Message]:
        ordered: list[Message] = []
        for message in page:
            if self._open_call_ids and _is_plain_text(message):
                self._delayed.append(message)
                continue
            if message.role == "tool":
                self._open_call_ids.discard(message.tool_call_id)
            else:
                ordered += self.take_delayed()
                self._open_call_ids = {call.id for call in message.tool_calls}
            ordered.append(message)
            if not self._open_call_ids:
                ordered += self.take_delayed()
        return ordered

    def take_delayed(self) -> list[Message]:
        delayed, self._delayed = self._delayed, []
        return delayed


def merge_tool_text(messages: Iterable[Message]) -> list[Message]:
    """Return a history for a model, with such text appended to the message that has the calls.

    Moving it after the results would end the prompt in assistant text, which providers refuse.
    """
    merged: list[Message] = []
    step_index = missing_result_count = 0
    for message in messages:
        if missing_result_count and _is_plain_text(message):
            step = merged[step_index]
            merged[step_index] = attrs.evolve(step, content=step.content + message.content)
            continue
        if message.role == "tool":
            missing_result_count -= 1
        else:
            step_index, missing_result_count = len(merged), len(message.tool_calls)
        merged.append(message)
    return merged


def _is_plain_text(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls


def build_result_payload(message: Message) -> dict[str, object]:
    """Return the payload of the `turn.tool_result` frame for a tool message."""
    return {
        "id": message.tool_call_id,
        "name": message.name,
        "result": msgspec.json.decode(message.content) if message.is_json else message.content,
        "is_error": message.is_error,
        "status": message.status,
    }


def build_message_payload(message: Message) -> dict[str, object]:
    """Return the payload of the `message` frame for a steering message."""
    payload: dict[str, object] = {"id": message.id, "role": "user", "content": message.content}
    if message.attachment_ids:
        payload["attachment_ids"] = list(message.attachment_ids)
    return payload


def build_frames(
    messages: Iterable[Message], after: int = 0, sent_text_sizes: Sequence[int] = ()
) -> list[Frame]:
    """Return the frames, except the terminal one, that a turn's `messages` were made from.

    Each message's text is one frame. Text, data and sources have no ids.
    Frames up to the id `after` are left out.
    `sent_text_sizes` is the part of `Transcript.text_sizes` that covers those frames.
    """
    sent_bytes = {
        REASONING: -sum(size for size in sent_text_sizes if size < 0),
        CONTENT: sum(size for size in sent_text_sizes if 0 < size < PART_MARKERS[SOURCE]),
    }
    sent_parts = {type: sent_text_sizes.count(marker) for type, marker in PART_MARKERS.items()}
    frames = []
    for message in messages:
        last_id = int(message.event_id or 0)
        if message.role == "tool" and (not after or last_id > after):
            frames.append(Frame(TOOL_RESULT, message.event_id, build_result_payload(message)))
        if message.role == "user" and last_id > after:  # only a steering message has a frame
            frames.append(Frame(MESSAGE, message.event_id, build_message_payload(message)))
        if message.role != "assistant":
            continue
        for frame_type, text in ((REASONING, message.reasoning), (CONTENT, message.content)):
            if skipped := sent_bytes[frame_type]:
                escaped = encode_json(text)[1:-1]
                sent_bytes[frame_type] = max(skipped - len(escaped), 0)
                text = msgspec.json.decode(b'"%b"' % escaped[skipped:])
            if text and (not after or last_id > after):
                frames.append(Frame(frame_type, None, text))
        for frame_type, parts in ((DATA, message.data), (SOURCE, message.sources)):
            for part in parts:
                if part.get("id") is None and sent_parts[frame_type]:
                    sent_parts[frame_type] -= 1
                elif not after or last_id > after:
                    frames.append(Frame(frame_type, None, part))
        for event_id, call in enumerate(message.tool_calls, last_id - len(message.tool_calls) + 1):
            if not after or event_id > after:
                frames.append(Frame(TOOL_CALL, str(event_id) if last_id else None, call.to_json()))
    return frames


def supersede_from(
    superseded: Sequence[tuple[int, int]], start: int, stop: int
) -> tuple[tuple[int, int], ...]:
    """Return the ranges of `superseded` below `start`, with `start` to `stop` added."""
    start = min([start, *(first for first, last in superseded if last >= start)])
    earlier = tuple(pair for pair in superseded if pair[1] < start)
    return (*earlier, (start, stop)) if start < stop else earlier


def get_visible_ranges(
    superseded: Sequence[tuple[int, int]], start: int, stop: int
) -> list[tuple[int, int]]:
    """Return the ranges of log indexes from `start` to `stop` that are not `superseded`."""
    ranges = []
    for hidden_start, hidden_stop in [*superseded, (stop, stop)]:
        if start < min(hidden_start, stop):
            ranges.append((start, min(hidden_start, stop)))
        start = max(start, hidden_stop)
    return ranges
