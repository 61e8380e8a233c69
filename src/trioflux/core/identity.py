"""Who makes a request."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class User:
    """An authenticated user's `name`, with the verified `claims` about that user."""

    name: str
    claims: Mapping[str, Any] = attrs.field(factory=dict, repr=False)

    def has_scope(self, scope: str) -> bool:
        """Return whether the claim `scope` or `scp`, a list or a string, includes `scope`."""
        granted = self.claims.get("scope") or self.claims.get("scp")
        names = granted.split() if isinstance(granted, str) else granted
        return isinstance(names, list | tuple | set | frozenset) and scope in names
