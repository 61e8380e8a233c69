"""The format of `/chat`: each text delta is one event's data, and the last event is `[DONE]`."""

from trioflux.core.encoding import encode_json, escape_separators
from trioflux.core.frames import CONTENT, DONE, ERROR, Chunk


class PlainTextEncoder:
    """Encodes one turn's content and terminal frame."""

    def __init__(self) -> None:
        self._ended_with_cr = False

    def translate(self, chunk: Chunk) -> bytes:
        """Return the SSE events for the frames in `chunk`."""
        events = []
        for frame in chunk.decode_frames():
            if frame.type == CONTENT:
                if text := self._normalize_newlines(frame.payload):
                    # Split a literal "[DONE]" over two events, so that it does not end the stream.
                    lines = text.replace("\n", "\ndata: ").replace("[DONE]", "[DONE\n\ndata: ]")
                    events.append(f"data: {lines}\n\n")
            elif frame.type == DONE:
                events.append("data: [DONE]\n\n")
            elif frame.type == ERROR:
                error = escape_separators(encode_json(frame.payload)).decode()
                events.append(f"event: error\ndata: {error}\n\n")
        return "".join(events).encode()

    def _normalize_newlines(self, text: str) -> str:
        """SSE cannot carry a CR, so CR and CRLF become LF, also across two deltas."""
        if text and (self._ended_with_cr or "\r" in text):
            skips_lf = self._ended_with_cr and text[0] == "\n"
            self._ended_with_cr = text[-1] == "\r"
            return text[skips_lf:].replace("\r\n", "\n").replace("\r", "\n")
        return text
