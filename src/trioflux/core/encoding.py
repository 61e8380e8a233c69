"""JSON encoding, and the checks that make a value safe to store."""

from typing import Any

import msgspec

# Stored JSON must decode again whatever the depth of the caller's stack.
MAX_DEPTH = 100

encode_json = msgspec.json.Encoder().encode

_LINE_SEPARATORS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\u2028\u2029\x85"]


def escape_separators(data: bytes) -> bytes:
    """Escape, in encoded JSON, the three characters at which some clients split lines."""
    if not data.isascii():
        for separator, escaped in _LINE_SEPARATORS:
            data = data.replace(separator, escaped)
    return data


def replace_surrogates(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates, which UTF-8 cannot encode."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_too_deep(value: Any) -> bool:
    """Return whether the containers in `value` nest deeper than `MAX_DEPTH`."""
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, dict | list | tuple)
        ]
        if not level:
            return False
    return True


def copy_json(name: str, value: Any) -> Any:
    """Return `value` as it would be read back from a store.

    Raises `ValueError`, which names `name`, if it is not JSON or nests too deeply.
    """
    try:
        copy = msgspec.json.decode(encode_json(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be JSON: {error}") from None
    if is_too_deep(copy):
        raise ValueError(f"{name} may nest at most {MAX_DEPTH} levels deep")
    return copy
