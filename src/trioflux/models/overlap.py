"""Removing the text that a model repeats when it continues a cut reply."""

# A shorter match is likely to be a coincidence: `10` and then `00` is `1000`.
MIN_OVERLAP_CHARACTERS = 16


class OverlapFilter:
    """Removes from the start of a text stream the longest suffix of `kept_text` that it repeats."""

    def __init__(self, kept_text: str) -> None:
        self._kept_text = kept_text
        self._last_start = len(kept_text) - MIN_OVERLAP_CHARACTERS
        # The index of the longest suffix that the stream can still match.
        self._start = 0
        self._buffer = ""
        self._is_resolved = self._last_start < 0

    def feed(self, text: str) -> str:
        """Return the part of the stream that `text` shows to be new, which may be empty."""
        if self._is_resolved:
            return text
        self._buffer += text
        start = self._kept_text.find(self._buffer, self._start)
        if 0 <= start <= self._last_start and start + len(self._buffer) < len(self._kept_text):
            self._start = start
            return ""
        return self.flush()

    def flush(self) -> str:
        """Return the buffered text without its overlap, and pass all later text through."""
        buffer, self._buffer, self._is_resolved = self._buffer, "", True
        if len(buffer) < MIN_OVERLAP_CHARACTERS:
            return buffer
        kept_text, prefix = self._kept_text, buffer[:MIN_OVERLAP_CHARACTERS]
        start = max(self._start, len(kept_text) - len(buffer))
        while (start := kept_text.find(prefix, start)) >= 0:
            if buffer.startswith(kept_text[start:]):
                return buffer[len(kept_text) - start :]
            start += 1
        return buffer
