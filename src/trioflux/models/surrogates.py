"""UTF-16 surrogates in a model's JSON, which msgspec rejects unless they are paired.

A provider may split a pair over two events. Each half is masked as a noncharacter followed by
its hex digits, so that it can be decoded and concatenated as ordinary text, and is then unmasked.
"""

import re
from typing import TypeVar

import msgspec

from trioflux.core.encoding import encode_json, replace_surrogates

T = TypeVar("T")

_MASK = "\ufdd0"
# An escaped backslash is matched too, so that the text after it is not parsed as an escape.
_ESCAPE = re.compile(rb"\\(?:\\|u([dD][89a-fA-F][0-9a-fA-F]{2}))")
_MASKED = re.compile(_MASK + "(d[89a-f][0-9a-f]{2})")
_MASKED_HIGH = re.compile(_MASK + "d[89ab][0-9a-f]{2}")
_MASKED_LENGTH = 5


def mask_surrogates(data: bytes) -> bytes:
    """Return the JSON `data` with each surrogate escape masked."""
    return _ESCAPE.sub(lambda m: _MASK.encode() + m[1].lower() if m[1] else m[0], data)


def unmask_text(text: str) -> str:
    """Return `text` with masked pairs joined, and each lone surrogate replaced by U+FFFD."""
    return replace_surrogates(_MASKED.sub(lambda match: chr(int(match[1], 16)), text))


def unmask_value(value: T) -> T:
    """Return a copy of the JSON-encodable `value`, with `unmask_text` applied to every string."""
    return msgspec.json.decode(unmask_text(encode_json(value).decode()), type=type(value))


class SurrogateJoiner:
    """Unmasks one stream of text fragments."""

    def __init__(self) -> None:
        self._pending = ""

    def feed(self, text: str) -> str:
        """Return `text` unmasked, except for a final high surrogate, which is buffered."""
        text, self._pending = self._pending + text, ""
        if _MASKED_HIGH.fullmatch(suffix := text[-_MASKED_LENGTH:]):
            text, self._pending = text[:-_MASKED_LENGTH], suffix
        return unmask_text(text)

    def flush(self) -> str:
        """Return U+FFFD if a high surrogate is buffered, or else an empty string."""
        text, self._pending = self._pending, ""
        return unmask_text(text)
