"""Separating reasoning that a model puts in tags at the start of its content."""

from trioflux.models.prompt import Delta

_CLOSING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
}
# Bounds the white space that is buffered while an opening tag may still follow.
_MAX_PENDING_CHARACTERS = 256


class ThinkTagSplitter:
    """Splits one stream of content, at any fragment boundaries."""

    def __init__(self) -> None:
        self.is_finished = False
        """True once the answer has begun. Later content needs no splitting."""
        self._pending = ""
        self._closing_tag: str | None = None
        self._has_closed = False
        self._has_reasoning = False

    def feed(self, text: str) -> list[Delta]:
        """Return the deltas in `text`, and buffer a suffix that may be part of a tag."""
        text, self._pending = self._pending + text, ""
        if self._closing_tag is None:
            stripped = text.lstrip()
            opening_tag = next(filter(stripped.startswith, _CLOSING_TAGS), None)
            if opening_tag is None:
                is_partial_tag = any(tag.startswith(stripped) for tag in _CLOSING_TAGS)
                if is_partial_tag and len(text) < _MAX_PENDING_CHARACTERS:
                    self._pending = text
                    return []
                self.is_finished = True
                return [(False, text)]
            self._closing_tag, text = _CLOSING_TAGS[opening_tag], stripped[len(opening_tag) :]
        deltas: list[Delta] = []
        if not self._has_closed:
            reasoning, closing_tag, text = text.partition(self._closing_tag)
            self._has_closed = bool(closing_tag)
            index = reasoning.rfind(self._closing_tag[0])
            if not closing_tag and index >= 0 and self._closing_tag.startswith(reasoning[index:]):
                reasoning, self._pending = reasoning[:index], reasoning[index:]
            if reasoning := reasoning if self._has_reasoning else reasoning.lstrip():
                self._has_reasoning = True
                deltas.append((True, reasoning))
        if text := text.lstrip():
            self.is_finished = True
            deltas.append((False, text))
        return deltas

    def flush(self) -> list[Delta]:
        """Return the buffered text, at the end of the stream."""
        text, self._pending = self._pending, ""
        return [(self._closing_tag is not None, text)] if text else []
