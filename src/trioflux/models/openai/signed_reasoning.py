"""Collecting the signed reasoning blocks that gateways stream in parts and require back."""

from collections.abc import Callable
from typing import Any

from trioflux.core.encoding import encode_json
from trioflux.models.decoding import OBJECT_OVERHEAD_BYTES

Json = dict[str, Any]

_TEXT_FIELDS = ("summary", "thinking", "text")


class ReasoningBlocks:
    """OpenRouter's `reasoning_details` or LiteLLM's `thinking_blocks`.

    `count_bytes` is called with the size of everything that is retained.
    """

    def __init__(self, count_bytes: Callable[[int], None]) -> None:
        self._count_bytes = count_bytes
        # Each block's fields, and the fragments of its text fields.
        self._blocks: list[tuple[Json, dict[str, list[str]]]] = []

    def merge_parts(self, parts: list[Json]) -> str:
        """Merge `parts` into the blocks, and return their new text."""
        return "".join([self._merge_part(part) for part in parts])

    def build_blocks(self) -> list[Json]:
        """Return the blocks, each with its text joined."""
        return [
            fields | {name: "".join(fragments) for name, fragments in texts.items()}
            for fields, texts in self._blocks
        ]

    def _merge_part(self, part: Json) -> str:
        self._count_bytes(len(encode_json(part)))
        fields, texts = self._blocks[-1] if self._blocks else ({}, {})
        is_same_block = all(fields.get(name) == part.get(name) for name in ("type", "index"))
        if fields and is_same_block and "data" not in part and not fields.get("signature"):
            fields.update({name: value for name, value in part.items() if value})
        else:
            self._count_bytes(OBJECT_OVERHEAD_BYTES)
            self._blocks.append((dict(part), texts := {}))
        for name in _TEXT_FIELDS:
            if isinstance(text := part.get(name), str):
                fragments = texts.setdefault(name, [])
                if part.get("signature") and text == "".join(fragments):
                    return ""  # the part with the signature may repeat the whole text
                fragments.append(text)
                if text:
                    return text
        return ""
