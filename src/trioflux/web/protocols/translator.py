"""The base class of the JSON protocols' encoders, for live frames and for stored history."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from trioflux.core import frames
from trioflux.core.encoding import encode_json, escape_separators
from trioflux.core.frames import Chunk, Frame
from trioflux.core.history import build_frames
from trioflux.core.messages import Message

Json = dict[str, Any]

# The reasons of a `done` that the agent did not choose.
CANCELLED_REASONS = ("stopped", "abandoned")

_TEXT_TYPES = {frame_type.encode(): frame_type for frame_type in (frames.CONTENT, frames.REASONING)}
_TEXT_ENDING_TYPES = {frames.TOOL_CALL, frames.TOOL_RESULT, frames.MESSAGE, *frames.TERMINAL_TYPES}
_get_frame_type = itemgetter(0)
_USAGE_NAMES = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cached_input_tokens": "cachedInputTokens",
    "reasoning_tokens": "reasoningTokens",
}


def encode_event(**fields: Any) -> bytes:
    """Return one SSE event whose data is `fields` as a JSON object."""
    return b"data: %b\n\n" % escape_separators(encode_json(fields))


def split_text_template(template: bytes) -> tuple[bytes, bytes]:
    """Return the bytes before and after the last empty string in the event `template`."""
    prefix, _, suffix = template.rpartition(b'""')
    return prefix, suffix


def format_result(result: Any) -> str:
    """Return a tool's `result` as text: itself if it is a string, or else its JSON."""
    return result if isinstance(result, str) else encode_json(result).decode()


def sum_usage(usages: Sequence[Json]) -> Json:
    """Return the sums of the reported counts in `usages`, as the AI SDK and AG-UI name them."""
    return {
        name: sum(counts)
        for key, name in _USAGE_NAMES.items()
        if (counts := [usage[key] for usage in usages if usage.get(key) is not None])
    }


class Translator(ABC):
    """Converts frames to one protocol's events. Text is copied without being decoded."""

    def __init__(self) -> None:
        self._events: list[bytes] = []
        self._open_text_type: str | None = None
        self._text_prefix = self._text_suffix = b""

    def translate(self, chunk: Chunk) -> bytes:
        """Return the SSE events for the frames in `chunk`."""
        for frame_type, group in groupby(chunk.split_payloads(), _get_frame_type):
            if (text_type := _TEXT_TYPES.get(frame_type)) is None:
                for _, payload in group:
                    self._encode_frame(frame_type.decode(), msgspec.json.decode(payload))
            elif texts := [text for _, text in group if text != b'""']:
                self._append_texts(text_type, texts)
        return self._take_events()

    def _append_texts(self, text_type: str, encoded_texts: list[bytes]) -> None:
        if text_type != self._open_text_type:
            self._close_text()
            self._text_prefix, self._text_suffix = self._start_text(text_type)
            self._open_text_type = text_type
        self._events += (
            self._text_prefix,
            (self._text_suffix + self._text_prefix).join(encoded_texts),
            self._text_suffix,
        )

    def encode_handover(self) -> bytes:
        """Return an error event for a turn that continues on another node.

        Clients treat a stream that closes without one as a complete answer.
        """
        self._close_text()
        self._encode_error("unavailable", "the server is restarting; resume to get the answer")
        return self._take_events()

    def _take_events(self) -> bytes:
        data = b"".join(self._events)
        self._events.clear()
        return data

    def encode_history(self, messages: Iterable[Message], terminal_frame: Frame | None) -> bytes:
        """Return the events for a turn's stored `messages`, and its `terminal_frame` if given."""
        # A message without an event_id never had a frame.
        rebuilt = build_frames(message for message in messages if message.event_id)
        if terminal_frame:
            rebuilt.append(terminal_frame)
        payloads = [(frame.type, encode_json(frame.payload)) for frame in rebuilt]
        return self.translate(Chunk.encode(1, payloads))

    def _append_event(self, **fields: Any) -> None:
        self._events.append(encode_event(**fields))

    def _encode_frame(self, frame_type: str, payload: Any) -> None:
        if frame_type in _TEXT_ENDING_TYPES:
            self._close_text()
        match frame_type:  # an unknown type is ignored
            case frames.CONTENT | frames.REASONING if payload:  # a sub-agent's text
                self._append_texts(frame_type, [escape_separators(encode_json(payload))])
            case frames.CUSTOM:
                self._encode_custom(payload)
            case frames.DATA:
                self._encode_data(payload)
            case frames.SOURCE:
                self._encode_source(payload)
            case frames.STATE:
                self._encode_state(payload)
            case frames.MESSAGE:
                self._encode_steering_message(payload)
            case frames.SUBAGENT:
                self._encode_subagent(payload["call_id"], payload["type"], payload["payload"])
            case frames.TOOL_CALL:
                self._encode_tool_call(payload)
            case frames.TOOL_RESULT:
                self._encode_tool_result(payload)
            case frames.INTERRUPT:
                self._encode_interrupt(payload)
            case frames.DONE:
                self._encode_done(payload["reason"], payload.get("usage") or {})
            case frames.ERROR:
                self._encode_error(payload["code"], payload["message"])

    def _close_text(self) -> None:
        if self._open_text_type:
            self._end_text(self._open_text_type)
            self._open_text_type = None

    @abstractmethod
    def _start_text(self, frame_type: str) -> tuple[bytes, bytes]:
        """Start a run of text frames, and return the prefix and suffix of each delta's event."""

    @abstractmethod
    def _encode_done(self, reason: str, usage: Json) -> None: ...

    @abstractmethod
    def _encode_error(self, code: str, message: str) -> None: ...

    # A protocol overrides those of the following methods that it has events for.

    def _end_text(self, frame_type: str) -> None:
        return None

    def _encode_tool_call(self, call: Json) -> None:
        return None

    def _encode_tool_result(self, result: Json) -> None:
        return None

    def _encode_custom(self, payload: Any) -> None:
        return None

    def _encode_data(self, data: Json) -> None:
        return None

    def _encode_source(self, source: Json) -> None:
        return None

    def _encode_state(self, state: Json) -> None:
        return None

    def _encode_steering_message(self, message: Json) -> None:
        return None

    def _encode_subagent(self, call_id: str, frame_type: str, payload: Any) -> None:
        return None

    def _encode_interrupt(self, interrupt: Json) -> None:
        return None
