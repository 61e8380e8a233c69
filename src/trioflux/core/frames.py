"""Frames, and the SSE bytes in which they are stored and sent."""

import re
from collections.abc import Iterable
from typing import Any, Self

import attrs
import msgspec

from trioflux.core.encoding import encode_json, escape_separators
from trioflux.core.messages import Usage

CONTENT = "content"
REASONING = "reasoning"
TOOL_CALL = "turn.tool_call"
TOOL_RESULT = "turn.tool_result"
CUSTOM = "custom"
DATA = "data"
SOURCE = "source"
STATE = "state"
MESSAGE = "message"
SUBAGENT = "subagent"
INTERRUPT = "interrupt"
DONE = "done"
ERROR = "error"
TERMINAL_TYPES = frozenset({INTERRUPT, DONE, ERROR})

# The approximate size of an encoded frame without its payload, in bytes.
FRAME_OVERHEAD = 64

# A frame that has no id yet: its type and its JSON payload.
Payload = tuple[str, bytes]


@attrs.frozen
class Frame:
    """One event of a session's stream.

    `event_id` is None only in a terminal frame that the store does not have, and in text that was
    rebuilt from the history. `payload` depends on `type`.
    """

    type: str
    event_id: str | None
    payload: Any

    @property
    def is_terminal(self) -> bool:
        """Whether this is the last frame of its turn: `done`, `error` or `interrupt`."""
        return self.type in TERMINAL_TYPES


@attrs.frozen
class Ending:
    """A terminal frame that has no id yet."""

    type: str
    payload: dict[str, Any]

    @classmethod
    def done(cls, reason: str) -> Self:
        return cls(DONE, {"reason": reason})

    @classmethod
    def error(cls, code: str, message: str) -> Self:
        return cls(ERROR, {"code": code, "message": message})

    def with_usage(self, usage: Usage) -> "Ending":
        return Ending(self.type, self.payload | {"usage": usage.to_json()})

    @property
    def reason(self) -> str:
        """A `done` reason, an error code or `interrupt`."""
        return str(self.payload.get("code" if self.type == ERROR else "reason", self.type))


STOPPED = Ending.done("stopped")
ABANDONED = Ending.done("abandoned")
SERVER_SHUTDOWN = Ending.error("server_shutdown", "the server shut down before the turn finished")
SERVER_LOST = Ending.error("server_lost", "the server that ran this turn was lost")
STORE_FAILED = Ending.error("store_error", "the store failed, so the turn could not continue")
# Not a frame: a reader that gets this raises `HandedOver`.
HANDED_OVER = Ending("handed_over", {})


class _SubagentFrame(msgspec.Struct):
    call_id: str
    type: str
    payload: msgspec.Raw


_decode_subagent_frame = msgspec.json.Decoder(_SubagentFrame).decode


def wrap_subagent_payload(call_id: str, frame: Payload) -> Payload:
    return SUBAGENT, encode_json(_SubagentFrame(call_id, frame[0], msgspec.Raw(frame[1])))


def unwrap_subagent_payload(payload: bytes) -> Payload:
    frame = _decode_subagent_frame(payload)
    return frame.type, bytes(frame.payload)


def build_wall_clock_ending(limit_seconds: float) -> Ending:
    return Ending.error("wall_clock", f"the turn passed max_wall_seconds ({limit_seconds:g})")


_EVENT_FORMAT = 'id: %%d\ndata: {"type":"%s","event_id":"%%d","payload":%%b}\n\n'
_TEMPLATES = {
    frame_type: (_EVENT_FORMAT % frame_type).encode()
    for frame_type in (
        CONTENT,
        REASONING,
        TOOL_CALL,
        TOOL_RESULT,
        CUSTOM,
        DATA,
        SOURCE,
        STATE,
        MESSAGE,
        SUBAGENT,
        *TERMINAL_TYPES,
    )
}
_decode_frames = msgspec.json.Decoder(Frame).decode_lines
_find_payloads = re.compile(rb'data: {"type":"([^"]+)","event_id":[^,]+,"payload":(.*)}').findall


@attrs.define
class Chunk:
    """Consecutive frames of one turn, encoded once for the store and every reader."""

    first_id: int
    last_id: int
    data: bytes
    _frames: list[Frame] | None = attrs.field(default=None, init=False, eq=False, repr=False)

    @classmethod
    def encode(cls, first_id: int, payloads: Iterable[Payload]) -> Self:
        """Number `payloads` from `first_id`, and encode them."""
        events = [
            _TEMPLATES[frame_type] % (event_id, event_id, payload)
            for event_id, (frame_type, payload) in enumerate(payloads, first_id)
        ]
        return cls(first_id, first_id + len(events) - 1, escape_separators(b"".join(events)))

    @classmethod
    def encode_without_id(cls, cursor: int, ending: Ending) -> Self:
        """Encode a terminal frame that is not stored, and so leaves `cursor` unchanged."""
        payload = ending.with_usage(Usage()).payload | ending.payload
        event = encode_json({"type": ending.type, "event_id": None, "payload": payload})
        return cls(cursor + 1, cursor, b"data: %b\n\n" % escape_separators(event))

    @classmethod
    def join(cls, chunks: "list[Self]") -> Self:
        if len(chunks) == 1:
            return chunks[0]
        return cls(chunks[0].first_id, chunks[-1].last_id, b"".join([c.data for c in chunks]))

    def copy_without_cache(self) -> "Chunk":
        """Return the same bytes, without the frames that readers have decoded from them."""
        return Chunk(self.first_id, self.last_id, self.data)

    def slice_after(self, cursor: int) -> "Chunk":
        """Return the frames with ids above `cursor`, which must be below `last_id`."""
        if cursor < self.first_id:
            return self
        start = self.data.index(b"\n\nid: %d\n" % (cursor + 1)) + 2
        return Chunk(cursor + 1, self.last_id, self.data[start:])

    def slice_until(self, last_id: int) -> "Chunk":
        """Return the frames with ids up to `last_id`, which must be `first_id` or above."""
        if last_id >= self.last_id:
            return self
        end = self.data.index(b"\n\nid: %d\n" % (last_id + 1)) + 2
        return Chunk(self.first_id, last_id, self.data[:end])

    def split_payloads(self) -> list[tuple[bytes, bytes]]:
        """Return each frame's type and JSON payload, for a protocol that forwards text as is."""
        return _find_payloads(self.data)

    def decode_frames(self) -> list[Frame]:
        """Return the frames. They are decoded once for all readers that share this chunk."""
        if self._frames is None:
            # JSON has no raw line feed, so every line that starts with "d" is a data line.
            lines = [line[6:] for line in self.data.split(b"\n") if line[:1] == b"d"]
            self._frames = _decode_frames(b"\n".join(lines))
        return self._frames
