"""An incremental Server-Sent Events parser, on bytes."""

from codecs import BOM_UTF8

import msgspec

from trioflux.core.errors import TooLarge

DEFAULT_MAX_EVENT_BYTES = 16 * 1024 * 1024


class Event(msgspec.Struct, gc=False):
    """One event. `data` stays bytes, for a JSON decoder. `id` is inherited from earlier events."""

    data: bytes
    type: str = "message"
    id: str = ""

    @property
    def text(self) -> str:
        """`data` decoded as UTF-8, with invalid bytes replaced."""
        return _decode_utf8(self.data)


class Parser:
    """Parses by the WHATWG rules, with any chunk boundaries. The `retry` field is ignored.

    Args:
        max_event_bytes: The maximum size of one event.
        error_lines: Return a line such as `error: …` immediately, as an event of type `error`. The
            standard ignores such lines, but some model servers use them to report a failure.
    """

    def __init__(
        self, max_event_bytes: int = DEFAULT_MAX_EVENT_BYTES, *, error_lines: bool = False
    ) -> None:
        self._max_bytes = max_event_bytes
        self._error_lines = error_lines
        self._at_start = True
        self._after_cr = False
        self._partial_line = bytearray()
        self._data: list[bytes] = []
        self._data_bytes = 0
        self._type = "message"
        self._id = ""

    def feed(self, chunk: bytes) -> list[Event]:
        """Return the events that `chunk` completes. Raises `TooLarge` past `max_event_bytes`."""
        if self._after_cr or 13 in chunk:
            chunk = self._normalize_newlines(chunk)
        lines = chunk.split(b"\n")
        partial_line = lines.pop()
        if lines:
            if self._partial_line:
                lines[0] = b"".join((self._partial_line, lines[0]))
                self._partial_line.clear()
            if self._at_start:
                self._at_start = False
                lines[0] = lines[0].removeprefix(BOM_UTF8)

        events = []
        data, size = self._data, self._data_bytes
        for line in lines:
            if not line:
                if data:
                    if size > self._max_bytes:
                        raise self._build_size_error()
                    events.append(Event(b"\n".join(data), self._type, self._id))
                    data.clear()
                    size = 0
                self._type = "message"
                continue
            value: bytes | None = line.removeprefix(b"data: ")
            if value == line:
                value = self._parse_field(line, events)
            if value is not None:
                data.append(value)
                size += len(line)
        self._data_bytes = size

        if partial_line or size:
            self._partial_line += partial_line
            if size + len(self._partial_line) > self._max_bytes:
                raise self._build_size_error()
        return events

    def _normalize_newlines(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _parse_field(self, line: bytes, events: list[Event]) -> bytes | None:
        """Return the value of a `data` line. Apply any other field, and return None."""
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            return value
        if name == b"event":
            self._type = _decode_utf8(value) or "message"
        elif name == b"id":
            if 0 not in value:
                self._id = _decode_utf8(value)
        elif name == b"error" and self._error_lines:
            events.append(Event(value, "error", self._id))
        return None

    def _build_size_error(self) -> TooLarge:
        return TooLarge(f"an event is larger than max_event_bytes ({self._max_bytes} bytes)")


def _decode_utf8(value: bytes) -> str:
    return value.decode("utf-8", "replace")
