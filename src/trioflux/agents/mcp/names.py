"""Giving MCP tools unique names that model APIs accept."""

import itertools
import re
from collections.abc import Hashable

_MAX_NAME_LENGTH = 64


def sanitize_tool_name(name: str) -> str:
    """Replace the dots and truncate the long names that MCP allows and model APIs reject."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_NAME_LENGTH] or "_"


class NameRegistry:
    """Assigns names permanently, so that a name means the same tool after the list changes."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}

    def assign_names(self, preferred_names: dict[Hashable, str]) -> list[str]:
        """Return a name per key: its preferred one, or if that is taken, that with `_2`, `_3`…"""
        if new_keys := [key for key in preferred_names if key not in self._names]:
            taken_names = set(self._names.values())
            reserved_names = set(preferred_names.values())
            for key in new_keys:
                name = preferred_names[key]
                if name in taken_names:
                    name = _add_suffix(name, taken_names | reserved_names)
                self._names[key] = name
                taken_names.add(name)
        return [self._names[key] for key in preferred_names]


def _add_suffix(name: str, taken_names: set[str]) -> str:
    suffixes = (f"_{number}" for number in itertools.count(2))
    candidates = (name[: _MAX_NAME_LENGTH - len(suffix)] + suffix for suffix in suffixes)
    return next(candidate for candidate in candidates if candidate not in taken_names)
