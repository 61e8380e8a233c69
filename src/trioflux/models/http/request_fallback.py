"""Changes to a request that make a server accept it after a rejection."""

from collections.abc import Callable
from typing import Any

import attrs

from trioflux.models.prompt import Prompt


@attrs.frozen(eq=False)
class RequestFallback:
    """One change, which is tried at most once per model call.

    Attributes:
        error_pattern: A case-insensitive regular expression for the rejection's message.
        apply: A function of the request's fields, the prompt and the model's name. It replaces or
            removes top-level fields, and must not mutate their values.
        is_persistent: Whether the change applies to all later requests once it has succeeded.
    """

    error_pattern: str
    apply: Callable[[dict[str, Any], Prompt, str], object]
    is_persistent: bool = True


def create_field_removal(name: str, error_pattern: str | None = None) -> RequestFallback:
    """Return a fallback that removes the field `name`. `error_pattern` defaults to `name`."""
    return RequestFallback(error_pattern or name, lambda fields, *_: fields.pop(name, None))
