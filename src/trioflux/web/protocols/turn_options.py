"""The options that every protocol gives to the turns that it starts."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from trioflux.core.errors import InvalidRequest


class Identity(TypedDict):
    """The caller's arguments to `Session.stream`, `Session.resume` and `Runtime.one_shot`."""

    claims: Mapping[str, Any] | None
    access_token: str | None


class TurnOptions(TypedDict):
    """The client's arguments to `Session.stream` and `Session.resume`."""

    detach_seconds: float
    context: Any
    client_tools: Sequence[Mapping[str, Any]]


def parse_detach_seconds(field_name: str, seconds: Any, default: float) -> float:
    """Return the JSON value `seconds`, or `default` for null. Raises `InvalidRequest`."""
    if seconds is None:
        return default
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds < 0:
        raise InvalidRequest(f"{field_name} must be a number, 0 or more")
    return min(seconds, 1e9)  # a JSON integer may not fit a float
